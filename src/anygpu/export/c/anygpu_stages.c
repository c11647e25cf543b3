// Runs a module's tree of blocks. Of each block it takes the first stage whose guards hold.

#include "anygpu_runtime.h"

// Without a source, the target only gives up its memory.
void agpu_assign(agpu_value *target, const agpu_value *source) {
    if (source && source->span.buffer) source->span.buffer->users++;
    if (target->span.buffer) target->span.buffer->users--;
    if (source)
        *target = *source;
    else
        target->span.buffer = NULL, target->is_known = false;
}

void agpu_release_values(anygpu_session *session) {
    UP_TO(i, session->model->values) agpu_assign(&session->values[i], NULL);
}

uint64_t agpu_bytes(const agpu_value *value) {
    int64_t bytes = value->item_size;
    UP_TO(axis, value->rank) bytes = agpu_multiply(bytes, value->shape[axis]);
    return (uint64_t)bytes;
}

// Gives a value that has its shape new memory.
anygpu_status agpu_new_value(agpu_run *run, agpu_value *value) {
    agpu_assign(value, NULL);
    return agpu_take(run, AGPU_DEVICE, agpu_bytes(value), &value->span);
}

// Keeps a small value's elements on the host.
void agpu_know(agpu_value *value, const void *data) {
    uint64_t count = value->span.size / value->item_size;
    value->is_known = count <= AGPU_MOST_KNOWN;
    UP_TO(i, value->is_known * count) value->elements[i] = agpu_element(data, value->item_size, i);
}

// Waits once for as many small values as there are mailboxes.
anygpu_status agpu_read(agpu_run *run, agpu_indices values) {
    for (size_t next = 0; next < values.count;) {
        agpu_value *batch[AGPU_MAILBOXES];
        size_t count = 0;
        for (; next < values.count && count < AGPU_MAILBOXES; next++) {
            agpu_value *value = &run->session->values[values.items[next]];
            if (!value->is_known && value->span.size / value->item_size <= AGPU_MOST_KNOWN)
                batch[count++] = value;
        }
        if (!count) break;
        if (run->stream->is_foreign)
            return FAIL(NOT_RECORDABLE,
                        "%s cannot be recorded: the host has to read a value that decides a size, "
                        "a branch or a loop",
                        run->session->model->name);
        agpu_separate(run->stream);
        UP_TO(i, count) TRY(agpu_copy(run->stream, batch[i]->span, agpu_mailbox(run->stream, i)));
        TRY(agpu_flush(run->stream));
        UP_TO(i, count)
            agpu_know(batch[i], run->stream->status->mapped + agpu_mailbox(run->stream, i).offset);
    }
    return ANYGPU_OK;
}

// A symbol takes the first size that it meets, and all others must equal that.
static bool bind_symbol(int64_t *symbol, int64_t size) {
    if (*symbol < 0) *symbol = size;
    return *symbol == size && size >= 0 && size < INT32_MAX;
}

static bool bind_operands(anygpu_session *session, agpu_operands operands) {
    EACH(i, operands) {
        const agpu_operand *operand = &operands.items[i];
        const agpu_value *value = &session->values[operand->value];
        if (value->rank != (int32_t)operand->shape.count || value->item_size != operand->item_size)
            return false;
        EACH(axis, operand->shape) {
            int64_t size = operand->shape.items[axis], actual = value->shape[axis];
            if (size < 0 ? !bind_symbol(&session->symbols[~size], actual) : size != actual)
                return false;
        }
        EACH(at, operand->symbols) {
            uint32_t symbol = operand->symbols.items[at];
            int64_t actual = value->elements[at];
            if (symbol == AGPU_NONE ? actual != operand->elements.items[at]
                                    : !bind_symbol(&session->symbols[symbol], actual))
                return false;
        }
    }
    return true;
}

