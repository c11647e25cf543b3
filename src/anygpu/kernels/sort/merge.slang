// Merges neighbouring sorted runs of WIDTH elements. A thread writes RUN elements of the result,
// after a binary search for how many of those before them come from the left. The left wins ties.

void compute(int item)
{
    int row = item / RUNS, first = item % RUNS * RUN;
    int start = first & ~(2 * WIDTH - 1);
    int middle = start + min(WIDTH, LENGTH - start), end = middle + min(WIDTH, LENGTH - middle);

    int before = first - start;
    int low = max(before - (end - middle), 0), high = min(before, middle - start);
    while (low < high)
    {
        int taken = (low + high) / 2;
        if (load_key(row, start + taken) <= load_key(row, middle + before - taken - 1))
            low = taken + 1;
        else
            high = taken;
    }

    int left = start + low, right = middle + before - low;
    for (int column = first; column < min(first + RUN, end); column++)
    {
        KEY a = load_key(row, min(left, middle - 1)), b = load_key(row, min(right, end - 1));
        bool from_left = right == end || (left < middle && a <= b);
        store_index(row, column, load_index(row, from_left ? left : right));
#if KEEP_KEYS
        store_key(row, column, from_left ? a : b);
#endif
        left += int(from_left);
        right += int(!from_left);
    }
}

#include "elementwise/elementwise.slang"
