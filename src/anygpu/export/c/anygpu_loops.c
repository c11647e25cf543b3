// ONNX's Loop and Scan. The host counts the iterations, and waits only for a condition.

#include "anygpu_runtime.h"

static void assign_all(agpu_value *values, agpu_indices targets, agpu_indices sources) {
    EACH(i, targets) agpu_assign(&values[targets.items[i]], &values[sources.items[i]]);
}

static size_t axis_of(const agpu_sliced *sliced, int32_t rank) {
    return (size_t)(sliced->axis < 0 ? sliced->axis + rank : sliced->axis);
}

// Copies between the slice of `whole` at some index along an axis, and the dense `part`.
static anygpu_status copy_slice(agpu_run *run, const agpu_value *whole, size_t axis, int64_t index,
                                agpu_span part, bool to_whole) {
    uint64_t rows = 1, length = (uint64_t)whole->shape[axis];
    UP_TO(outer, axis) rows *= (uint64_t)whole->shape[outer];
    UP_TO(row, part.size ? rows : 0) {
        uint64_t size = part.size / rows;
        agpu_span a = {whole->span.buffer,
                       whole->span.offset + (row * length + (uint64_t)index) * size, size};
        agpu_span b = {part.buffer, part.offset + row * size, size};
        TRY(agpu_copy(run->stream, to_whole ? b : a, to_whole ? a : b));
    }
    return ANYGPU_OK;
}

static anygpu_status take_slice(agpu_run *run, const agpu_sliced *sliced, int64_t number) {
    agpu_value *whole = &run->session->values[sliced->whole.value],
               *part = &run->session->values[sliced->part];
    size_t axis = axis_of(sliced, whole->rank);
    part->rank = whole->rank - 1, part->item_size = whole->item_size;
    UP_TO(i, part->rank) part->shape[i] = whole->shape[i + (i >= axis)];
    TRY(agpu_new_value(run, part));
    return copy_slice(run, whole, axis,
                      sliced->is_reversed ? whole->shape[axis] - 1 - number : number, part->span,
                      false);
}

// Until the loop ends, the whole has the shape of a part, and holds the parts one after another.
static anygpu_status append(agpu_run *run, const agpu_step *loop, const agpu_sliced *sliced,
                            int64_t number) {
    agpu_value *whole = &run->session->values[sliced->whole.value],
               *part = &run->session->values[sliced->part];
    agpu_span held = whole->span;
    if (number && (whole->rank != part->rank ||
                   memcmp(whole->shape, part->shape, (size_t)part->rank * sizeof(int64_t)) != 0))
        return FAIL(BAD_SIZE, "%s cannot stack results whose shapes differ", loop->node);
    held.size = (uint64_t)number * part->span.size;
    if (!number || held.size + part->span.size >= held.buffer->size) {
        agpu_value larger = *part;
        TRY(agpu_take(run, AGPU_DEVICE, 2 * held.size + part->span.size, &larger.span));
        agpu_assign(whole, NULL);
        *whole = larger;
        TRY(agpu_copy(run->stream, held, whole->span));
        agpu_separate(run->stream);
    }
    return agpu_copy(run->stream, part->span, (agpu_span){whole->span.buffer, held.size, 0});
}

static anygpu_status finish_stack(agpu_run *run, const agpu_sliced *sliced, int64_t count) {
    agpu_value *whole = &run->session->values[sliced->whole.value], parts = *whole;
    if (!count) {
        parts.rank = (int32_t)sliced->whole.shape.count, parts.item_size = sliced->whole.item_size;
        EACH(i, sliced->whole.shape) parts.shape[i] = sliced->whole.shape.items[i];
    }
    size_t axis = axis_of(sliced, parts.rank + 1);
    whole->rank = parts.rank + 1, whole->item_size = parts.item_size, whole->is_known = false;
    UP_TO(i, whole->rank) whole->shape[i] = i == axis ? count : parts.shape[i - (i > axis)];
    if (!count) return agpu_new_value(run, whole);
    whole->span.size = agpu_bytes(whole);
    if (!axis && !sliced->is_reversed) return ANYGPU_OK;

    TRY(agpu_take(run, AGPU_DEVICE, whole->span.size, &whole->span));
    parts.span.buffer->users--;
    agpu_separate(run->stream);
    uint64_t size = agpu_bytes(&parts);
    for (int64_t i = 0; i < count; i++) {
        agpu_span part = {parts.span.buffer, (uint64_t)i * size, size};
        TRY(copy_slice(run, whole, axis, sliced->is_reversed ? count - 1 - i : i, part, true));
    }
    return ANYGPU_OK;
}