static bool binds(anygpu_session *session, const agpu_stage *stage) {
    UP_TO(i, stage->symbols) session->symbols[i] = -1;
    if (stage->seed != AGPU_NONE) { // by Knuth's linear congruential generator
        session->random = session->random * 6364136223846793005u + 1442695040888963407u;
        session->symbols[stage->seed] = (int64_t)(session->random >> 33);
    }
    return bind_operands(session, stage->inputs) && bind_operands(session, stage->known);
}

static anygpu_status refuse(anygpu_session *session, const agpu_block *block) {
    const char *reason =
        "they disagree with each other, or lead to a branch or a size that was not exported";
    for (size_t i = block->stages.count; i--;) {
        const agpu_stage *stage = &block->stages.items[i];
        if (!binds(session, stage) || !agpu_evaluate(session, &stage->guards, stage->symbols))
            continue;
        size_t first = 0;
        while (session->places[stage->guards.tests.items[first]]) first++;
        if (stage->refusals.items[first]) reason = stage->refusals.items[first];
    }
    return FAIL(BAD_SIZE, "%s does not take inputs of these sizes: %s", session->model->name,
                reason);
}

static void set_constants(agpu_run *run, agpu_operands constants) {
    EACH(i, constants) {
        const agpu_operand *given = &constants.items[i];
        agpu_value value = {.span = run->weights->spans[given->weight],
                            .item_size = given->item_size};
        value.rank = (int32_t)given->shape.count, value.is_known = given->elements.count > 0;
        EACH(axis, given->shape) value.shape[axis] = given->shape.items[axis];
        EACH(at, given->elements) value.elements[at] = given->elements.items[at];
        agpu_assign(&run->session->values[given->value], &value);
    }
}

// The session's places are those of the stage's guards.
static anygpu_status run_stage(agpu_run *run, const agpu_stage *stage) {
    anygpu_session *session = run->session;
    agpu_span *argument = session->arguments;
    EACH(i, stage->inputs) *argument++ = session->values[stage->inputs.items[i].value].span;
    EACH(i, stage->outputs) {
        const agpu_operand *output = &stage->outputs.items[i];
        agpu_value *value = &session->values[output->value];
        agpu_assign(value, NULL);
        value->rank = (int32_t)output->shape.count, value->item_size = output->item_size;
        EACH(axis, output->shape) value->shape[axis] = session->places[output->shape.items[axis]];
    }
    const agpu_function *function =
        stage->function ? stage->function : run->profile->functions.items[stage->number];
    const agpu_plan *plan = agpu_choose(session, function, stage->symbols);
    if (!plan)
        return FAIL(BAD_SIZE, "%s has no kernels for inputs of these sizes", session->model->name);
    EACH(i, stage->outputs) {
        const agpu_operand *output = &stage->outputs.items[i];
        agpu_value *value = &session->values[output->value];
        if (output->result != AGPU_NONE)
            TRY(run->place(run, output->result, plan->reads_outputs, value));
        if (!value->span.buffer) TRY(agpu_new_value(run, value));
        *argument++ = value->span;
    }
    return agpu_launch(run, plan, stage->symbols);
}

anygpu_status agpu_run_block(agpu_run *run, const agpu_block *block) {
    anygpu_session *session = run->session;
    while (block) {
        TRY(agpu_read(run, block->known));
        const agpu_stage *stage = NULL;
        for (size_t i = 0; i < block->stages.count && !stage; i++) {
            const agpu_stage *each = &block->stages.items[i];
            set_constants(run, each->constants);
            if (binds(session, each) && !agpu_evaluate(session, &each->guards, each->symbols))
                stage = each;
        }
        if (!stage) return refuse(session, block);
        if (stage->outputs.count) TRY(run_stage(run, stage));
        EACH(i, stage->steps) TRY(agpu_run_step(run, &stage->steps.items[i]));
        EACH(i, stage->dead) agpu_assign(&session->values[stage->dead.items[i]], NULL);
        block = stage->rest;
    }
    return ANYGPU_OK;
}
