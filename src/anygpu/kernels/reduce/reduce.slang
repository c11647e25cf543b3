// A team of threads reduces each output.
//
// Generated: `load_item` gives WIDTH elements, and `store_output` is the epilogue. With ACROSS,
// the elements belong to WIDTH neighbouring outputs. Otherwise they all belong to one.

#define HOW_SUM 0
#define HOW_MEAN 1
#define HOW_PROD 2
#define HOW_MAX 3
#define HOW_MIN 4
#define HOW_ARGMAX 5
#define HOW_ARGMIN 6

static const int RESULTS = ACROSS != 0 ? WIDTH : 1;

#if HOW == HOW_ARGMAX || HOW == HOW_ARGMIN

struct Partial
{
    NUMBER value;
    int index;
};

Partial identity() { return { IDENTITY, 0x7FFFFFFF }; }
Partial element(NUMBER value, int index) { return { value, index }; }
int result(Partial total) { return total.index; }

Partial combine(Partial a, Partial b)
{
    bool a_is_nan = !(a.value == a.value), b_is_nan = !(b.value == b.value);
    bool tie = a.value == b.value || (a_is_nan && b_is_nan);
    bool a_wins = a_is_nan || (HOW == HOW_ARGMAX ? a.value > b.value : a.value < b.value);
    if (tie ? a.index < b.index : a_wins) return a;
    return b;
}

#else

typealias Partial = NUMBER;

Partial identity() { return IDENTITY; }
Partial element(NUMBER value, int index) { return value; }

NUMBER result(Partial total)
{
#if HOW == HOW_MEAN
    return op_divide(total, NUMBER(LENGTH));
#else
    return total;
#endif
}

Partial combine(Partial a, Partial b)
{
#if HOW == HOW_MAX
    return op_maximum(a, b);
#elif HOW == HOW_MIN
    return op_minimum(a, b);
#elif HOW == HOW_PROD
    return a * b;
#else
    return a + b;
#endif
}

#endif

#if TEAM > 1
groupshared Partial partials[RESULTS][THREADS];
#endif

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;

    // Neighbouring threads read neighbouring memory, whether that lies across outputs or along.
    const uint teams = THREADS / TEAM;
    const uint spacing = ACROSS != 0 ? teams : 1;
    int member = int(local / spacing % TEAM);
    int output = group_number(id) * teams + int(ACROSS != 0 ? local % teams : local / TEAM);

    Partial totals[WIDTH];
    [unroll] for (int i = 0; i < WIDTH; i++) totals[i] = identity();
    if (output < OUTPUTS)
    {
        UNROLL for (int item = member; item < ITEMS; item += TEAM)
        {
            NUMBER values[WIDTH];
            load_item(output, item, values);
            [unroll] for (int i = 0; i < WIDTH; i++)
            {
                int index = ACROSS != 0 ? item : item * WIDTH + i;
                totals[i] = combine(totals[i], element(values[i], index));
            }
        }
    }
    [unroll] for (int i = RESULTS; i < WIDTH; i++) totals[0] = combine(totals[0], totals[i]);

#if TEAM > 1
    [unroll] for (int distance = TEAM / 2; distance > 0; distance /= 2)
    {
        if (member >= distance && member < 2 * distance)
            [unroll] for (int i = 0; i < RESULTS; i++) partials[i][local] = totals[i];
        GroupMemoryBarrierWithGroupSync();
        if (member < distance)
            [unroll] for (int i = 0; i < RESULTS; i++)
                totals[i] = combine(totals[i], partials[i][local + distance * spacing]);
    }
#endif

    if (member == 0 && output < OUTPUTS)
    {
        RESULT results[RESULTS];
        [unroll] for (int i = 0; i < RESULTS; i++) results[i] = result(totals[i]);
        store_output(output, results);
    }
}
