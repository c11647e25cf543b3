// Drops each box from START on that overlaps one which the chunk before START kept.

#include "suppress/boxes.slang"

void compute(int item)
{
    int row = item / REST, column = START + item % REST;
    bool alive = START == CHUNK ? load_candidate(row, column) : load_alive(row, column) != 0;
    alive = alive && load_kept(row, KEPT_IN_ALL) < load_limit(0, 0);
    float4 box = load_box(row, column);
    float threshold = load_threshold(0, 0);
    for (int i = load_kept(row, KEPT_LAST) - 1; alive && i >= 0; i--)
        alive = !overlap(box, load_box(row, load_kept(row, i)), threshold);
    store_alive(row, column, int(alive));
}

#include "elementwise/elementwise.slang"
