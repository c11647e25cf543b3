// `rest` has the rows that are yet to be solved. They move up after each step, since an array stays
// in registers only if its indices are constants. Places past the last row are never used.

void compute(int item)
{
    int system = int(uint(item) / uint(COLUMNS));
    int column = item - system * COLUMNS, first = system * ROWS, last = first + ROWS - 1;

    NUMBER rest[HELD];
    [unroll] for (int i = 0; i < HELD; i++) rest[i] = load_b(min(first + i, last), column);
    [loop] for (int step = 0; step < ROWS; step++)
    {
        NUMBER x = rest[0];
#if !UNIT_DIAGONAL
        x = op_divide(x, load_a(first + step, step));
#endif
        store_x(first + step, column, x);
        [unroll] for (int i = 1; i < HELD; i++)
            rest[i - 1] = rest[i] - load_a(min(first + step + i, last), step) * x;
    }
}

#include "elementwise/elementwise.slang"
