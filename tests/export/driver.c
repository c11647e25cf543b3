// Makes the calls that a test sends it, so that sanitizers and Wine see the real runtime.
//
// Requests and replies are fields: an int64, or bytes after their count. MODELS(X) lists the
// models.

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#else
#include <unistd.h>
// A driver that has been unloaded would have no name in a report of leaks.
int dlclose(void *library) { return !library; }
#endif

#include "anygpu.h"

#define DECLARE(name) extern const anygpu_model name##_model;
#define LIST(name) &name##_model,
MODELS(DECLARE)
static const anygpu_model *const models[] = {MODELS(LIST)};

enum { OPEN, RUN, CLOSE, END, MOST = 256 };
static anygpu_session *sessions[MOST];
static anygpu_tensor inputs[MOST], outputs[MOST];
static void *owned[8 * MOST], *weights[MOST];
static size_t owned_count;
static FILE *replies;

static int64_t number(void) {
    int64_t read;
    return fread(&read, sizeof read, 1, stdin) ? read : END;
}

// Exactly so many bytes, so that a sanitizer sees any access beyond them. A count below 0 is NULL.
static void *field(size_t *size, size_t spare) {
    int64_t count = number();
    *size = count < 0 ? 0 : (size_t)count;
    if (count < 0) return NULL;
    void *bytes = owned[owned_count++] = calloc(*size + spare, 1);
    if (fread(bytes, 1, *size, stdin) != *size) exit(EXIT_FAILURE);
    return bytes;
}

static const char *text(void) { return field(&(size_t){0}, 1); }

static void reply(const void *bytes, size_t size) {
    (void)fwrite(&(int64_t){(int64_t)size}, sizeof(int64_t), 1, replies);
    if (size) (void)fwrite(bytes, 1, size, replies);
}

static void reply_text(const char *message) { reply(message, message ? strlen(message) : 0); }

static void reply_status(anygpu_status status) {
    reply(&status, 1);
    reply_text(status ? anygpu_last_error() : "");
}

static void open_session(int64_t slot) {
    const anygpu_model *model = models[number()];
    anygpu_options options = {.share = sessions[number()]};
    options.device = text(), options.weights = text();
    options.cache = text(), options.without = text();
    options.weights_data = weights[slot] = field(&options.weights_bytes, 0);
    owned_count -= weights[slot] != NULL;
    reply_status(anygpu_open(model, &options, &sessions[slot]));
}

// An output that gets no bytes keeps what the last run left in it, as in a caller's loop.
static void run(anygpu_session *session) {
    size_t input_count = (size_t)number(), output_count = (size_t)number(), size;
    for (anygpu_tensor *x = inputs; x < inputs + input_count; x++) {
        x->name = text(), x->data = field(&x->bytes, 0), x->rank = (int32_t)number();
        for (int axis = 0; axis < x->rank; axis++) x->shape[axis] = number();
    }
    int is_ours[MOST];
    for (size_t i = 0; i < output_count; i++) {
        outputs[i].name = text();
        void *data = field(&size, 0);
        if ((is_ours[i] = data != NULL)) outputs[i].data = data, outputs[i].bytes = size;
    }
    anygpu_status status = anygpu_run(session, inputs, input_count, outputs, output_count);
    reply_status(status);
    for (size_t i = 0; i < output_count; i++) {
        if (!status) reply_text(outputs[i].name), reply(outputs[i].data, outputs[i].bytes);
        if (!status) reply(outputs[i].shape, (size_t)outputs[i].rank * sizeof(int64_t));
        if (is_ours[i]) outputs[i].data = NULL;
    }
}

int main(void) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY), _setmode(_fileno(stdout), _O_BINARY);
#endif
    replies = fdopen(dup(1), "wb");
    dup2(2, 1); // so that what a layer prints is no reply
    for (int64_t request; (request = number()) != END; (void)fflush(replies)) {
        int64_t slot = number();
        if (request == OPEN) open_session(slot);
        if (request == RUN) run(sessions[slot]);
        if (request == CLOSE) {
            reply_status(anygpu_close(sessions[slot]));
            sessions[slot] = NULL;
            free(weights[slot]), weights[slot] = NULL;
        }
        reply_text(anygpu_profile_name(sessions[slot]));
        while (owned_count) free(owned[--owned_count]);
    }
    return 0;
}
