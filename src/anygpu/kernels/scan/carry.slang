// Combines each element of a scanned tile with the total of all the tiles before it.

void compute(int item)
{
    int row = item / LENGTH, column = item % LENGTH;
    NUMBER result = load_partial(row, column);
    if (column >= TILE) result = combine(load_carry(row, column / TILE - 1), result);
    store_result(row, column, result);
}

#include "elementwise/elementwise.slang"
