// The passes after the sort, in which the updates with equal keys form a segment.
//
// Within each block of STRIDE updates, a segment's first one holds the segment's total. A pass
// makes that true of blocks FAN_IN times as long. What one thread writes, no other reads.
// GATHER is the first pass, and WRITE is the one whose block has all the updates.

void load(int update, int run, out NUMBER values[WIDTH])
{
#if defined(GATHER)
    update = load_order(0, update);
#endif
    load_total(update, run, values);
}

void add(inout NUMBER total[WIDTH], NUMBER values[WIDTH])
{
    [unroll] for (int i = 0; i < WIDTH; i++) total[i] = combine(total[i], values[i]);
}

void compute(int item)
{
    int update = item / RUNS, run = item % RUNS;
    int block = update / STRIDE, key = load_key(0, update);
    bool starts_block = update % STRIDE == 0 && block % FAN_IN == 0;
    if (!starts_block && load_key(0, update - 1) == key) return;

    int first = block;
    NUMBER total[WIDTH], values[WIDTH];
    for (block++; block % FAN_IN != 0 && block <= (UPDATES - 1) / STRIDE; block++)
        if (load_key(0, block * STRIDE) != key) break;
#if defined(REDUCE)
    if (block == first + 1) return;
#endif
    load(update, run, total);
    for (int other = first + 1; other < block; other++)
    {
        load(other * STRIDE, run, values);
        add(total, values);
    }

#if defined(WRITE)
    if (key >= ROWS) return; // the base may be empty
    load_base(key, run, values);
    add(values, total);
    store_result(key, run, values);
#else
    store_result(update, run, total);
#endif
}

#include "elementwise/elementwise.slang"
