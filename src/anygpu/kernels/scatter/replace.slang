// Three passes over the updates, in which the last update of a row wins.

#define WINNER(slot, index) UNIT(uint, slot, index)

void compute(int item)
{
#if defined(WRITE)
    int update = item / RUNS, run = item % RUNS;
#else
    int update = item;
#endif
    int index = load_index(0, update);
    if (index >= ROWS) return; // an empty base has no index to put in place of a bad one
#if defined(CLEAR)
    InterlockedAnd(WINNER(WINNERS, index), 0u);
#elif defined(VOTE)
    InterlockedMax(WINNER(WINNERS, index), uint(update));
#else
    if (WINNER(WINNERS, index) != uint(update)) return;
    NUMBER values[WIDTH];
    load_update(update, run, values);
    store_result(index, run, values);
#endif
}

#include "elementwise/elementwise.slang"
