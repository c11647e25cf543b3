// A run from the host's arrays to the host's arrays.

#include "anygpu_runtime.h"

// Kernels write outputs up to the first size straight to the host's memory; for larger ones a copy
// is faster. One core moves too little to keep up with the bus, so large arrays are shared out.
enum { LARGEST_DIRECT_OUTPUT = 64 << 10, SMALLEST_SHARE = 2 << 20, MOST_SHARES = 4 };

typedef struct {
    uint8_t *target;
    const uint8_t *source;
    size_t size, share;
} host_copy;

static anygpu_status copy_share(void *context, size_t number) {
    const host_copy *copy = context;
    size_t start = number * copy->share;
    memmove(copy->target + start, copy->source + start, MIN(copy->share, copy->size - start));
    return ANYGPU_OK;
}

static void copy_on_host(void *target, const void *source, size_t size) {
    size_t shares = MIN(size / SMALLEST_SHARE, MOST_SHARES);
    if (shares > 1)
        agpu_in_parallel(shares, copy_share, &(host_copy){target, source, size, size / shares + 1});
    else if (size)
        memmove(target, source, size);
}

// Whether its magnitudes are all below the limit, but not all 0. One look is enough for most.
static bool is_small(const uint8_t *data, size_t count, float limit) {
    bool has_any = false;
    UP_TO(i, count) {
        float number;
        memcpy(&number, data + (i < 7 ? count * i / 7 : i) * sizeof number, sizeof number);
        if (!(number < limit && number > -limit)) return false;
        has_any |= number != 0;
    }
    return has_any;
}

// All inputs go up in one buffer.
static anygpu_status feed(agpu_run *run, const anygpu_tensor *inputs, size_t count,
                          bool *has_small) {
    anygpu_session *session = run->session;
    uint64_t size = 0;
    UP_TO(i, count) {
        const agpu_port *port;
        TRY(agpu_find_port(session, true, inputs[i].name, i, &port));
        agpu_value *value = &session->values[port->value];
        TRY(agpu_take_shape(port, inputs[i].rank, inputs[i].shape, value));
        TRY(agpu_check_bytes(port, value, inputs[i].data ? inputs[i].bytes : 0));
        value->span = (agpu_span){NULL, size, agpu_bytes(value)};
        size += ROUND_UP(MIN(value->span.size, session->device->adapter.largest_buffer),
                         AGPU_ALIGNMENT);
    }
    agpu_span written, read;
    bool maps = session->device->adapter.features & AGPU_MAPPED_DEVICE_MEMORY;
    if (maps && !agpu_take(run, AGPU_MAPPED_DEVICE, size, &written)) { // others may fill its heap
        read = written;
    } else {
        TRY(agpu_take(run, AGPU_UPLOAD, size, &written));
        written.buffer->users--;
        TRY(agpu_take(run, AGPU_DEVICE, size, &read));
    }
    UP_TO(i, count) {
        const agpu_port *port = &session->model->inputs.items[session->ports[i]];
        agpu_value *value = &session->values[port->value];
        (value->span.buffer = read.buffer)->users++;
        copy_on_host(written.buffer->mapped + value->span.offset, inputs[i].data, value->span.size);
        agpu_know(value, inputs[i].data);
        if (session->model->small_input > 0 && !strcmp(port->info.type, "float32"))
            *has_small |= is_small(inputs[i].data, value->span.size / sizeof(float),
                                   session->model->small_input);
    }
    read.buffer->users--;
    if (read.buffer != written.buffer) TRY(agpu_copy(run->stream, written, read));
    return agpu_complete_inputs(session, session->state);
}

// An output's buffer only grows, and the old ones stay, so that a pointer to one is always known.
static anygpu_status reserve_result(anygpu_session *session, size_t output, uint64_t size) {
    agpu_buffer **list = &session->results[output], *made;
    if (*list && (*list)->size > size) return ANYGPU_OK;
    uint64_t doubled = *list ? MIN(2 * (*list)->size, session->device->adapter.largest_buffer) : 0;
    return agpu_allocate(session->device, list, AGPU_READBACK, MAX(size, doubled), &made);
}

// A caller may pass a tensor again as a run has left it, also to another session. So the last size,
// unless it is in use, marks a pointer as ours.
static int64_t mark_of(const void *data) { return ~(int64_t)(uintptr_t)data; }

static bool is_our_own(const anygpu_session *session, const anygpu_tensor *tensor) {
    EACH(i, session->model->outputs)
        for (const agpu_buffer *each = session->results[i]; each; each = each->next)
            if (each->mapped == tensor->data) return true;
    return !tensor->data || tensor->shape[ANYGPU_MAX_RANK - 1] == mark_of(tensor->data);
}

