// Three passes, each with a thread for each update, in which the last update of an element wins.

#define WINNER(slot, index) UNIT(uint, slot, index)

void compute(int item)
{
    int index = load_index(0, item);
    if (index >= SIZE) return; // an empty base has no index to put in place of a bad one
#if defined(CLEAR)
    InterlockedAnd(WINNER(WINNERS, index), 0u);
#elif defined(VOTE)
    InterlockedMax(WINNER(WINNERS, index), uint(item));
#else
    if (WINNER(WINNERS, index) == uint(item)) store_result(0, index, load_update(0, item));
#endif
}

#include "elementwise/elementwise.slang"
