// A run in an application's own commands, on its buffers and textures. Preparing is the same run,
// except that it may create what it lacks, and that its commands go nowhere.

#include "anygpu_runtime.h"

enum { PITCHED_SOURCE, PITCHED_WIDTH, PITCHED_RESULT }; // the values of a port's `repitch`

// Its buffers are apart from the device's pool, and stay, since commands in flight refer to them.
struct agpu_frames {
    agpu_stream *streams;
    agpu_buffer *pool;
    agpu_buffer *foreign;              // for each input, and then each output
    const anygpu_resource **resources; // for each output that the caller wants
    agpu_value *state;
    bool has_state, has_overflowed;
};

void agpu_close_frames(anygpu_session *session) {
    struct agpu_frames *frames = session->frames;
    if (!frames) return;
    UP_TO(i, frames->state ? session->model->inputs.count : 0) agpu_assign(&frames->state[i], NULL);
    UP_TO(i, frames->streams ? session->frame_count + 1 : 0) agpu_close_stream(&frames->streams[i]);
    agpu_free_unused(session->device, &frames->pool, UINT64_MAX);
    free(frames->streams), free(frames->foreign), free(frames->resources), free(frames->state);
    free(frames);
    session->frames = NULL;
}

static anygpu_status open_frames(anygpu_session *session) {
    const anygpu_model *model = session->model;
    TRY(NEW(session->frames, 1));
    struct agpu_frames *frames = session->frames;
    TRY(NEW(frames->foreign, model->inputs.count + model->outputs.count));
    TRY(NEW(frames->resources, model->outputs.count));
    TRY(NEW(frames->state, model->inputs.count));
    TRY(NEW(frames->streams, session->frame_count + 1));
    UP_TO(i, session->frame_count + 1)
        TRY(agpu_open_stream(&frames->streams[i], session->device, true));
    return ANYGPU_OK;
}

// While preparing, a picture that has no buffer is taken to be a texture.
static bool is_texture(const agpu_run *run, const agpu_port *port,
                       const anygpu_resource *resource) {
    return resource->texture || (run->may_create && !resource->buffer && port->dxgi_format);
}

static anygpu_status wrap(agpu_run *run, const agpu_port *port, const anygpu_resource *resource,
                          const agpu_value *value, agpu_buffer *buffer, agpu_span *span) {
    uint64_t size = agpu_bytes(value);
    *span = (agpu_span){run->stream->status, 0, size}; // stands in where nothing is to be accessed
    if (!size || (run->may_create && !resource->buffer)) return ANYGPU_OK;
    if (!resource->buffer)
        return FAIL(BAD_ARGUMENT, "'%s' has neither a buffer nor a texture", port->info.name);
    if (resource->offset % AGPU_TENSOR_ALIGNMENT)
        return FAIL(BAD_ARGUMENT, "the offset of '%s' must be a multiple of %d", port->info.name,
                    AGPU_TENSOR_ALIGNMENT);
    TRY(agpu_check_bytes(port, value, resource->bytes / 4 * 4)); // kernels access whole words
    *buffer = (agpu_buffer){.handle = (uintptr_t)resource->buffer,
                            .size = resource->offset + resource->bytes / 4 * 4,
                            .users = buffer->users};
    run->session->device->backend->locate_buffer(run->session->device, buffer);
    *span = (agpu_span){buffer, resource->offset, size};
    return ANYGPU_OK;
}

// Gives a picture rows of so many texels.
static anygpu_status repitch(agpu_run *run, const agpu_port *port, agpu_value *picture,
                             int64_t width) {
    agpu_value *values = run->session->values;
    if (picture->shape[1] == width) return ANYGPU_OK;
    agpu_assign(&values[PITCHED_SOURCE], picture);
    agpu_assign(&values[PITCHED_WIDTH], &(agpu_value){.span = {run->stream->status, 0, 0},
                                                      .rank = 2,
                                                      .item_size = 1,
                                                      .shape = {0, width}});
    TRY(agpu_run_block(run, port->repitch));
    agpu_assign(picture, &values[PITCHED_RESULT]);
    return ANYGPU_OK;
}

static anygpu_status copy_texture(agpu_run *run, const agpu_port *port,
                                  const anygpu_resource *resource, agpu_value *picture,
                                  agpu_action action) {
    if (!port->dxgi_format)
        return FAIL(BAD_ARGUMENT,
                    "'%s' cannot be a texture, since it was not exported as a picture in a "
                    "texture's format",
                    port->info.name);
    int64_t height = picture->shape[0], width = picture->shape[1],
            texel = picture->shape[2] * picture->item_size;
    if (!width || !height)
        return FAIL(BAD_SIZE, "the texture '%s' would be empty", port->info.name);
    int64_t unit = run->session->device->backend->row_alignment,
            pitch = ROUND_UP(width * texel, unit) / texel;
    if (action == AGPU_READ_TEXTURE) {
        picture->shape[1] = pitch;
        TRY(agpu_new_value(run, picture));
    } else {
        TRY(repitch(run, port, picture, pitch));
    }
    agpu_command command = {.action = action,
                            .object = (uintptr_t)resource->texture,
                            .parameters = resource->state,
                            .grid = {(uint32_t)width, (uint32_t)height, (uint32_t)pitch},
                            .texel_size = (uint32_t)texel,
                            .dxgi_format = port->dxgi_format,
                            .spans = {picture->span}};
    agpu_separate(run->stream);
    TRY(agpu_add(run->stream, &command, NULL, 0, 0));
    return action == AGPU_READ_TEXTURE ? repitch(run, port, picture, width) : ANYGPU_OK;
}

