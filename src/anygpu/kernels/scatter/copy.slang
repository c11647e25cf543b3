// Starts the result as a copy of the base.

void compute(int item)
{
    NUMBER values[WIDTH];
    load_base(item / RUNS, item % RUNS, values);
    store_result(item / RUNS, item % RUNS, values);
}

#include "elementwise/elementwise.slang"
