// Collects commands, and submits them when the host needs a result or the watchdog a pause.
// A run that has the commands of an earlier one only rewrites their parameters.

#include "anygpu_runtime.h"

enum {
    PARAMETER_BYTES = AGPU_MOST_COMMANDS * AGPU_ALIGNMENT,
    MAILBOX_BYTES = AGPU_MOST_KNOWN * sizeof(int64_t),
    STATUS_BYTES = AGPU_MOST_CHECKED * AGPU_TENSOR_ALIGNMENT,
};

// In seconds. Windows resets a GPU that one submission holds for two, and the costs of kernels are
// only estimates. Waking from a driver's sleep can take most of a millisecond.
static const double SUBMISSION = 0.1, MOST_POLLING = 4e-3, EARLY = 2e-3, LONGEST_SLEEP = 1;

anygpu_status agpu_open_stream(agpu_stream *stream, agpu_device *device, bool is_foreign) {
    *stream = (agpu_stream){.device = device, .is_foreign = is_foreign};
    TRY(NEW(stream->commands, AGPU_MOST_COMMANDS));
    TRY(NEW(stream->written, PARAMETER_BYTES));
    // Parameters are bound as a window of fixed size, which must not pass the buffer's end.
    uint64_t size = PARAMETER_BYTES + AGPU_PARAMETER_BYTES;
    if (agpu_allocate(device, &stream->buffers, AGPU_MAPPED_DEVICE, size, &stream->parameters))
        TRY(agpu_allocate(device, &stream->buffers, AGPU_UPLOAD, size, &stream->parameters));
    size = STATUS_BYTES + AGPU_MAILBOXES * MAILBOX_BYTES;
    TRY(agpu_allocate(device, &stream->buffers, AGPU_READBACK, size, &stream->status));
    memset(stream->parameters->mapped, 0, PARAMETER_BYTES);
    memset(stream->status->mapped, 0, STATUS_BYTES);
    return ANYGPU_OK;
}

void agpu_close_stream(agpu_stream *stream) {
    if (!stream->device) return;
    UP_TO(i, AGPU_RECORDINGS) {
        stream->device->backend->destroy_recording(stream->device, &stream->recordings[i]);
        free(stream->recordings[i].encoded);
    }
    agpu_free_unused(stream->device, &stream->buffers, UINT64_MAX);
    free(stream->commands);
    free(stream->written);
}

void agpu_forget_recordings(agpu_stream *stream) {
    UP_TO(i, AGPU_RECORDINGS) stream->recordings[i].count = 0;
}

static void clear_commands(agpu_stream *stream) {
    stream->count = stream->parameter_bytes = stream->level_start = 0;
    stream->barrier = AGPU_NO_BARRIER;
    stream->cost = 0;
}

void agpu_discard(agpu_stream *stream) {
    memset(stream->status->mapped, 0, stream->checked_count * AGPU_TENSOR_ALIGNMENT);
    stream->checked_count = 0;
    clear_commands(stream);
}

// What follows waits for all that has gone before.
void agpu_separate(agpu_stream *stream) {
    if (stream->level_start == stream->count) return;
    stream->barrier = AGPU_SHADER_BARRIER;
    for (; stream->level_start < stream->count; stream->level_start++)
        if (stream->commands[stream->level_start].action != AGPU_DISPATCH)
            stream->barrier = AGPU_FULL_BARRIER;
}

static anygpu_status find_recording(agpu_stream *stream, agpu_recording **found) {
    size_t bytes = stream->count * sizeof(agpu_command);
    agpu_recording *oldest = stream->recordings;
    UP_TO(i, AGPU_RECORDINGS) {
        agpu_recording *each = *found = &stream->recordings[i];
        if (each->count == stream->count && !memcmp(each->encoded, stream->commands, bytes))
            return ANYGPU_OK;
        if (each->last_use < oldest->last_use) oldest = each;
    }
    free(oldest->encoded);
    oldest->count = 0, oldest->seconds = 0, *found = oldest;
    TRY(NEW(oldest->encoded, stream->count));
    TRY(stream->device->backend->reserve(stream, oldest));
    TRY(stream->device->backend->encode(stream, oldest, NULL));
    memcpy(oldest->encoded, stream->commands, bytes);
    oldest->count = stream->count;
    return ANYGPU_OK;
}

// It polls only around the time at which the recording ended before.
static anygpu_status await(agpu_device *device, agpu_recording *recording) {
    double start = agpu_now(),
           from = recording->seconds > MOST_POLLING ? recording->seconds - EARLY : 0;
    if (device->adapter.kind == AGPU_SOFTWARE) from = -MOST_POLLING;
    for (bool has_ended = false; !has_ended;) {
        double late = agpu_now() - start - from;
        TRY(device->backend->wait(device,
                                  late < 0              ? -late
                                  : late < MOST_POLLING ? 0
                                                        : LONGEST_SLEEP,
                                  &has_ended));
    }
    recording->last_use = agpu_now();
    recording->seconds = recording->last_use - start;
    return ANYGPU_OK;
}

