// What the runtime's files share.

#ifndef ANYGPU_RUNTIME_H
#define ANYGPU_RUNTIME_H

#define _CRT_SECURE_NO_WARNINGS 1
#include <stdio.h>
#include <stdlib.h>

#include "anygpu_module.h"

_Static_assert(sizeof(void *) == 8, "anygpu runs only in 64-bit programs");

#define UP_TO(i, count) for (size_t i = 0; i < (size_t)(count); i++)
#define EACH(i, list) UP_TO(i, (list).count)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) < (b) ? (b) : (a))
#define ROUND_UP(size, unit) (((size) + (unit)-1) / (unit) * (unit))
#define FAIL(status, ...) (agpu_explain(__VA_ARGS__), (anygpu_status)ANYGPU_##status)
#define NEW(pointer, count) \
    (((pointer) = calloc((size_t)(count) + 1, sizeof *(pointer))) \
         ? ANYGPU_OK \
         : FAIL(OUT_OF_MEMORY, "out of memory on the host"))
#define TRY(call) \
    do { \
        anygpu_status tried = (call); \
        if (tried) return tried; \
    } while (0)

enum { AGPU_MESSAGE = 1024, AGPU_MOST_ADAPTERS = 16, AGPU_RECORDINGS = 16 };
enum { AGPU_MOST_COMMANDS = 4096, AGPU_MOST_CHECKED = 256, AGPU_MAILBOXES = 64 }; // between waits
typedef unsigned long long agpu_large;                                            // for "%llu"
typedef struct agpu_device agpu_device;
typedef struct agpu_stream agpu_stream;
typedef struct agpu_run agpu_run;

// anygpu_system.c
typedef void (*agpu_symbol)(void);
void agpu_explain(const char *format, ...);
double agpu_now(void);
agpu_symbol agpu_find(const char *library, const char *name);
FILE *agpu_open_file(const char *path, bool writes);
bool agpu_seek(FILE *file, int64_t offset, int whence);
void agpu_replace(const char *path, const char *finished);
void agpu_make_folder(const char *path);
anygpu_status agpu_new_lock(void **lock);
void agpu_lock(void *lock, bool takes);
anygpu_status agpu_in_parallel(size_t count, anygpu_status (*work)(void *, size_t), void *context);

// anygpu_bytes.c
anygpu_status agpu_inflate(const agpu_blob *blob, void **bytes);
void agpu_checksum(uint64_t sums[2], const void *data, size_t size);
uint64_t agpu_hash(uint64_t hash, const void *data, size_t size);
bool agpu_has_word(const char *words, const char *word);
int64_t agpu_element(const void *data, uint32_t item_size, size_t index);

typedef enum { AGPU_DEVICE, AGPU_MAPPED_DEVICE, AGPU_UPLOAD, AGPU_READBACK } agpu_memory;

typedef struct agpu_buffer {
    uint64_t handle, memory, address, size, last_run;
    uint8_t *mapped;
    agpu_memory kind;
    uint32_t users;
    struct agpu_buffer *next;
} agpu_buffer;

typedef struct {
    agpu_buffer *buffer;
    uint64_t offset, size;
} agpu_span;

typedef enum { AGPU_DISPATCH, AGPU_COPY, AGPU_READ_TEXTURE, AGPU_WRITE_TEXTURE } agpu_action;
typedef enum { AGPU_NO_BARRIER, AGPU_SHADER_BARRIER, AGPU_FULL_BARRIER } agpu_barrier;

// It has no padding, so that equal commands have equal bytes.
typedef struct {
    agpu_action action;
    agpu_barrier barrier; // before it
    uint64_t object;      // a pipeline or a texture
    uint32_t grid[3];     // or a texture's width, height, and texels in a row of the buffer
    uint32_t parameters;  // their offset, or a texture's state
    uint32_t bindings, is_addressed, texel_size, dxgi_format;
    agpu_span spans[AGPU_MOST_BINDINGS]; // for a copy, its source and its target
} agpu_command;

// The API's objects for a list of commands.
typedef struct {
    uint64_t pool, descriptors[2];
    void *commands;
    agpu_command *encoded;
    size_t count;
    double seconds, last_use;
} agpu_recording;

