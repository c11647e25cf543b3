// A team of threads scans each tile of a row. Only a row of one tile has a team of under THREADS.

groupshared NUMBER totals[THREADS];

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int member = int(local) % TEAM;
    int tile = group_number(id) * (THREADS / TEAM) + int(local) / TEAM;
    int row = tile / TILES, first = tile % TILES * TILE + member * RUN;
    int length = row < ROWS ? LENGTH : 0;

    NUMBER partial[RUN], total = IDENTITY;
    [unroll] for (int i = 0; i < RUN; i++)
    {
        if (first + i < length) total = combine(total, load_element(row, first + i));
        partial[i] = total;
    }

    totals[local] = total;
    GroupMemoryBarrierWithGroupSync();
    for (int distance = 1; distance < TEAM; distance *= 2)
    {
        if (member >= distance) total = combine(totals[local - distance], total);
        GroupMemoryBarrierWithGroupSync();
        totals[local] = total;
        GroupMemoryBarrierWithGroupSync();
    }

    NUMBER before = IDENTITY;
    if (member > 0) before = totals[local - 1];
    [unroll] for (int i = 0; i < RUN; i++)
        if (first + i < length) store_result(row, first + i, combine(before, partial[i]));
}
