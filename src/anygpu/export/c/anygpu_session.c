// Opens and closes a session, and checks what a caller gives it.

#include "anygpu_runtime.h"

enum { USUAL_FRAMES = 3, MOST_FRAMES = 64, RUNS_TO_KEEP = 16 };

const anygpu_info *anygpu_input(const anygpu_model *model, size_t index) {
    return model && index < model->inputs.count ? &model->inputs.items[index].info : NULL;
}

const anygpu_info *anygpu_output(const anygpu_model *model, size_t index) {
    return model && index < model->outputs.count ? &model->outputs.items[index].info : NULL;
}

const char *anygpu_device_name(const anygpu_session *session) {
    return session ? session->device->adapter.name : "";
}

const char *anygpu_profile_name(const anygpu_session *session) {
    return session ? session->profile->name : "";
}

agpu_run agpu_own_run(anygpu_session *session, const agpu_profile *profile) {
    agpu_device *device = session->device;
    return (agpu_run){.session = session,
                      .profile = profile,
                      .stream = &device->stream,
                      .pool = &device->pool,
                      .weights = &session->weights,
                      .may_create = true};
}

// Sessions on one device take turns. If this succeeds, `agpu_leave` must follow.
anygpu_status agpu_enter(anygpu_session *session) {
    if (!session) return FAIL(BAD_ARGUMENT, "the session is NULL");
    agpu_lock(session->device->lock, true);
    if (!session->device->is_lost) return ANYGPU_OK;
    agpu_lock(session->device->lock, false);
    return FAIL(DEVICE_LOST, "the device was lost");
}

anygpu_status agpu_leave(anygpu_session *session, anygpu_status status) {
    agpu_device *device = session->device;
    device->is_lost |= status == ANYGPU_DEVICE_LOST;
    agpu_release_values(session);
    agpu_discard(&device->stream);
    // Once the pool has grown, it gives up what has been idle for a while.
    if (status == ANYGPU_OUT_OF_MEMORY)
        agpu_free_unused(device, &device->pool, UINT64_MAX);
    else if (device->has_grown && device->runs > RUNS_TO_KEEP)
        agpu_free_unused(device, &device->pool, device->runs - RUNS_TO_KEEP);
    device->has_grown = false;
    agpu_lock(device->lock, false);
    return status;
}

static void leave_device(anygpu_session *session) {
    agpu_device *device = session->device;
    if (!device) return;
    if (device->lock) agpu_lock(device->lock, true);
    agpu_forget_recordings(&device->stream);
    agpu_close_frames(session);
    EACH(i, session->model->inputs) agpu_assign(&session->state[i], NULL);
    EACH(i, session->model->outputs) agpu_free_unused(device, &session->results[i], UINT64_MAX);
    EACH(i, session->model->shaders) {
        if (session->pipelines[i]) device->backend->destroy_pipeline(device, session->pipelines[i]);
        session->pipelines[i] = 0;
    }
    agpu_free_weights(device, &session->weights);
    agpu_free_unused(device, &device->pool, UINT64_MAX);
    bool is_last = !--device->sessions;
    if (device->lock) agpu_lock(device->lock, false);
    if (is_last) agpu_close_device(device);
    session->device = NULL;
}

anygpu_status anygpu_close(anygpu_session *session) {
    if (!session) return ANYGPU_OK;
    leave_device(session);
    if (session->file) (void)fclose(session->file);
    void *owned[] = {session->cache,
                     session->is_verified,
                     session->pipelines,
                     session->values,
                     session->state,
                     session->places,
                     session->symbols,
                     session->arguments,
                     session->ports,
                     session->results,
                     session};
    UP_TO(i, COUNT(owned)) free(owned[i]);
    return ANYGPU_OK;
}

static anygpu_status load(anygpu_session *session) {
    TRY(agpu_enter(session));
    return agpu_leave(session, agpu_choose_profile(session, false, NULL, &session->profile));
}

// A device that fails gives way to the next best.
static anygpu_status find_device(anygpu_session *session, const anygpu_options *options) {
    if (options->share) {
        TRY(agpu_enter(options->share));
        (session->device = options->share->device)->sessions++;
        agpu_leave(options->share, ANYGPU_OK);
        return load(session);
    }
    anygpu_status best = ANYGPU_OK;
    char fault[AGPU_MESSAGE] = "";
    for (size_t rank = 0;; rank++) {
        anygpu_status status = agpu_open_device(options, rank, &session->device);
        if (status == ANYGPU_NO_GPU) return best ? agpu_explain("%s", fault), best : status;
        if (!status) status = load(session);
        bool is_the_devices = status == ANYGPU_NO_GPU || status == ANYGPU_DEVICE_FAILED ||
                              status == ANYGPU_DEVICE_LOST;
        if (!is_the_devices || session->device->is_adopted) return status;
        if (!best) best = status, (void)snprintf(fault, sizeof fault, "%s", anygpu_last_error());
        leave_device(session);
    }
}

