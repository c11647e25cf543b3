// Streams weights from their file to the device, checks them on the way, and packs them there.

#include "anygpu_runtime.h"

enum { CHUNK = 256 << 10, STAGING = 8 << 20, LARGEST_ARENA = 256 << 20 };

typedef struct {
    char magic[8];
    uint64_t version, size, identity[2];
} header;

typedef struct {
    agpu_run *run;
    agpu_buffer *staging;
    uint64_t staged;
    uint8_t *chunk; // a checksum of mapped memory could cross a bus
} loader;

static bool read_at(anygpu_session *session, uint64_t offset, void *bytes, size_t size) {
    if (session->file_data) return memcpy(bytes, session->file_data + offset, size), true;
    return agpu_seek(session->file, (int64_t)offset, SEEK_SET) &&
           fread(bytes, 1, size, session->file) == size;
}

anygpu_status agpu_open_weights(anygpu_session *session, const anygpu_options *options) {
    const anygpu_model *model = session->model;
    const char *name = options->weights_data ? "the weights in memory" : options->weights;
    if (!name && model->file_size == sizeof(header)) return ANYGPU_OK;
    if (!name)
        return FAIL(BAD_WEIGHTS, "options.weights must be the path of %s.weights", model->name);
    session->file_data = options->weights_data;
    if (!session->file_data && !(session->file = agpu_open_file(name, false)))
        return FAIL(BAD_WEIGHTS, "cannot open the weights %s", name);

    header head;
    bool has_head = (session->file || options->weights_bytes >= sizeof head) &&
                    read_at(session, 0, &head, sizeof head);
    if (!has_head || memcmp(head.magic, AGPU_WEIGHTS_MAGIC, sizeof head.magic) != 0)
        return FAIL(BAD_WEIGHTS, "%s: these are not weights that anygpu export has written", name);
    if (head.version != AGPU_WEIGHTS_VERSION ||
        memcmp(head.identity, model->identity, sizeof head.identity) != 0)
        return FAIL(BAD_WEIGHTS,
                    "%s: these weights are of another model than %s, or of another export of it",
                    name, model->name);
    char ends[2];
    bool is_whole = session->file ? read_at(session, model->file_size - 1, ends, 1) &&
                                        !fread(ends, 1, 1, session->file)
                                  : options->weights_bytes == model->file_size;
    if (!is_whole || head.size != model->file_size)
        return FAIL(BAD_WEIGHTS, "%s: these weights are damaged; they must have %llu bytes", name,
                    (agpu_large)model->file_size);
    return ANYGPU_OK;
}

static anygpu_status stage(loader *load, const uint8_t *bytes, size_t size, agpu_span target) {
    if (load->staged + size > load->staging->size) {
        TRY(agpu_flush(load->run->stream));
        load->staged = 0;
    }
    memcpy(load->staging->mapped + load->staged, bytes, size);
    agpu_span source = {load->staging, load->staged, size};
    load->staged += ROUND_UP(size, AGPU_ALIGNMENT);
    return agpu_copy(load->run->stream, source, target);
}

// Without a buffer, the source is only checked.
static anygpu_status upload(loader *load, uint32_t index, agpu_buffer *buffer, uint64_t offset) {
    anygpu_session *session = load->run->session;
    const agpu_source *source = &session->model->sources.items[index];
    void *whole = NULL;
    if (source->blob) TRY(agpu_inflate(source->blob, &whole));
    uint64_t sums[2] = {0, 0};
    anygpu_status status = ANYGPU_OK;
    for (uint64_t at = 0; at < source->size && !status; at += CHUNK) {
        size_t size = MIN(CHUNK, source->size - at);
        const uint8_t *bytes = whole ? (uint8_t *)whole + at : load->chunk;
        if (!whole && !read_at(session, source->offset + at, load->chunk, size))
            return FAIL(BAD_WEIGHTS, "the weights of %s cannot be read to their end",
                        session->model->name);
        agpu_checksum(sums, bytes, size);
        if (buffer) status = stage(load, bytes, size, (agpu_span){buffer, offset + at, size});
    }
    free(whole);
    if (!status && memcmp(sums, source->checksum, sizeof sums) != 0)
        return FAIL(BAD_WEIGHTS, "the weights of %s are damaged, within %llu bytes of byte %llu",
                    session->model->name, (agpu_large)source->size, (agpu_large)source->offset);
    session->is_verified[index] = !status;
    return status;
}