static anygpu_status submit(agpu_stream *stream) {
    agpu_device *device = stream->device;
    agpu_recording *recording;
    if (stream->is_foreign)
        return FAIL(NOT_RECORDABLE, "the run has more commands than one recording can hold");
    if (!stream->count) return ANYGPU_OK;
    TRY(find_recording(stream, &recording));
    double start = agpu_now();
    TRY(device->backend->submit(device, recording));
    anygpu_status status = await(device, recording);
    if (status) return device->is_lost = true, status; // it may still be using any buffer
    // The time includes overheads, so short work shows only the least that the device can do.
    double seconds = MAX(recording->last_use - start, 1e-6),
           able = stream->cost * SUBMISSION / seconds;
    if (able > device->budget || seconds > 2 * SUBMISSION)
        device->budget = MAX(able, AGPU_FIRST_BUDGET / 16);
    clear_commands(stream);
    return ANYGPU_OK;
}

anygpu_status agpu_add(agpu_stream *stream, const agpu_command *command, const void *parameters,
                       size_t bytes, double cost) {
    bool is_long = !stream->is_foreign && stream->cost + cost > stream->device->budget;
    if (is_long || stream->count == AGPU_MOST_COMMANDS ||
        stream->parameter_bytes + bytes > PARAMETER_BYTES)
        TRY(submit(stream));
    size_t at = stream->parameter_bytes;
    if (bytes && memcmp(stream->written + at, parameters, bytes) != 0) {
        memcpy(stream->written + at, parameters, bytes);
        memcpy(stream->parameters->mapped + at, parameters, bytes);
    }
    stream->parameter_bytes += ROUND_UP(bytes, AGPU_ALIGNMENT);
    stream->cost += cost;

    agpu_command *added = &stream->commands[stream->count++],
                 *first = &stream->commands[stream->level_start];
    *added = *command;
    added->barrier = stream->barrier;
    stream->barrier = AGPU_NO_BARRIER;
    if (added->action == AGPU_DISPATCH)
        added->parameters = (uint32_t)at;
    else if (bytes)
        added->spans[0] = (agpu_span){stream->parameters, at, bytes};
    if (added->action != AGPU_DISPATCH && first->barrier) first->barrier = AGPU_FULL_BARRIER;
    return ANYGPU_OK;
}

// As many bytes as the source has.
anygpu_status agpu_copy(agpu_stream *stream, agpu_span source, agpu_span target) {
    agpu_command command = {.action = AGPU_COPY, .spans = {source, target}};
    return source.size
               ? agpu_add(stream, &command, NULL, 0, (double)source.size * AGPU_COST_OF_A_BYTE)
               : ANYGPU_OK;
}

// For a few bytes, which travel with the parameters.
anygpu_status agpu_fill(agpu_stream *stream, agpu_span target, const void *data) {
    agpu_command command = {.action = AGPU_COPY, .spans = {{0}, target}};
    return agpu_add(stream, &command, data, target.size, 0);
}

// Gives the word to which a plan's kernels write the number of a check that has failed.
anygpu_status agpu_watch(agpu_stream *stream, const agpu_plan *plan, agpu_span *status) {
    size_t count = stream->checked_count;
    if (!count || stream->checked[count - 1] != plan) {
        if (count == AGPU_MOST_CHECKED) TRY(agpu_flush(stream));
        stream->checked[stream->checked_count++] = plan;
    }
    *status = (agpu_span){stream->status, (stream->checked_count - 1) * AGPU_TENSOR_ALIGNMENT,
                          sizeof(uint32_t)};
    return ANYGPU_OK;
}

// Its commands must have ended.
anygpu_status agpu_failed_check(agpu_stream *stream) {
    UP_TO(i, stream->checked_count) {
        int64_t number = agpu_element(stream->status->mapped + i * AGPU_TENSOR_ALIGNMENT, 4, 0);
        if (!number) continue;
        if (number < 0 || number > stream->checked[i]->checks.count)
            return FAIL(DEVICE_FAILED, "the device has written over the status of a run");
        const agpu_check *check = &stream->checked[i]->checks.items[number - 1];
        agpu_explain("%s", check->message);
        return check->is_overflow ? ANYGPU_OVERFLOW : ANYGPU_BAD_VALUE;
    }
    return ANYGPU_OK;
}

anygpu_status agpu_flush(agpu_stream *stream) {
    TRY(submit(stream));
    anygpu_status status = agpu_failed_check(stream);
    agpu_discard(stream);
    return status;
}

// Room for the host to read a small value from.
agpu_span agpu_mailbox(const agpu_stream *stream, size_t number) {
    return (agpu_span){stream->status, STATUS_BYTES + number * MAILBOX_BYTES, MAILBOX_BYTES};
}