static anygpu_status feed(agpu_run *run, const anygpu_resource *resource, size_t position) {
    anygpu_session *session = run->session;
    const agpu_port *port;
    TRY(agpu_find_port(session, true, resource->name, position, &port));
    agpu_value *value = &session->values[port->value];
    TRY(agpu_take_shape(port, resource->rank, resource->shape, value));
    if (is_texture(run, port, resource))
        return copy_texture(run, port, resource, value, AGPU_READ_TEXTURE);
    agpu_span span;
    TRY(wrap(run, port, resource, value, &session->frames->foreign[session->ports[position]],
             &span));
    (value->span = span).buffer->users++;
    return ANYGPU_OK;
}

static anygpu_status output_span(agpu_run *run, size_t output, const agpu_value *value,
                                 agpu_span *span) {
    const anygpu_model *model = run->session->model;
    struct agpu_frames *frames = run->session->frames;
    return wrap(run, &model->outputs.items[output], frames->resources[output], value,
                &frames->foreign[model->inputs.count + output], span);
}

static anygpu_status place_in_buffer(agpu_run *run, uint32_t output, bool is_read,
                                     agpu_value *value) {
    (void)is_read;
    const anygpu_resource *resource = run->session->frames->resources[output];
    if (!resource || is_texture(run, &run->session->model->outputs.items[output], resource))
        return ANYGPU_OK;
    agpu_span span;
    TRY(output_span(run, output, value, &span));
    (value->span = span).buffer->users++;
    return ANYGPU_OK;
}

static anygpu_status deliver(agpu_run *run, size_t output) {
    const agpu_port *port = &run->session->model->outputs.items[output];
    const anygpu_resource *resource = run->session->frames->resources[output];
    agpu_value *value = &run->session->values[port->value],
               *picture = &run->session->values[PITCHED_SOURCE];
    if (!is_texture(run, port, resource)) {
        agpu_span span;
        TRY(output_span(run, output, value, &span));
        agpu_separate(run->stream);
        return span.buffer == value->span.buffer ? ANYGPU_OK
                                                 : agpu_copy(run->stream, value->span, span);
    }
    bool fits = resource->rank == 3 && resource->shape[0] == value->shape[0] &&
                resource->shape[1] == value->shape[1];
    if (!run->may_create && !fits)
        return FAIL(BAD_SIZE, "the texture '%s' must have the shape [%lld, %lld, %lld]",
                    port->info.name, (long long)value->shape[0], (long long)value->shape[1],
                    (long long)value->shape[2]);
    agpu_assign(picture, value);
    return copy_texture(run, port, resource, picture, AGPU_WRITE_TEXTURE);
}

// The state stays in one place, so that a recording may be submitted more than once.
static anygpu_status carry(agpu_run *run, size_t input) {
    const anygpu_model *model = run->session->model;
    const agpu_port *port = &model->inputs.items[input];
    agpu_value *state = &run->session->frames->state[input];
    const agpu_value *result = &run->session->values[model->outputs.items[port->carried].value],
                     *before = &run->session->values[port->value];
    size_t shape = (size_t)before->rank * sizeof(int64_t);
    if (result->rank != before->rank || memcmp(result->shape, before->shape, shape) != 0)
        return FAIL(NOT_RECORDABLE, "a recording can only carry '%s' if its shape stays the same",
                    port->info.name);
    if (!state->span.buffer || memcmp(state->shape, before->shape, shape) != 0) {
        if (!run->may_create)
            return FAIL(NOT_PREPARED, "the state '%s' was prepared with another shape",
                        port->info.name);
        agpu_value fresh = *result; // earlier recordings may have used any buffer of the pool
        TRY(agpu_allocate(run->session->device, run->pool, AGPU_DEVICE, result->span.size,
                          &fresh.span.buffer));
        fresh.span.offset = 0, fresh.is_known = run->session->frames->has_state = false;
        agpu_assign(state, &fresh);
    }
    agpu_separate(run->stream);
    return result->span.buffer == state->span.buffer
               ? ANYGPU_OK
               : agpu_copy(run->stream, result->span, state->span);
}

