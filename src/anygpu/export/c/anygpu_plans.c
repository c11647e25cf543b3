// Chooses a function's plan for a run's sizes, makes its pipelines, and adds its dispatches.

#include "anygpu_runtime.h"

typedef struct {
    agpu_run *run;
    uint32_t *shaders;
} missing_shaders;

static anygpu_status build_one(void *context, size_t number) {
    const missing_shaders *missing = context;
    anygpu_session *session = missing->run->session;
    uint32_t index = missing->shaders[number];
    const agpu_shader *shader = &session->model->shaders.items[index];
    agpu_build build = {
        .shader = shader, .code_size = shader->code->size, .is_kept = session->cache != NULL};
    build.is_addressed = missing->run->profile->features & AGPU_DEVICE_ADDRESSES;
    TRY(agpu_inflate(shader->code, &build.code));
    build.cached = agpu_load_cached(session, shader->key, &build.cached_size);
    anygpu_status status = session->device->backend->create_pipeline(session->device, &build,
                                                                     &session->pipelines[index]);
    if (!status && build.fresh)
        agpu_store_cached(session, shader->key, build.fresh, build.fresh_size);
    free(build.code), free(build.cached), free(build.fresh);
    return status;
}

// The shaders are distinct.
anygpu_status agpu_build_pipelines(agpu_run *run, agpu_indices shaders) {
    missing_shaders missing = {run, NULL};
    size_t count = 0;
    EACH(i, shaders) {
        if (run->session->pipelines[shaders.items[i]]) continue;
        if (!run->may_create)
            return FAIL(NOT_PREPARED, "these sizes need kernels that anygpu_prepare has not made");
        if (!count) TRY(NEW(missing.shaders, shaders.count));
        missing.shaders[count++] = shaders.items[i];
    }
    anygpu_status status = count ? agpu_in_parallel(count, build_one, &missing) : ANYGPU_OK;
    free(missing.shaders);
    return status;
}

// Of those that are right for the session's symbols, the one that was made for the likest sizes.
const agpu_plan *agpu_choose(anygpu_session *session, const agpu_function *function,
                             uint32_t symbols) {
    const agpu_plan *best = NULL;
    size_t fewest = SIZE_MAX;
    for (size_t i = 0; i < function->count && fewest; i++) {
        const agpu_plan *plan = &function->items[i];
        if (agpu_evaluate(session, &plan->required, symbols)) continue;
        // One without preferences is for any size.
        size_t misses = plan->preferred.tests.count
                            ? agpu_evaluate(session, &plan->preferred, symbols)
                            : SIZE_MAX - 1;
        if (misses < fewest) best = plan, fewest = misses;
    }
    return best;
}

static agpu_span span_of(const agpu_run *run, const agpu_plan *plan, uint32_t slot,
                         agpu_span scratch, agpu_span status) {
    const int64_t *places = run->session->places;
    size_t index = slot / AGPU_SLOT_KINDS;
    switch (slot % AGPU_SLOT_KINDS) {
    case AGPU_ARGUMENT: return run->session->arguments[index];
    case AGPU_WEIGHT: return run->weights->spans[index];
    case AGPU_REGION:
        return (agpu_span){scratch.buffer, (uint64_t)places[plan->regions.items[2 * index]],
                           (uint64_t)places[plan->regions.items[2 * index + 1]]};
    default: return status;
    }
}

// Gives the slot's parameter: an address, or else an offset into a buffer that is bound.
static anygpu_status bind_slot(const agpu_device *device, agpu_command *command, agpu_span span,
                               uint64_t *parameter) {
    *parameter = span.buffer->address + span.offset;
    if (command->is_addressed) return ANYGPU_OK;
    uint64_t reach = MIN(device->adapter.binding_range, (uint64_t)1 << 31);
    *parameter = span.offset % AGPU_ALIGNMENT;
    if (*parameter + span.size > reach)
        return FAIL(BAD_SIZE, "a tensor of %llu bytes is too large: this device binds %llu at most",
                    (agpu_large)span.size, (agpu_large)reach);
    span.offset -= *parameter;
    span.size = ROUND_UP(*parameter + MAX(span.size, 1), AGPU_TENSOR_ALIGNMENT);
    span.size = MIN(span.size, MIN(reach, span.buffer->size - span.offset));
    command->spans[command->bindings++] = span;
    return ANYGPU_OK;
}

