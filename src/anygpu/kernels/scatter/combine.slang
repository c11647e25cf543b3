// The passes after the sort, each with a thread for each update. Equal keys form a segment.

#if defined(GATHER)

void compute(int item) { store_value(0, item, load_update(0, load_order(0, item))); }

#else

bool starts_segment(int item) { return item == 0 || load_key(0, item - 1) != load_key(0, item); }

#if defined(REDUCE)

// Within each block of STRIDE updates, a segment's first one holds the segment's total. This makes
// that true of blocks FAN_IN times as long. What one thread writes, no other reads.
void compute(int item)
{
    int block = item / STRIDE, key = load_key(0, item);
    if (!(item % STRIDE == 0 && block % FAN_IN == 0) && !starts_segment(item)) return;
    NUMBER total = load_value(0, item);
    for (block++; block % FAN_IN != 0 && block <= (ITEMS - 1) / STRIDE; block++)
    {
        if (load_key(0, block * STRIDE) != key) break;
        total = combine(total, load_value(0, block * STRIDE));
    }
    store_value(0, item, total);
}

#else

void compute(int item)
{
    int key = load_key(0, item);
    if (!starts_segment(item) || key >= SIZE) return; // the base may be empty
    store_result(0, key, combine(load_base(0, key), load_value(0, item)));
}

#endif
#endif

#include "elementwise/elementwise.slang"