static anygpu_status start(anygpu_session *session, const anygpu_options *options) {
    const anygpu_model *model = session->model;
    if (options->frames > MOST_FRAMES)
        return FAIL(BAD_ARGUMENT, "at most %d frames can be in flight", MOST_FRAMES);
    session->frame_count = options->frames ? options->frames : USUAL_FRAMES;
    double now = agpu_now();
    session->random = agpu_hash((uintptr_t)session, &now, sizeof now);
    if (options->cache && *options->cache) {
        TRY(NEW(session->cache, strlen(options->cache)));
        memcpy(session->cache, options->cache, strlen(options->cache));
    }
    TRY(NEW(session->is_verified, model->sources.count));
    TRY(NEW(session->pipelines, model->shaders.count));
    TRY(NEW(session->values, model->values));
    TRY(NEW(session->state, model->inputs.count));
    TRY(NEW(session->places, model->most_places));
    TRY(NEW(session->symbols, model->most_places));
    TRY(NEW(session->arguments, model->most_arguments));
    TRY(NEW(session->ports, model->inputs.count + model->outputs.count));
    TRY(NEW(session->results, model->outputs.count));
    TRY(agpu_open_weights(session, options));
    TRY(find_device(session, options));
    return agpu_verify_weights(session);
}

anygpu_status anygpu_open(const anygpu_model *model, const anygpu_options *options,
                          anygpu_session **opened) {
    if (opened) *opened = NULL;
    if (!model || !opened)
        return FAIL(BAD_ARGUMENT, "the model or the place for the session is NULL");
    anygpu_session *session;
    TRY(NEW(session, 1));
    session->model = model;
    anygpu_status status = start(session, options ? options : &(anygpu_options){0});
    if (status)
        anygpu_close(session);
    else
        *opened = session;
    return status;
}

// Notes the port of the caller's tensor at this position. Those before it have theirs.
anygpu_status agpu_find_port(anygpu_session *session, bool is_input, const char *name,
                             size_t position, const agpu_port **port) {
    agpu_ports ports = is_input ? session->model->inputs : session->model->outputs;
    size_t *found = session->ports + (is_input ? 0 : session->model->inputs.count),
           index = position;
    const char *side = is_input ? "input" : "output";
    if (name && (index >= ports.count || strcmp(name, ports.items[index].info.name) != 0))
        for (index = 0; index < ports.count && strcmp(name, ports.items[index].info.name) != 0;)
            index++;
    if (index >= ports.count)
        return name ? FAIL(BAD_ARGUMENT, "%s has no %s '%.200s'", session->model->name, side, name)
                    : FAIL(BAD_ARGUMENT, "%s has only %u %ss", session->model->name, ports.count,
                           side);
    UP_TO(i, position)
        if (found[i] == index)
            return FAIL(BAD_ARGUMENT, "the %s '%s' is given twice", side,
                        ports.items[index].info.name);
    *port = &ports.items[found[position] = index];
    return ANYGPU_OK;
}

anygpu_status agpu_take_shape(const agpu_port *port, int32_t rank, const int64_t *shape,
                              agpu_value *value) {
    const anygpu_info *info = &port->info;
    if (rank != info->rank)
        return FAIL(BAD_SIZE, "input '%s' must have %d axes, but has %d", info->name, info->rank,
                    rank);
    UP_TO(axis, rank) {
        long long size = shape[axis], low = info->low[axis], high = info->high[axis];
        if (size < low || size > high)
            return low == high ? FAIL(BAD_SIZE, "axis %d of input '%s' must be %lld, but is %lld",
                                      (int)axis, info->name, low, size)
                               : FAIL(BAD_SIZE,
                                      "axis %d of input '%s' is %lld, which is outside the "
                                      "exported range %lld..%lld",
                                      (int)axis, info->name, size, low, high);
        value->shape[axis] = size;
    }
    value->rank = rank, value->item_size = (uint32_t)info->item_size;
    return ANYGPU_OK;
}

anygpu_status agpu_check_bytes(const agpu_port *port, const agpu_value *value, uint64_t bytes) {
    if (bytes >= agpu_bytes(value)) return ANYGPU_OK;
    return FAIL(
        SMALL_BUFFER,
        "the buffer for '%s' is too small: it has %llu bytes, and its shape needs %llu in %s",
        port->info.name, (agpu_large)bytes, (agpu_large)agpu_bytes(value), port->info.type);
}

// Inputs that the caller has left out come from the state.
anygpu_status agpu_complete_inputs(anygpu_session *session, const agpu_value *state) {
    EACH(i, session->model->inputs) {
        const agpu_port *port = &session->model->inputs.items[i];
        agpu_value *value = &session->values[port->value];
        if (value->span.buffer) continue;
        if (!state || !state[i].span.buffer)
            return FAIL(BAD_ARGUMENT, "input '%s' is missing%s", port->info.name,
                        port->carried == AGPU_NONE ? "" : ": the state needs its first value");
        TRY(agpu_take_shape(port, state[i].rank, state[i].shape, value));
        agpu_assign(value, &state[i]);
    }
    return ANYGPU_OK;
}
