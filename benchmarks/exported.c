// Times an exported model: exported WEIGHTS CACHE RUNS OUTPUT [NAME FILE SIZE,SIZE...]...
//
// A model with next to nothing in it opens the device, so that this can be told from the rest.

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "empty.h"
#include "timed.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void require(anygpu_status status) {
    if (status) (void)fprintf(stderr, "%s\n", anygpu_last_error()), exit(EXIT_FAILURE);
}

static anygpu_tensor input(char **arguments) {
    FILE *file = fopen(arguments[1], "rb");
    if (!file || fseek(file, 0, SEEK_END)) exit(EXIT_FAILURE);
    anygpu_tensor tensor = {.name = arguments[0], .bytes = (size_t)ftell(file)};
    rewind(file);
    if (!fread(tensor.data = malloc(tensor.bytes), tensor.bytes, 1, file)) exit(EXIT_FAILURE);
    for (char *next = arguments[2]; *next; next += *next == ',')
        tensor.shape[tensor.rank++] = strtol(next, &next, 10);
    return tensor;
}

int main(int count, char **arguments) {
    anygpu_tensor inputs[16], output = {0};
    size_t given = 0;
    for (int i = 5; i + 2 < count; i += 3) inputs[given++] = input(arguments + i);
    anygpu_session *device, *session;
    anygpu_options options = {.device = "vulkan", .cache = arguments[2]};
    double start = now();
    require(anygpu_open(&empty_model, &options, &device));
    printf("%.9f\n", now() - start);
    options.weights = arguments[1], options.share = device;
    require(anygpu_open(&timed_model, &options, &session));
    require(anygpu_run(session, inputs, given, &output, 1));
    printf("%.9f\n", now());

    for (long runs = strtol(arguments[3], NULL, 10); runs; runs--) {
        start = now();
        require(anygpu_run(session, inputs, given, &output, 1));
        printf("%.9f\n", now() - start);
    }
    FILE *file = fopen(arguments[4], "wb");
    return !file || !fwrite(output.data, output.bytes, 1, file) || fclose(file) ||
           anygpu_close(session) || anygpu_close(device);
}