typedef struct {
    char name[256];
    void *handle;
    uint64_t identity, luid, memory, binding_range, largest_buffer;
    uint32_t kind, features, threads, shared_memory, subgroup, registers, cores, matrix_count;
    bool is_second_choice;
    agpu_matrix matrices[64];
} agpu_adapter;

typedef struct {
    const agpu_shader *shader;
    bool is_addressed, is_kept;
    void *code, *cached;
    uint8_t *fresh; // for the cache; the backend allocates it
    size_t code_size, cached_size, fresh_size;
} agpu_build;

// What Vulkan and Direct3D 12 each implement. `close` may follow any failure.
typedef struct {
    uint32_t api, row_alignment;
    const char *name, *title;
    anygpu_status (*list)(agpu_device *, agpu_adapter *adapters, size_t *count);
    anygpu_status (*open)(agpu_device *);
    anygpu_status (*adopt)(agpu_device *, const anygpu_options *);
    void (*close)(agpu_device *);
    anygpu_status (*create_buffer)(agpu_device *, agpu_buffer *);
    void (*locate_buffer)(agpu_device *, agpu_buffer *);
    void (*destroy_buffer)(agpu_device *, agpu_buffer *);
    anygpu_status (*create_pipeline)(agpu_device *, agpu_build *, uint64_t *pipeline);
    void (*destroy_pipeline)(agpu_device *, uint64_t pipeline);
    anygpu_status (*reserve)(agpu_stream *, agpu_recording *);
    anygpu_status (*encode)(agpu_stream *, agpu_recording *, void *foreign_commands);
    void (*destroy_recording)(agpu_device *, agpu_recording *);
    anygpu_status (*submit)(agpu_device *, agpu_recording *);
    anygpu_status (*wait)(agpu_device *, double seconds, bool *has_ended);
} agpu_backend;

extern const agpu_backend agpu_vulkan_backend, agpu_d3d12_backend;

// anygpu_stream.c: commands that have not been submitted yet.
struct agpu_stream {
    agpu_device *device;
    bool is_foreign; // it ends up in an application's commands, and so is never flushed
    agpu_command *commands;
    size_t count, parameter_bytes, checked_count, level_start;
    agpu_barrier barrier;
    double cost;
    uint8_t *written; // a copy of the parameters, since they may lie across a bus
    agpu_buffer *buffers, *parameters, *status;
    const agpu_plan *checked[AGPU_MOST_CHECKED];
    agpu_recording recordings[AGPU_RECORDINGS];
};

anygpu_status agpu_open_stream(agpu_stream *stream, agpu_device *device, bool is_foreign);
void agpu_close_stream(agpu_stream *stream);
void agpu_discard(agpu_stream *stream);
void agpu_forget_recordings(agpu_stream *stream);
void agpu_separate(agpu_stream *stream);
anygpu_status agpu_add(agpu_stream *stream, const agpu_command *command, const void *parameters,
                       size_t bytes, double cost);
anygpu_status agpu_copy(agpu_stream *stream, agpu_span source, agpu_span target);
anygpu_status agpu_fill(agpu_stream *stream, agpu_span target, const void *data);
anygpu_status agpu_watch(agpu_stream *stream, const agpu_plan *plan, agpu_span *status);
anygpu_status agpu_failed_check(agpu_stream *stream);
anygpu_status agpu_flush(agpu_stream *stream);
agpu_span agpu_mailbox(const agpu_stream *stream, size_t number);

// anygpu_device.c
struct agpu_device {
    const agpu_backend *backend;
    void *native, *lock;
    agpu_adapter adapter;
    uint32_t without, sessions;
    bool is_adopted, is_lost, has_grown;
    double budget; // the cost that one submission may have
    uint64_t runs;
    agpu_buffer *pool;
    agpu_stream stream;
};

anygpu_status agpu_open_device(const anygpu_options *options, size_t rank, agpu_device **device);
void agpu_close_device(agpu_device *device);
bool agpu_shares_memory(const agpu_adapter *adapter);
bool agpu_covers(const agpu_device *device, const agpu_profile *profile);
anygpu_status agpu_allocate(agpu_device *device, agpu_buffer **list, agpu_memory kind,
                            uint64_t size, agpu_buffer **buffer);
