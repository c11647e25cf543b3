// What differs between operating systems, and each thread's last error.

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#undef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <pthread.h>
#include <sys/stat.h>
#include <time.h>
#endif
#include <stdarg.h>

#include "anygpu_runtime.h"

enum { MOST_THREADS = 8, LONGEST_PATH = 4096 };

static _Thread_local char last_error[AGPU_MESSAGE];

const char *anygpu_last_error(void) { return last_error; }

// An argument may be the last error itself.
void agpu_explain(const char *format, ...) {
    char message[AGPU_MESSAGE] = "";
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, sizeof message);
}

typedef struct {
    anygpu_status (*work)(void *, size_t), status;
    void *context;
    size_t first, step, count;
    char error[AGPU_MESSAGE];
} share;

static void do_share(share *own) {
    for (size_t i = own->first; i < own->count && !own->status; i += own->step)
        own->status = own->work(own->context, i);
    if (own->status) memcpy(own->error, last_error, sizeof last_error);
}

#ifdef _WIN32

typedef HANDLE thread;
typedef wchar_t wide_path[LONGEST_PATH];

static const wchar_t *widen(const char *path, wide_path wide) {
    return MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, LONGEST_PATH) ? wide : L"";
}

double agpu_now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

agpu_symbol agpu_find(const char *library, const char *name) {
    HMODULE loaded = LoadLibraryExA(library, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    return loaded ? (agpu_symbol)GetProcAddress(loaded, name) : NULL;
}

FILE *agpu_open_file(const char *path, bool writes) {
    return _wfsopen(widen(path, (wide_path){0}), writes ? L"wbN" : L"rbN", 0x40 /* _SH_DENYNO */);
}

bool agpu_seek(FILE *file, int64_t offset, int whence) { return !_fseeki64(file, offset, whence); }

void agpu_replace(const char *path, const char *finished) {
    wide_path from, to;
    if (!MoveFileExW(widen(finished, from), widen(path, to), MOVEFILE_REPLACE_EXISTING))
        DeleteFileW(from);
}

void agpu_make_folder(const char *path) { CreateDirectoryW(widen(path, (wide_path){0}), NULL); }

anygpu_status agpu_new_lock(void **lock) {
    SRWLOCK *made;
    TRY(NEW(made, 1));
    InitializeSRWLock(*lock = made);
    return ANYGPU_OK;
}

void agpu_lock(void *lock, bool takes) {
    takes ? AcquireSRWLockExclusive(lock) : ReleaseSRWLockExclusive(lock);
}

static DWORD WINAPI help(void *own) { return do_share(own), 0; }
static bool start(thread *helper, share *own) {
    return (*helper = CreateThread(NULL, 8 << 20, help, own, STACK_SIZE_PARAM_IS_A_RESERVATION,
                                   NULL)) != NULL;
}
static void join(thread helper) { WaitForSingleObject(helper, INFINITE), CloseHandle(helper); }

#else

typedef pthread_t thread;

double agpu_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

// A driver is never unloaded, since its threads may outlive its devices.
agpu_symbol agpu_find(const char *library, const char *name) {
    void *loaded = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    union {
        void *object;
        agpu_symbol function;
    } found = {loaded ? dlsym(loaded, name) : NULL};
    return found.function;
}

FILE *agpu_open_file(const char *path, bool writes) { return fopen(path, writes ? "wbe" : "rbe"); }

bool agpu_seek(FILE *file, int64_t offset, int whence) { return !fseeko(file, offset, whence); }

void agpu_replace(const char *path, const char *finished) {
    if (rename(finished, path)) (void)remove(finished);
}

void agpu_make_folder(const char *path) { mkdir(path, 0700); }

anygpu_status agpu_new_lock(void **lock) {
    pthread_mutex_t *made;
    TRY(NEW(made, 1));
    pthread_mutex_init(*lock = made, NULL);
    return ANYGPU_OK;
}

void agpu_lock(void *lock, bool takes) {
    takes ? pthread_mutex_lock(lock) : pthread_mutex_unlock(lock);
}

static void *help(void *own) { return do_share(own), NULL; }
static bool start(thread *helper, share *own) { return !pthread_create(helper, NULL, help, own); }
static void join(thread helper) { pthread_join(helper, NULL); }

#endif

anygpu_status agpu_in_parallel(size_t count, anygpu_status (*work)(void *, size_t), void *context) {
    share shares[MOST_THREADS];
    thread helpers[MOST_THREADS];
    bool has_helper[MOST_THREADS];
    size_t threads = MIN(count, MOST_THREADS);
    UP_TO(i, threads) {
        shares[i] =
            (share){.work = work, .context = context, .first = i, .step = threads, .count = count};
        has_helper[i] = i + 1 < threads && start(&helpers[i], &shares[i]);
        if (!has_helper[i]) do_share(&shares[i]);
    }
    anygpu_status status = ANYGPU_OK;
    UP_TO(i, threads) {
        if (has_helper[i]) join(helpers[i]);
        if (shares[i].status) status = shares[i].status, agpu_explain("%s", shares[i].error);
    }
    return status;
}
