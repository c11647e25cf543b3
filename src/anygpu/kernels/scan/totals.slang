// Collects the total of each whole tile, which is its last element once it is scanned.

void compute(int item)
{
    int row = item / LENGTH, tile = item % LENGTH;
    store_total(row, tile, load_partial(row, tile * TILE + TILE - 1));
}

#include "elementwise/elementwise.slang"
