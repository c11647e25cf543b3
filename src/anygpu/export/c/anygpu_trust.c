// Finds the best profile that a device covers and passes the tests of. Some drivers advertise
// matrix instructions that they get wrong, and some emulate them.

#include "anygpu_runtime.h"

enum { HEATS = 4, REPEATS = 4 };

static anygpu_status compare(agpu_run *run, const agpu_expected *expected, bool *is_right) {
    const agpu_value *value = &run->session->values[expected->value];
    agpu_span copy;
    void *bounds;
    TRY(agpu_take(run, AGPU_READBACK, value->span.size, &copy));
    copy.buffer->users--;
    agpu_separate(run->stream);
    TRY(agpu_copy(run->stream, value->span, copy));
    TRY(agpu_flush(run->stream));
    TRY(agpu_inflate(expected->bounds, &bounds));
    UP_TO(i, expected->bounds->size / (2 * sizeof(int64_t))) {
        int64_t found = agpu_element(copy.buffer->mapped, value->item_size, i * expected->stride);
        if (found < 0) found = -(found & INT64_MAX >> (64 - 8 * value->item_size));
        *is_right &=
            agpu_element(bounds, 8, 2 * i) <= found && found <= agpu_element(bounds, 8, 2 * i + 1);
    }
    free(bounds);
    return ANYGPU_OK;
}

// The two take turns, so that a rising clock favours neither.
static anygpu_status race(agpu_run *run, const agpu_test *test, bool *has_won) {
    double best[2] = {1e9, 1e9};
    UP_TO(turn, 2 * HEATS) {
        UP_TO(i, REPEATS) TRY(agpu_run_block(run, turn % 2 ? test->rival : test->block));
        double start = agpu_now();
        TRY(agpu_flush(run->stream));
        double seconds = agpu_now() - start;
        best[turn % 2] = MIN(best[turn % 2], seconds);
    }
    *has_won = best[0] < best[1];
    return ANYGPU_OK;
}

static anygpu_status run_tests(agpu_run *run, agpu_weights *weights, const char **failed) {
    TRY(agpu_build_pipelines(run, run->profile->test_shaders));
    TRY(agpu_load_weights(run, weights, run->profile->test_weights));
    EACH(i, run->profile->tests) {
        const agpu_test *test = &run->profile->tests.items[i];
        bool passes = true;
        // The times of a software driver are those that other programs leave it.
        if (!test->rival)
            TRY(agpu_run_block(run, test->block));
        else if (run->session->device->adapter.kind != AGPU_SOFTWARE)
            TRY(race(run, test, &passes));
        EACH(j, test->expected) TRY(compare(run, &test->expected.items[j], &passes));
        if (!passes) return *failed = test->name, ANYGPU_OK;
    }
    return ANYGPU_OK;
}

// It works on values of its own, so that a run can call it and keep its inputs.
static anygpu_status examine(anygpu_session *session, const agpu_profile *profile) {
    size_t size;
    char *cached = agpu_load_cached(session, profile->key, &size);
    const char *failed = cached ? cached : "";
    anygpu_status status = ANYGPU_OK;
    agpu_value *values = session->values;
    if (!cached && !(status = NEW(session->values, session->model->values))) {
        agpu_buffer *pool = NULL;
        agpu_weights weights = {0};
        agpu_run run = agpu_own_run(session, profile);
        run.pool = &pool;
        status = run_tests(&run, &weights, &failed);
        agpu_discard(run.stream);
        agpu_release_values(session);
        agpu_free_unused(session->device, &pool, UINT64_MAX);
        agpu_free_weights(session->device, &weights);
        free(session->values);
        if (!status) agpu_store_cached(session, profile->key, failed, strlen(failed));
    }
    session->values = values;
    if (*failed)
        status =
            FAIL(DEVICE_FAILED, "%s fails the test of %s", session->device->adapter.name, failed);
    free(cached);
    return status;
}

// Also loads its weights.
anygpu_status agpu_choose_profile(anygpu_session *session, bool is_wide,
                                  const agpu_profile *worse_than, const agpu_profile **chosen) {
    const anygpu_model *model = session->model;
    const agpu_device *device = session->device;
    anygpu_status status = worse_than ? ANYGPU_DEVICE_FAILED : ANYGPU_NO_GPU;
    for (size_t i = worse_than ? (size_t)(worse_than - model->profiles.items) + 1 : 0;
         i < model->profiles.count; i++) {
        const agpu_profile *profile = &model->profiles.items[i];
        if (!agpu_covers(device, profile) || (is_wide && !profile->is_wide)) continue;
        agpu_run run = agpu_own_run(session, profile);
        status = examine(session, profile);
        if (!status) status = agpu_build_pipelines(&run, profile->packer_shaders);
        if (!status) status = agpu_load_weights(&run, &session->weights, profile->weights);
        if (!status) *chosen = profile;
        if (status != ANYGPU_DEVICE_FAILED || device->is_lost) return status;
    }
    if (status != ANYGPU_NO_GPU) return status;
    return FAIL(NO_GPU, "%s was exported with no shaders for %s on %s", model->name,
                device->adapter.name, device->backend->title);
}