// A long dispatch starts its workgroups a range at a time. The last word says which comes first.
static anygpu_status add_slices(agpu_stream *stream, agpu_command *command, uint32_t *words,
                                size_t count, int64_t groups, double cost) {
    for (int64_t first = 0, each; first < groups; first += each) {
        double affordable = stream->device->budget / cost * (double)groups;
        each = groups - first;
        if (!stream->is_foreign && affordable < (double)each) {
            each = MAX((int64_t)affordable, 1);
            if (each > AGPU_GRID_WIDTH) each -= each % AGPU_GRID_WIDTH;
        }
        command->grid[0] = (uint32_t)MIN(each, AGPU_GRID_WIDTH);
        command->grid[1] = (uint32_t)((each + AGPU_GRID_WIDTH - 1) / AGPU_GRID_WIDTH);
        command->grid[2] = 1;
        words[count - 1] = (uint32_t)first;
        TRY(agpu_add(stream, command, words, count * sizeof *words,
                     cost * (double)each / (double)groups));
    }
    return ANYGPU_OK;
}

static anygpu_status add_dispatches(agpu_run *run, const agpu_plan *plan, agpu_span scratch) {
    const int64_t *places = run->session->places;
    const uint32_t *entry = plan->entries.items;
    agpu_span status = {run->stream->status, 0, 0};
    if (plan->checks.count) TRY(agpu_watch(run->stream, plan, &status));
    EACH(i, plan->dispatches) {
        const agpu_dispatch *dispatch = &plan->dispatches.items[i];
        if (!i || dispatch->level != dispatch[-1].level) agpu_separate(run->stream);
        agpu_command command = {.action = AGPU_DISPATCH,
                                .object = run->session->pipelines[dispatch->shader]};
        command.is_addressed = (run->profile->features & AGPU_DEVICE_ADDRESSES) != 0;
        uint32_t words[AGPU_PARAMETER_BYTES / sizeof(uint32_t)];
        size_t count = 0;
        UP_TO(j, dispatch->slots) {
            uint64_t parameter;
            TRY(bind_slot(run->session->device, &command,
                          span_of(run, plan, *entry++, scratch, status), &parameter));
            words[count++] = (uint32_t)parameter, words[count++] = (uint32_t)(parameter >> 32);
        }
        UP_TO(j, dispatch->parameters) words[count++] = (uint32_t)places[*entry++];
        double cost = (double)MAX(places[dispatch->cost], 1);
        TRY(add_slices(run->stream, &command, words, count, places[dispatch->groups], cost));
    }
    return ANYGPU_OK;
}

// On the session's symbols and arguments.
anygpu_status agpu_launch(agpu_run *run, const agpu_plan *plan, uint32_t symbols) {
    const int64_t *places = run->session->places;
    agpu_evaluate(run->session, &plan->sizes, symbols);
    UP_TO(i, plan->limits.count / 2) {
        int64_t size = places[plan->limits.items[2 * i]], limit = plan->limits.items[2 * i + 1];
        if (size > limit || size < -limit - 1)
            return FAIL(BAD_SIZE, "the size %lld is too large: the limit is %lld", (long long)size,
                        (long long)limit);
    }
    TRY(agpu_build_pipelines(run, plan->shaders));
    agpu_span scratch;
    TRY(agpu_take(run, AGPU_DEVICE, (uint64_t)places[plan->scratch], &scratch));
    anygpu_status status = add_dispatches(run, plan, scratch);
    scratch.buffer->users--;
    return status;
}
