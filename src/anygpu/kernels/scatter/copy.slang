// Starts the result as a copy of the base.

void compute(int item) { store_result(0, item, load_base(0, item)); }

#include "elementwise/elementwise.slang"
