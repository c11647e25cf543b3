// A workgroup goes through the chunk of a row that begins at START, keeping each box that is left.
// It settles a word of 32 boxes between barriers, since their overlaps can be known beforehand.

#include "suppress/boxes.slang"

groupshared float4 boxes[CHUNK];
// 0 for a box that is out. Else its own bit in its word, and those of the earlier ones that it
// overlaps.
groupshared uint rivals[CHUNK];

uint rivals_of(int i, float threshold)
{
    uint bits = 1u << (i & 31);
    for (int j = i & ~31; j < i; j++)
        if (overlap(boxes[i], boxes[j], threshold)) bits |= 1u << (j & 31);
    return bits;
}

void work(uint3 id, uint local)
{
    int row = group_number(id), count = min(LENGTH - START, CHUNK), thread = int(local);
    if (row >= GROUPS) return;
    for (int i = thread; i < count; i += THREADS) boxes[i] = load_box(row, START + i);
    int earlier = START == 0 ? 0 : load_kept(row, KEPT_IN_ALL);
    int room = load_limit(0, 0) - earlier, kept = 0;
    float threshold = load_threshold(0, 0);
    AllMemoryBarrierWithGroupSync(); // all have read the count that is overwritten below

    for (int i = thread; i < count; i += THREADS)
    {
        bool alive = START == 0 ? load_candidate(row, i) : load_alive(row, START + i) != 0;
        rivals[i] = 0;
        if (alive && room > 0) rivals[i] = rivals_of(i, threshold);
    }

    for (int first = 0; first < count; first += 32)
    {
        GroupMemoryBarrierWithGroupSync();
        uint chosen = 0;
        int length = min(count - first, 32);
        for (int j = 0; j < length; j++)
        {
            uint bits = rivals[first + j];
            if (bits == 0 || (bits & chosen) != 0 || kept >= room) continue;
            if (thread == j) store_kept(row, kept, START + first + j);
            chosen |= 1u << j;
            kept++;
        }
        if (thread < length) store_result(row, START + first + thread, (chosen >> thread & 1) != 0);
        for (int i = first + 32 + thread; i < count; i += THREADS)
        {
            uint rest = rivals[i] == 0 ? 0 : chosen;
            for (int j = first; rest != 0; j++, rest >>= 1)
                if ((rest & 1) != 0 && overlap(boxes[i], boxes[j], threshold)) rivals[i] = 0;
        }
    }

    if (thread == 0)
    {
        store_kept(row, KEPT_LAST, kept);
        store_kept(row, KEPT_IN_ALL, earlier + kept);
    }
}
