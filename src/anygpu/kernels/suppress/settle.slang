// A workgroup goes through the chunk of a row that begins at START, keeping each box that is left.

#include "suppress/boxes.slang"

groupshared float4 boxes[CHUNK];
groupshared bool alive[CHUNK];

void work(uint3 id, uint local)
{
    int row = group_number(id), count = min(LENGTH - START, CHUNK);
    if (row >= GROUPS) return;
    for (int i = int(local); i < count; i += THREADS)
    {
        boxes[i] = load_box(row, START + i);
        alive[i] = START == 0 ? load_candidate(row, i) : load_alive(row, START + i) != 0;
    }
    int earlier = START == 0 ? 0 : load_kept(row, KEPT_IN_ALL);
    int room = load_limit(0, 0) - earlier, kept = 0, best = 0;
    float threshold = load_threshold(0, 0);
    AllMemoryBarrierWithGroupSync(); // all have read the count that is overwritten below

    // Skipping a box needs no barrier: the next step writes only past the next box that is alive.
    for (; best < count && kept < room; best++)
    {
        if (!alive[best]) continue;
        if (local == 0) store_kept(row, kept, START + best);
        kept++;
        for (int i = best + 1 + int(local); i < count; i += THREADS)
            if (overlap(boxes[i], boxes[best], threshold)) alive[i] = false;
        GroupMemoryBarrierWithGroupSync();
    }

    for (int i = int(local); i < count; i += THREADS)
        store_result(row, START + i, i < best && alive[i]);
    if (local == 0)
    {
        store_kept(row, KEPT_LAST, kept);
        store_kept(row, KEPT_IN_ALL, earlier + kept);
    }
}