static anygpu_status pack(loader *load, const agpu_weight *weight, agpu_span target) {
    agpu_run *run = load->run;
    const agpu_source *sources = run->session->model->sources.items;
    uint64_t size = 0;
    EACH(i, weight->sources)
        size += ROUND_UP(sources[weight->sources.items[i]].size, AGPU_ALIGNMENT);
    agpu_span all, *arguments = run->session->arguments;
    TRY(agpu_take(run, AGPU_DEVICE, size, &all));
    agpu_separate(run->stream);
    anygpu_status status = ANYGPU_OK;
    for (size_t i = 0; i < weight->sources.count && !status; i++) {
        arguments[i] = (agpu_span){all.buffer, all.offset, sources[weight->sources.items[i]].size};
        status = upload(load, weight->sources.items[i], all.buffer, all.offset);
        all.offset += ROUND_UP(arguments[i].size, AGPU_ALIGNMENT);
    }
    arguments[weight->sources.count] = target;
    if (!status) status = agpu_launch(run, weight->packer->items, 0);
    all.buffer->users--;
    return status;
}

// Many weights share a buffer, since drivers allow few allocations and make them slowly.
static anygpu_status load_all(loader *load, agpu_weights *weights, agpu_indices wanted) {
    anygpu_session *session = load->run->session;
    const agpu_weight *all = session->model->weights.items;
    uint64_t left = 0, used = 0;
    EACH(i, wanted)
        if (!weights->spans[wanted.items[i]].buffer)
            left += ROUND_UP(all[wanted.items[i]].size + 1, AGPU_ALIGNMENT);
    agpu_buffer *arena = NULL;
    EACH(i, wanted) {
        const agpu_weight *weight = &all[wanted.items[i]];
        agpu_span *span = &weights->spans[wanted.items[i]];
        if (span->buffer) continue;
        uint64_t size = ROUND_UP(weight->size + 1, AGPU_ALIGNMENT);
        if (!arena || used + size > arena->size) {
            TRY(agpu_allocate(session->device, &weights->buffers, AGPU_DEVICE,
                              MAX(size, MIN(left, LARGEST_ARENA)), &arena));
            used = 0;
        }
        *span = (agpu_span){arena, used, weight->size};
        used += size, left -= size;
        TRY(weight->packer ? pack(load, weight, *span)
                           : upload(load, weight->sources.items[0], arena, span->offset));
    }
    return agpu_flush(load->run->stream);
}

// A packer's own tables come before the weights that need them. After a failure, none is added.
anygpu_status agpu_load_weights(agpu_run *run, agpu_weights *weights, agpu_indices wanted) {
    agpu_device *device = run->session->device;
    if (!weights->spans) TRY(NEW(weights->spans, run->session->model->weights.count));
    run->weights = weights;
    agpu_buffer *temporary = NULL, **pool = run->pool, *before = weights->buffers;
    run->pool = &temporary;
    loader load = {.run = run};
    anygpu_status status = NEW(load.chunk, CHUNK);
    if (!status) status = agpu_allocate(device, &temporary, AGPU_UPLOAD, STAGING, &load.staging);
    if (!status) status = load_all(&load, weights, wanted);
    agpu_discard(run->stream);
    for (agpu_buffer *added = weights->buffers; status && added && added != before;
         added = added->next)
        EACH(i, wanted)
            if (weights->spans[wanted.items[i]].buffer == added)
                weights->spans[wanted.items[i]].buffer = NULL;
    agpu_free_unused(device, &temporary, UINT64_MAX);
    free(load.chunk);
    run->pool = pool;
    return status;
}

// What this device does not need is checked too, so that damage shows on every machine alike.
anygpu_status agpu_verify_weights(anygpu_session *session) {
    agpu_run run = {.session = session};
    loader load = {.run = &run};
    anygpu_status status = NEW(load.chunk, CHUNK);
    for (uint32_t i = 0; i < session->model->sources.count && !status; i++)
        if (!session->is_verified[i] && !session->model->sources.items[i].blob)
            status = upload(&load, i, NULL, 0);
    free(load.chunk);
    return status;
}

void agpu_free_weights(agpu_device *device, agpu_weights *weights) {
    agpu_free_unused(device, &weights->buffers, UINT64_MAX);
    free(weights->spans);
    weights->spans = NULL;
}