static anygpu_status place_on_host(agpu_run *run, uint32_t output, bool is_read,
                                   agpu_value *value) {
    // Without narrow stores, kernels use atomics, which need not work across the bus.
    uint32_t narrow = AGPU_INT8 | AGPU_INT16;
    bool stores = value->item_size >= 4 || (run->profile->features & narrow) == narrow;
    uint64_t size = agpu_bytes(value);
    bool suits = agpu_shares_memory(&run->session->device->adapter) ||
                 (stores && !is_read && size <= LARGEST_DIRECT_OUTPUT);
    if (!suits || run->session->model->outputs.items[output].carried != AGPU_NONE) return ANYGPU_OK;
    TRY(reserve_result(run->session, output, size));
    value->span = (agpu_span){run->session->results[output], 0, size};
    value->span.buffer->users++;
    return ANYGPU_OK;
}

static anygpu_status compute(anygpu_session *session, const agpu_profile *profile, size_t count) {
    const anygpu_model *model = session->model;
    agpu_run run = agpu_own_run(session, profile);
    run.place = place_on_host;
    TRY(agpu_run_block(&run, model->block));
    agpu_separate(run.stream);
    UP_TO(i, count) {
        size_t output = session->ports[model->inputs.count + i];
        agpu_span span = session->values[model->outputs.items[output].value].span;
        TRY(reserve_result(session, output, span.size));
        if (span.buffer != session->results[output])
            TRY(agpu_copy(run.stream, span, (agpu_span){session->results[output], 0, span.size}));
    }
    return agpu_flush(run.stream);
}

// After an overflow of float16, or a kernel that the driver refuses, another profile takes over.
static anygpu_status compute_somehow(anygpu_session *session, bool has_small, size_t count) {
    agpu_stream *stream = &session->device->stream;
    for (bool wants_wide = has_small;;) {
        if (wants_wide && !session->wide && !session->profile->is_wide) {
            TRY(agpu_flush(stream));
            TRY(agpu_choose_profile(session, true, NULL, &session->wide));
        }
        const agpu_profile **profile =
            wants_wide && !session->profile->is_wide ? &session->wide : &session->profile;
        anygpu_status status = compute(session, *profile, count);
        if (!status && wants_wide && !has_small) session->profile = *profile;
        if (status == ANYGPU_OVERFLOW && !(*profile)->is_wide) {
            wants_wide = true;
        } else if (status == ANYGPU_DEVICE_FAILED && !session->device->is_lost) {
            TRY(agpu_flush(stream));
            TRY(agpu_choose_profile(session, (*profile)->is_wide, *profile, profile));
        } else {
            return status;
        }
    }
}

static anygpu_status deliver(anygpu_session *session, anygpu_tensor *outputs, size_t count) {
    const anygpu_model *model = session->model;
    anygpu_status status = ANYGPU_OK;
    UP_TO(i, count) {
        size_t output = session->ports[model->inputs.count + i];
        const agpu_port *port = &model->outputs.items[output];
        const agpu_value *value = &session->values[port->value];
        anygpu_tensor *tensor = &outputs[i];
        void *result = session->results[output]->mapped;
        if (is_our_own(session, tensor)) {
            tensor->data = result, tensor->bytes = value->span.size;
            tensor->shape[ANYGPU_MAX_RANK - 1] = mark_of(result);
        } else if (agpu_check_bytes(port, value, tensor->bytes)) {
            status = ANYGPU_SMALL_BUFFER;
        } else {
            copy_on_host(tensor->data, result, value->span.size);
        }
        tensor->name = tensor->name ? tensor->name : port->info.name, tensor->rank = value->rank;
        UP_TO(axis, value->rank) tensor->shape[axis] = value->shape[axis];
    }
    return status;
}

static anygpu_status run_once(anygpu_session *session, const anygpu_tensor *inputs,
                              size_t input_count, anygpu_tensor *outputs, size_t output_count) {
    const anygpu_model *model = session->model;
    if ((input_count && !inputs) || (output_count && !outputs))
        return FAIL(BAD_ARGUMENT, "the inputs or the outputs are NULL");
    session->device->runs++;
    const agpu_port *port;
    UP_TO(i, output_count) TRY(agpu_find_port(session, false, outputs[i].name, i, &port));
    agpu_run run = agpu_own_run(session, session->profile);
    bool has_small = false;
    TRY(feed(&run, inputs, input_count, &has_small));
    TRY(compute_somehow(session, has_small, output_count));
    TRY(deliver(session, outputs, output_count));
    EACH(i, model->inputs) { // only now, so that a run that fails leaves the state as it was
        uint32_t output = model->inputs.items[i].carried;
        if (output != AGPU_NONE)
            agpu_assign(&session->state[i], &session->values[model->outputs.items[output].value]);
    }
    return ANYGPU_OK;
}

anygpu_status anygpu_run(anygpu_session *session, const anygpu_tensor *inputs, size_t input_count,
                         anygpu_tensor *outputs, size_t output_count) {
    TRY(agpu_enter(session));
    return agpu_leave(session, run_once(session, inputs, input_count, outputs, output_count));
}
