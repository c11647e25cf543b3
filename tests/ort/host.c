// A host of ONNX Runtime with no Python in it. It runs a model from four threads.
//
// host RUNTIME PROVIDER MODEL RUNS OUTPUT [NAME TYPE FILE SIZE,SIZE,...]...
// It writes the output's bytes to the file OUTPUT, and prints the best time of a lone run.

#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef _WIN32
#include <windows.h>
#define FIND(path, name) GetProcAddress(LoadLibraryA(path), name)
static wchar_t *native(const char *text) {
    wchar_t *wide = calloc(strlen(text) + 1, sizeof *wide);
    MultiByteToWideChar(CP_ACP, 0, text, -1, wide, strlen(text) + 1);
    return wide;
}
#else
#include <dlfcn.h>
#define FIND(path, name) dlsym(dlopen(path, RTLD_NOW), name)
#define native(text) text
#endif
#include <pthread.h>

#include "onnxruntime_c_api.h"

enum { THREADS = 4, MOST = 8 };

static const OrtApi *ort;
static OrtSession *session;
static const char *names[MOST], *output;
static OrtValue *inputs[MOST];
static size_t count, size;
static int runs;

static void require(int holds, const char *message) {
    if (!holds) fprintf(stderr, "%s\n", message), exit(1);
}

static void check(OrtStatus *status) {
    require(!status, status ? ort->GetErrorMessage(status) : "");
}

static OrtValue *run(void) {
    OrtValue *result = NULL;
    const OrtValue *const *given = (const OrtValue *const *)inputs;
    check(ort->Run(session, NULL, names, given, count, &output, 1, &result));
    return result;
}

static void *bytes_of(OrtValue *value) {
    void *data;
    check(ort->GetTensorMutableData(value, &data));
    return data;
}

static void *repeat(void *expected) {
    for (int turn = 0; turn < 2; turn++) {
        OrtValue *result = run();
        require(!memcmp(bytes_of(result), expected, size), "a thread got another result");
        ort->ReleaseValue(result);
    }
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void read_input(OrtAllocator *allocator, char **words) {
    int64_t shape[MOST];
    size_t rank = 0, bytes;
    for (char *word = strtok(words[3], ","); word; word = strtok(NULL, ","))
        shape[rank++] = atoi(word);
    check(ort->CreateTensorAsOrtValue(allocator, shape, rank, atoi(words[1]), &inputs[count]));
    check(ort->GetTensorSizeInBytes(inputs[count], &bytes));
    FILE *file = fopen(words[2], "rb");
    require(file && fread(bytes_of(inputs[count]), 1, bytes, file) == bytes, "cannot read");
    fclose(file);
    names[count++] = words[0];
}

int main(int words, char **word) {
    ort = ((const OrtApiBase *(*)(void))FIND(word[1], "OrtGetApiBase"))()->GetApi(ORT_API_VERSION);
    runs = atoi(word[4]);

    OrtEnv *environment;
    OrtSessionOptions *options;
    const OrtEpDevice *const *devices;
    size_t offered, at = 0;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &environment));
    check(ort->DisableTelemetryEvents(environment));
    check(ort->RegisterExecutionProviderLibrary(environment, "anygpu", native(word[2])));
    check(ort->GetEpDevices(environment, &devices, &offered));
    while (at < offered && strcmp(ort->EpDevice_EpName(devices[at]), "AnyGpuExecutionProvider"))
        at++;
    require(at < offered, "the provider has no device");
    check(ort->CreateSessionOptions(&options));
    check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
    check(ort->SessionOptionsAppendExecutionProvider_V2(options, environment, devices + at, 1,
                                                        NULL, NULL, 0));
    check(ort->CreateSession(environment, native(word[3]), options, &session));

    OrtAllocator *allocator;
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->SessionGetOutputName(session, 0, allocator, (char **)&output));
    for (int next = 6; next < words; next += 4) read_input(allocator, word + next);

    OrtValue *first = run();
    check(ort->GetTensorSizeInBytes(first, &size));
    FILE *file = fopen(word[5], "wb");
    require(file && fwrite(bytes_of(first), 1, size, file) == size && !fclose(file), "no file");

    pthread_t threads[THREADS];
    for (int each = 0; each < THREADS; each++)
        pthread_create(&threads[each], NULL, repeat, bytes_of(first));
    for (int each = 0; each < THREADS; each++) pthread_join(threads[each], NULL);

    double best = 1e300;
    for (int turn = 0; turn < runs; turn++) {
        double start = now();
        ort->ReleaseValue(run());
        if (now() - start < best) best = now() - start;
    }
    printf("%f\n", best);

    require(signal(SIGINT, SIG_DFL) == SIG_DFL, "Ctrl-C has been taken");
#ifndef _WIN32
    require(signal(SIGPIPE, SIG_DFL) == SIG_DFL, "SIGPIPE has been taken");
#endif
    require(!strcmp(setlocale(LC_CTYPE, NULL), "C"), "the locale has changed");
    if (getenv("HOST_LEAKS")) return 0;
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    check(ort->UnregisterExecutionProviderLibrary(environment, "anygpu"));
    ort->ReleaseEnv(environment);
    return 0;
}
