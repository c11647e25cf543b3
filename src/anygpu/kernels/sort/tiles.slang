// A bitonic sort of each TILE elements of a row. Short rows share a workgroup.
//
// Ties go by index, which makes the sort stable and leaves the padding of a tile at its end.

groupshared KEY keys[SPAN];
groupshared int indices[SPAN];

void put_in_order(int a, int b)
{
    KEY key_a = keys[a], key_b = keys[b];
    int index_a = indices[a], index_b = indices[b];
    if (key_a < key_b || (key_a == key_b && index_a < index_b)) return;
    keys[a] = key_b;
    keys[b] = key_a;
    indices[a] = index_b;
    indices[b] = index_a;
}

bool locate(int group, int place, out int row, out int column)
{
    int tile = group * (SPAN / TILE) + place / TILE;
    row = tile / TILES;
    column = tile % TILES * TILE + place % TILE;
    return row < ROWS && column < LENGTH;
}

void work(uint3 id, uint local)
{
    int group = group_number(id), row, column;
    if (group >= GROUPS) return;
    for (int place = int(local); place < SPAN; place += THREADS)
    {
        keys[place] = LARGEST_KEY;
        if (locate(group, place, row, column)) keys[place] = load_element(row, column);
        indices[place] = column;
    }
    GroupMemoryBarrierWithGroupSync();

    for (int sorted = 1; sorted < TILE; sorted *= 2)
        for (int distance = sorted; distance > 0; distance /= 2)
        {
            // The first step compares mirror images, so that every run can be ascending.
            int partner = distance == sorted ? 2 * sorted - 1 : distance;
            for (int pair = int(local); pair < SPAN / 2; pair += THREADS)
            {
                int low = 2 * pair - (pair & (distance - 1));
                put_in_order(low, low ^ partner);
            }
            GroupMemoryBarrierWithGroupSync();
        }

    for (int place = int(local); place < SPAN; place += THREADS)
        if (locate(group, place, row, column))
        {
            store_index(row, column, indices[place]);
#if KEEP_KEYS
            store_key(row, column, keys[place]);
#endif
        }
}
