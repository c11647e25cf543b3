// A team of threads finds two statistics of a row, then maps it: a softmax or a normalisation.
//
// Generated: `load_item` gives WIDTH elements of a row, and `load_epilogue` and `use_epilogue` are
// the epilogue. A row of up to HELD items a thread stays in registers, and all its loads start at
// once. With HELD 0 it is read once for each pass.

#include "rows/statistics.slang"
#include "rows/team.slang"

#if HELD
#define FOR_EACH_ITEM \
    [unroll] for (int turn = 0, item = member; turn < HELD; turn++, item += TEAM) if (item < items)
#define FETCH(values) float values[WIDTH] = held[turn]
#define EPILOGUE_LOADS fetched[turn]
#else
#define FOR_EACH_ITEM for (int item = member; item < items; item += TEAM)
#define FETCH(values) float values[WIDTH]; load_item(row, item, values)
#define EPILOGUE_LOADS load_epilogue(row, item)
#endif

#define FOR_EACH_ELEMENT(statement)                                \
    FOR_EACH_ITEM                                                  \
    {                                                              \
        FETCH(values);                                             \
        [unroll] for (int i = 0; i < WIDTH; i++) { float x = values[i]; statement; } \
    }

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local);
    int member = thread % TEAM;
    int row = group_number(id) * (THREADS / TEAM) + thread / TEAM;
    int items = row < ROWS ? ITEMS : 0;

#if HELD
    float held[HELD][WIDTH];
    LoadedEpilogue fetched[HELD];
    [unroll] for (int turn = 0; turn < HELD; turn++)
    {
        int2 inside = min(int2(row, member + turn * TEAM), int2(ROWS, ITEMS) - 1);
        load_item(inside.x, inside.y, held[turn]);
        fetched[turn] = load_epilogue(inside.x, inside.y);
    }
#endif

    float shift = 0, total = 0;
#if SOFTMAX
    shift = -INFINITY;
    FOR_EACH_ELEMENT(shift = max(shift, x))
    shift = team_max(shift, thread);
#if LOGARITHM
    // The peak's 1 stays out of the sum, in which it would swallow tiny probabilities.
    float peaks = 0;
    FOR_EACH_ELEMENT(if (x - shift == 0) peaks++; else total += exp(x - shift))
    total = team_sum(total, thread);
    float scale = op_log1p(total + (team_sum(peaks, thread) - 1));
#else
    FOR_EACH_ELEMENT(total += exp(x - shift))
    float scale = 1 / team_sum(total, thread);
#endif
#else
    // Two passes, since the mean of the squares less the squared mean cancels badly.
#if CENTER
    FOR_EACH_ELEMENT(shift += x)
    shift = op_divide(team_sum(shift, thread), float(ITEMS * WIDTH));
#endif
    FOR_EACH_ELEMENT(total += (x - shift) * (x - shift))
    float scale = rsqrt(team_sum(total, thread) / float(ITEMS * WIDTH) + EPSILON);
#endif

    FOR_EACH_ITEM
    {
        FETCH(values);
        [unroll] for (int i = 0; i < WIDTH; i++) values[i] = mapped(values[i], shift, scale);
        use_epilogue(EPILOGUE_LOADS, row, item, values);
    }
}
