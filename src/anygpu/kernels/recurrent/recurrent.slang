// The steps from FIRST up to LAST. A team of threads computes each hidden unit of each sequence.
//
// With RESIDENT, a workgroup has all the units of a sequence and passes them on in shared memory.
// Otherwise a launch is one step, or one half of a step of a GRU that RESETS before it ADVANCES.
// Generated: the activations `gate`, `candidate` and `squash`, as far as the cell has them.

#define CELL_RNN 0
#define CELL_GRU 1
#define CELL_GRU_RESET_AFTER 2
#define CELL_LSTM 3
#define CELL_LSTM_COUPLED 4

#include "rows/team.slang"

typealias Real = NUMBER;
typealias Real2 = vector<Real, 2>;
typealias Real4 = vector<Real, 4>;

static const int UNITS = THREADS / TEAM;
static const int RESET = 2; // which of the three saved states is the one that was reset

#if RESIDENT
groupshared Real resident[3][UNITS];
#endif

struct Unit
{
    int sequence, number, thread;
    bool writes; // one member of each team that has a unit

    // An element of the state before step `time`, as an earlier launch left it.
    Real saved(int time, int i)
    {
        if (time == 0) return load_initial(sequence, i);
        return load_state(time % 2 * BATCH + sequence, i);
    }

    void fetch(int time, bool reset, int run, out Real h[WIDTH])
    {
#if RESIDENT
        [unroll] for (int i = 0; i < WIDTH; i++)
            h[i] = resident[reset ? RESET : time % 2][run * WIDTH + i];
#else
        Real initial[WIDTH];
        load_initials(sequence, run, initial);
        load_states((reset ? RESET : time % 2) * BATCH + sequence, run, h);
        [unroll] for (int i = 0; i < WIDTH; i++) h[i] = time == 0 && !reset ? initial[i] : h[i];
#endif
    }

    void publish(int which, Real h)
    {
#if RESIDENT
        if (writes) resident[which][number] = h;
        GroupMemoryBarrierWithGroupSync();
#else
        if (writes) store_state(which * BATCH + sequence, number, h);
#endif
    }

    // The recurrent products of COUNT gates from `first`. Every thread must take part.
    Real4 products<let COUNT : int>(int time, int first, bool reset = false)
    {
        Real4 sums = 0;
        UNROLL for (int first_run = 0; first_run < HIDDEN / WIDTH; first_run += TEAM)
        {
            int run = first_run + thread % TEAM;
            if (HIDDEN / WIDTH % TEAM != 0 && run >= HIDDEN / WIDTH) break;
            Real weights[COUNT][WIDTH], h[WIDTH];
            [ForceUnroll] for (int g = 0; g < COUNT; g++)
                load_weights((first + g) * HIDDEN + number, run, weights[g]);
            fetch(time, reset, run, h);
            [ForceUnroll] for (int g = 0; g < COUNT; g++)
                [unroll] for (int i = 0; i < WIDTH; i++) sums[g] += h[i] * weights[g][i];
        }
#if TEAM > 1
        [ForceUnroll] for (int g = 0; g < COUNT; g++) sums[g] = team_sum(sums[g], thread);
#endif
        return sums;
    }

    Real input(int time, int g)
    {
        return load_input(time * BATCH + sequence, g * HIDDEN + number);
    }

    // This unit's (h, c) after step `time`.
    Real2 advance(int time, Real h, Real c)
    {
#if CELL == CELL_RNN
        return Real2(gate(input(time, 0) + products<1>(time, 0).x), 0);
#elif CELL == CELL_GRU || CELL == CELL_GRU_RESET_AFTER
#if CELL == CELL_GRU
        Real4 sums = products<1>(time, 0);
        Real recurrent = products<1>(time, 2, true).x + load_extra(2, number);
#else
        Real4 sums = products<3>(time, 0);
        Real recurrent = gate(input(time, 1) + sums.y) * (sums.z + load_extra(2, number));
#endif
        Real update = gate(input(time, 0) + sums.x);
        return Real2((1 - update) * candidate(input(time, 2) + recurrent) + update * h, 0);
#else
        Real4 sums = Real4(input(time, 0), input(time, 1), input(time, 2), input(time, 3));
        sums += products<4>(time, 0);
        Real admit = gate(sums.x + load_extra(0, number) * c);
        Real forget = 1 - admit;
        if (CELL == CELL_LSTM) forget = gate(sums.z + load_extra(2, number) * c);
        c = forget * c + admit * candidate(sums.w);
        return Real2(gate(sums.y + load_extra(1, number) * c) * squash(c), c);
#endif
    }
};

void work(uint3 id, uint local)
{
    int group = group_number(id), thread = thread_number(local);
    if (group >= GROUPS) return;
#if RESIDENT
    int sequence = group, number = thread / TEAM;
#else
    // Neighbouring teams have the same unit of other sequences, and so share its weights.
    uint team = uint(group * UNITS + thread / TEAM);
    int sequence = int(team % uint(BATCH)), number = int(team / uint(BATCH));
#endif
    bool writes = number < HIDDEN && thread % TEAM == 0;
    Unit unit = { sequence, min(number, HIDDEN - 1), thread, writes };
    int length = load_length(0, unit.sequence);

    const bool has_cell = CELL >= CELL_LSTM;
    Real2 state = Real2(unit.saved(FIRST, unit.number), 0);
    if (has_cell) state.y = unit.saved(FIRST, HIDDEN + unit.number);
#if RESIDENT
    // A whole launch has an even number of steps, so it ends by overwriting what it began with.
    AllMemoryBarrierWithGroupSync();
    unit.publish(FIRST % 2, state.x);
#endif

    for (int time = FIRST; time < LAST; time++)
    {
#if RESETS
        unit.publish(RESET, gate(unit.input(time, 1) + unit.products<1>(time, 1).x) * state.x);
#endif
#if ADVANCES
        Real2 next = unit.advance(time, state.x, state.y);
        if (time < length) state = next;
        int row = time * BATCH + unit.sequence;
        if (writes) store_result(row, number, state.x);
        if (writes && has_cell) store_result(row, HIDDEN + number, state.y);
#if RESIDENT
        unit.publish((time + 1) % 2, state.x);
#endif
#endif
    }

#if ADVANCES
    if (writes) store_state(LAST % 2 * BATCH + unit.sequence, number, state.x);
    if (writes && has_cell) store_state(LAST % 2 * BATCH + unit.sequence, HIDDEN + number, state.y);
#endif
}