static anygpu_status set_number(agpu_run *run, uint32_t index, uint32_t item_size, int64_t number) {
    agpu_value *value = &run->session->values[index];
    value->rank = 0, value->item_size = item_size;
    TRY(agpu_new_value(run, value));
    agpu_know(value, &number);
    return agpu_fill(run->stream, value->span, &number);
}

static anygpu_status read_number(agpu_run *run, const agpu_step *loop, uint32_t index,
                                 int64_t *number) {
    const agpu_value *value = &run->session->values[index];
    if (value->span.size != value->item_size)
        return FAIL(BAD_SIZE, "%s: its trip count and its condition must each be one number",
                    loop->node);
    TRY(agpu_read(run, (agpu_indices){1, &index}));
    *number = value->elements[0];
    return ANYGPU_OK;
}

static anygpu_status iterate(agpu_run *run, const agpu_step *loop, int64_t number) {
    agpu_value *values = run->session->values;
    assign_all(values, loop->arguments, loop->final);
    if (loop->going_in != AGPU_NONE) values[loop->going_in].rank = 0;
    agpu_separate(run->stream);
    if (loop->counter != AGPU_NONE) TRY(set_number(run, loop->counter, sizeof number, number));
    EACH(i, loop->scanned) TRY(take_slice(run, &loop->scanned.items[i], number));
    TRY(agpu_run_block(run, loop->body));
    assign_all(values, loop->final, loop->results);
    agpu_separate(run->stream);
    EACH(i, loop->stacked) TRY(append(run, loop, &loop->stacked.items[i], number));
    if (loop->going_in != AGPU_NONE) agpu_assign(&values[loop->going_in], &values[loop->going_out]);
    return ANYGPU_OK;
}

anygpu_status agpu_run_step(agpu_run *run, const agpu_step *loop) {
    agpu_value *values = run->session->values;
    assign_all(values, loop->final, loop->initial);
    if (!loop->body) return ANYGPU_OK;

    int64_t count = INT64_MAX, going = 1, number = 0;
    if (loop->limit != AGPU_NONE) TRY(read_number(run, loop, loop->limit, &count));
    EACH(i, loop->scanned) {
        const agpu_value *whole = &values[loop->scanned.items[i].whole.value];
        int64_t length = whole->shape[axis_of(&loop->scanned.items[i], whole->rank)];
        if (i && length != count)
            return FAIL(BAD_SIZE, "%s: the inputs that it scans differ in length", loop->node);
        count = length;
    }
    agpu_separate(run->stream);
    if (loop->condition != AGPU_NONE)
        agpu_assign(&values[loop->going_in], &values[loop->condition]);
    else if (loop->going_in != AGPU_NONE)
        TRY(set_number(run, loop->going_in, sizeof(bool), true));
    bool is_heeded =
        loop->going_in != AGPU_NONE && (loop->condition != AGPU_NONE || loop->limit == AGPU_NONE);
    bool is_counted = loop->is_counted || !is_heeded;

    for (; number < count; number++) {
        // In a counted loop, a condition that has held after an iteration always will.
        if (is_heeded && !(is_counted && number > 1))
            TRY(read_number(run, loop, loop->going_in, &going));
        if (!going) break;
        bool is_endless = is_counted ? number && count > AGPU_MOST_COUNTED_ITERATIONS
                                     : number >= AGPU_MOST_OPEN_ITERATIONS;
        if (is_endless || ++run->iterations > AGPU_MOST_COUNTED_ITERATIONS)
            return FAIL(BAD_VALUE, "%s does not end within the limit of %d iterations", loop->node,
                        is_counted ? AGPU_MOST_COUNTED_ITERATIONS : AGPU_MOST_OPEN_ITERATIONS);
        TRY(iterate(run, loop, number));
    }
    EACH(i, loop->stacked) TRY(finish_stack(run, &loop->stacked.items[i], number));
    return ANYGPU_OK;
}