static anygpu_status collect(anygpu_session *session, agpu_stream *stream, bool may_create,
                             const anygpu_resource *inputs, size_t input_count,
                             const anygpu_resource *outputs, size_t output_count) {
    const anygpu_model *model = session->model;
    struct agpu_frames *frames = session->frames;
    if ((input_count && !inputs) || (output_count && !outputs))
        return FAIL(BAD_ARGUMENT, "the inputs or the outputs are NULL");
    agpu_run run = agpu_own_run(session, session->profile);
    run.stream = stream, run.pool = &frames->pool, run.may_create = may_create,
    run.place = place_in_buffer;
    agpu_discard(stream);
    EACH(i, model->outputs) frames->resources[i] = NULL;
    UP_TO(i, output_count) {
        const agpu_port *port;
        TRY(agpu_find_port(session, false, outputs[i].name, i, &port));
        frames->resources[port - model->outputs.items] = &outputs[i];
    }
    UP_TO(i, input_count) TRY(feed(&run, &inputs[i], i));
    TRY(agpu_complete_inputs(session, frames->has_state || may_create ? frames->state : NULL));
    TRY(agpu_run_block(&run, model->block));
    EACH(i, model->outputs)
        if (frames->resources[i]) TRY(deliver(&run, i));
    EACH(i, model->inputs)
        if (model->inputs.items[i].carried != AGPU_NONE) TRY(carry(&run, i));
    return ANYGPU_OK;
}

static anygpu_status prepare(anygpu_session *session, const anygpu_resource *inputs,
                             size_t input_count, anygpu_resource *outputs, size_t output_count) {
    if (!session->device->is_adopted)
        return FAIL(BAD_ARGUMENT, "only a session on the application's own device can record");
    anygpu_status status = session->frames ? ANYGPU_OK : open_frames(session);
    if (status) return agpu_close_frames(session), status;
    if (session->frames->has_overflowed && !session->profile->is_wide)
        TRY(agpu_choose_profile(session, true, NULL, &session->profile));
    // The frames may be in flight, so it works on the last stream, which is none of theirs. The
    // second pass finds the buffers as a recording will.
    agpu_stream *streams = session->frames->streams, *spare = &streams[session->frame_count];
    UP_TO(pass, 2) {
        agpu_release_values(session);
        TRY(collect(session, spare, true, inputs, input_count, outputs, output_count));
    }
    UP_TO(i, session->frame_count)
        TRY(session->device->backend->reserve(spare, streams[i].recordings));
    UP_TO(i, output_count) {
        const agpu_value *value =
            &session->values[session->model->outputs
                                 .items[session->ports[session->model->inputs.count + i]]
                                 .value];
        outputs[i].rank = value->rank;
        UP_TO(axis, value->rank) outputs[i].shape[axis] = value->shape[axis];
        if (!outputs[i].buffer) outputs[i].bytes = ROUND_UP(value->span.size, 4u);
    }
    return ANYGPU_OK;
}

anygpu_status anygpu_prepare(anygpu_session *session, const anygpu_resource *inputs,
                             size_t input_count, anygpu_resource *outputs, size_t output_count) {
    TRY(agpu_enter(session));
    return agpu_leave(session, prepare(session, inputs, input_count, outputs, output_count));
}

static anygpu_status find_frame(anygpu_session *session, uint32_t frame, agpu_stream **stream) {
    if (!session->frames) return FAIL(NOT_PREPARED, "anygpu_prepare must come first");
    if (frame >= session->frame_count)
        return FAIL(BAD_ARGUMENT, "frame %u is not below options.frames, which is %u", frame,
                    session->frame_count);
    *stream = &session->frames->streams[frame];
    return ANYGPU_OK;
}

// After a failure, nothing has been added to the commands.
anygpu_status anygpu_record(anygpu_session *session, void *commands, uint32_t frame,
                            const anygpu_resource *inputs, size_t input_count,
                            const anygpu_resource *outputs, size_t output_count) {
    TRY(agpu_enter(session));
    agpu_stream *stream = NULL;
    anygpu_status status = commands ? find_frame(session, frame, &stream)
                                    : FAIL(BAD_ARGUMENT, "the commands are NULL");
    if (!status)
        status = collect(session, stream, false, inputs, input_count, outputs, output_count);
    if (!status) status = session->device->backend->encode(stream, stream->recordings, commands);
    if (!status) session->frames->has_state = true;
    return agpu_leave(session, status);
}

anygpu_status anygpu_check(anygpu_session *session, uint32_t frame) {
    TRY(agpu_enter(session));
    agpu_stream *stream = NULL;
    anygpu_status status = find_frame(session, frame, &stream);
    if (!status) status = agpu_failed_check(stream);
    if (status == ANYGPU_OVERFLOW && !session->profile->is_wide) {
        session->frames->has_overflowed = true;
        agpu_explain("%s. After anygpu_prepare, it is kept in float32", anygpu_last_error());
    }
    return agpu_leave(session, status);
}
