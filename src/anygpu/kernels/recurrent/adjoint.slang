// The gradients of the steps from FIRST up to LAST, which are counted from the end.
//
// Teams and launches are as in recurrent.slang. What is passed on is each gate's gradient.

#include "rows/team.slang"

static const int UNITS = THREADS / TEAM;
static const int GIVEN = 0, KEEP = 1, FACTORS = 2, GIVEN_C = 2 + GATES, SLOPE = 3 + GATES;

#if RESIDENT
groupshared float resident[2][GATES * UNITS];
#endif

// What the later step's gates add to the gradient of a unit. Every thread must take part.
float from_later(int step, int sequence, int number, int thread)
{
    float sum = 0;
    UNROLL for (int first_run = 0; first_run < GATES * HIDDEN / WIDTH; first_run += TEAM)
    {
        int run = first_run + thread % TEAM;
        if (GATES * HIDDEN / WIDTH % TEAM != 0 && run >= GATES * HIDDEN / WIDTH) break;
        float weights[WIDTH], later[WIDTH];
        load_weights(number, run, weights);
#if RESIDENT
        [unroll] for (int i = 0; i < WIDTH; i++) later[i] = resident[step % 2][run * WIDTH + i];
#else
        load_states(step % 2 * BATCH + sequence, run, later);
#endif
        [unroll] for (int i = 0; i < WIDTH; i++) sum += later[i] * weights[i];
    }
#if TEAM > 1
    sum = team_sum(sum, thread);
#endif
    return step == 0 ? 0.0 : sum; // nothing has been written before the first
}

void work(uint3 id, uint local)
{
    int group = group_number(id), thread = thread_number(local);
    if (group >= GROUPS) return;
#if RESIDENT
    int sequence = group, number = thread / TEAM;
#else
    uint team = uint(group * UNITS + thread / TEAM);
    int sequence = int(team % uint(BATCH)), number = int(team / uint(BATCH));
#endif
    bool writes = number < HIDDEN && thread % TEAM == 0;
    number = min(number, HIDDEN - 1);

    // The gates' gradients, and then what the state passes on.
    float own[GATES + 1];
    [unroll] for (int g = 0; g <= GATES; g++)
        own[g] = FIRST == 0 ? 0.0 : load_state(FIRST % 2 * BATCH + sequence, g * HIDDEN + number);
#if RESIDENT
    AllMemoryBarrierWithGroupSync(); // the launch ends by overwriting what has just been read
#endif

    for (int step = FIRST; step < LAST; step++)
    {
#if RESIDENT
        [unroll] for (int g = 0; g < GATES; g++)
            if (writes) resident[step % 2][g * HIDDEN + number] = own[g];
        GroupMemoryBarrierWithGroupSync();
#endif
        int row = (STEPS - 1 - step) * BATCH + sequence;
        float terms[2 + GATES + 2 * HAS_CELL];
        [unroll] for (int i = 0; i < 2 + GATES + 2 * HAS_CELL; i++)
            terms[i] = load_term(row, i * HIDDEN + number);
        float of_h = terms[GIVEN] + from_later(step, sequence, number, thread);
#if HAS_CELL
        float of_state = terms[SLOPE] * of_h + terms[GIVEN_C] + own[GATES];
#else
        float of_state = of_h + own[GATES];
#endif
        [unroll] for (int g = 0; g < GATES; g++)
        {
            own[g] = terms[FACTORS + g] * (HAS_CELL != 0 && g == GATES - 1 ? of_h : of_state);
            if (writes) store_result(row, g * HIDDEN + number, own[g]);
        }
        own[GATES] = terms[KEEP] * of_state;
        if (writes) store_result(row, GATES * HIDDEN + number, of_state);
    }
    [unroll] for (int g = 0; g <= GATES; g++)
        if (writes) store_state(LAST % 2 * BATCH + sequence, g * HIDDEN + number, own[g]);
}