anygpu_status agpu_take(agpu_run *run, agpu_memory kind, uint64_t size, agpu_span *span);
void agpu_free_unused(agpu_device *device, agpu_buffer **list, uint64_t before_run);

typedef struct {
    agpu_span span; // it counts among its buffer's users
    int32_t rank;
    uint32_t item_size;
    int64_t shape[ANYGPU_MAX_RANK];
    bool is_known;
    int64_t elements[AGPU_MOST_KNOWN];
} agpu_value;

typedef struct {
    agpu_span *spans;
    agpu_buffer *buffers;
} agpu_weights;

struct anygpu_session {
    const anygpu_model *model;
    agpu_device *device;
    const agpu_profile *profile, *wide;
    char *cache;
    FILE *file;
    const uint8_t *file_data;
    bool *is_verified; // for each source
    agpu_weights weights;
    uint64_t *pipelines, random;
    agpu_value *values, *state;
    int64_t *places, *symbols;
    agpu_span *arguments;
    size_t *ports;         // for each of the caller's tensors
    agpu_buffer **results; // for each output, all that it has had, the newest first
    uint32_t frame_count;
    struct agpu_frames *frames;
};

struct agpu_run {
    anygpu_session *session;
    const agpu_profile *profile;
    agpu_stream *stream;
    agpu_buffer **pool;
    const agpu_weights *weights;
    bool may_create;
    // It may give `value` the memory that one of the model's outputs is to end in.
    anygpu_status (*place)(agpu_run *, uint32_t output, bool is_read, agpu_value *value);
    uint64_t iterations;
};

// anygpu_cache.c
void *agpu_load_cached(const anygpu_session *session, uint64_t key, size_t *size);
void agpu_store_cached(const anygpu_session *session, uint64_t key, const void *data, size_t size);

// anygpu_sizes.c
int64_t agpu_multiply(int64_t a, int64_t b);
size_t agpu_evaluate(anygpu_session *session, const agpu_sizes *sizes, uint32_t symbols);

// anygpu_plans.c
anygpu_status agpu_build_pipelines(agpu_run *run, agpu_indices shaders);
const agpu_plan *agpu_choose(anygpu_session *session, const agpu_function *function,
                             uint32_t symbols);
anygpu_status agpu_launch(agpu_run *run, const agpu_plan *plan, uint32_t symbols);

// anygpu_weights.c
anygpu_status agpu_open_weights(anygpu_session *session, const anygpu_options *options);
anygpu_status agpu_verify_weights(anygpu_session *session);
anygpu_status agpu_load_weights(agpu_run *run, agpu_weights *weights, agpu_indices wanted);
void agpu_free_weights(agpu_device *device, agpu_weights *weights);

// anygpu_stages.c and anygpu_loops.c
void agpu_assign(agpu_value *target, const agpu_value *source);
void agpu_release_values(anygpu_session *session);
anygpu_status agpu_new_value(agpu_run *run, agpu_value *value);
uint64_t agpu_bytes(const agpu_value *value);
void agpu_know(agpu_value *value, const void *data);
anygpu_status agpu_read(agpu_run *run, agpu_indices values);
anygpu_status agpu_run_block(agpu_run *run, const agpu_block *block);
anygpu_status agpu_run_step(agpu_run *run, const agpu_step *step);

// anygpu_trust.c
anygpu_status agpu_choose_profile(anygpu_session *session, bool is_wide,
                                  const agpu_profile *worse_than, const agpu_profile **profile);

// anygpu_session.c and anygpu_record.c
agpu_run agpu_own_run(anygpu_session *session, const agpu_profile *profile);
anygpu_status agpu_enter(anygpu_session *session);
anygpu_status agpu_leave(anygpu_session *session, anygpu_status status);
anygpu_status agpu_find_port(anygpu_session *session, bool is_input, const char *name,
                             size_t position, const agpu_port **port);
anygpu_status agpu_take_shape(const agpu_port *port, int32_t rank, const int64_t *shape,
                              agpu_value *value);
anygpu_status agpu_check_bytes(const agpu_port *port, const agpu_value *value, uint64_t bytes);
anygpu_status agpu_complete_inputs(anygpu_session *session, const agpu_value *state);
void agpu_close_frames(anygpu_session *session);

#endif
