// A radix select over gaps in fixed point. A thread is a bin. Each workgroup first finds the LEVEL
// leading bytes of the cutoff from the earlier launches' histograms, and then counts the next byte
// of its part's gaps that start with those.

static const float KEYS_A_UNIT = float(1 << 8 * LEVELS) / WIDEST_GAP;
static const int AT_ONCE = 8;

groupshared float totals[2][THREADS + 1];
groupshared uint chosen;
groupshared uint counts[THREADS];

#if LEVEL
uint leading_bytes(int row, int bin)
{
    float own[LEVEL] = {};
    [unroll] for (int level = 0; level < LEVEL; level++)
        UNROLL_IF_ROOMY for (int part = 0; part < PARTS; part++)
            own[level] += load_histogram((row * LEVELS + level) * PARTS + part, bin);

    uint bytes = 0;
    float wanted = load_amount(row, 0);
    [unroll] for (int level = 0; level < LEVEL; level++)
    {
        float total = own[level];
        if (bin == 0) chosen = THREADS - 1;
        [unroll] for (int step = 0; step < 8; step++)
        {
            totals[step & 1][bin + 1] = total;
            GroupMemoryBarrierWithGroupSync();
            if (bin >= 1 << step) total += totals[step & 1][bin + 1 - (1 << step)];
        }
        totals[0][bin + 1] = total;
        if (bin == 0) totals[0][0] = 0;
        GroupMemoryBarrierWithGroupSync();
        if (BY_MASS != 0 && level == 0) wanted *= totals[0][THREADS];
        if (own[level] > 0 && total >= wanted) InterlockedMin(chosen, uint(bin));
        GroupMemoryBarrierWithGroupSync();
        bytes = bytes << 8 | chosen;
        wanted -= totals[0][chosen];
        GroupMemoryBarrierWithGroupSync();
    }
    return bytes;
}
#else
uint leading_bytes(int row, int bin) { return 0; }
#endif

// Shared memory adds only integers. So a mass is counted in fixed point, relative to the start of
// its first byte's bin, beside which it is never small.
float start_of(uint first_byte) { return float(first_byte) * (WIDEST_GAP / 256.0); }

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int bin = int(local);
#if LEVEL == LEVELS
    uint key = leading_bytes(group_number(id), bin);
    if (bin == 0) store_cutoff(group_number(id), 0, float(key + 1) / KEYS_A_UNIT);
#else
    int row = int(uint(group_number(id)) / PARTS), part = int(uint(group_number(id)) % PARTS);
    counts[bin] = 0;
    GroupMemoryBarrierWithGroupSync();
    uint bytes = leading_bytes(row, bin);

    float unit = BY_MASS != 0 ? float(0x40000000 / max(SHARE, 1)) : 1;
    int end = min((part + 1) * SHARE, LENGTH);
    for (int first = part * SHARE + bin; first < end; first += AT_ONCE * THREADS)
    {
        float gaps[AT_ONCE];
        [unroll] for (int i = 0; i < AT_ONCE; i++)
            gaps[i] = load_gap(row, min(first + i * THREADS, end - 1));
        [unroll] for (int i = 0; i < AT_ONCE; i++)
        {
            bool is_near = gaps[i] < WIDEST_GAP && first + i * THREADS < end;
            uint key = uint(select(is_near, gaps[i], 0.0) * KEYS_A_UNIT);
            float mass = BY_MASS != 0 ? exp(start_of(key >> 8 * (LEVELS - 1)) - gaps[i]) : 1;
            uint leading = key >> 8 * (LEVELS - LEVEL - 1);
            if (is_near && leading >> 8 == bytes)
                InterlockedAdd(counts[leading & 255], uint(mass * unit + 0.5));
        }
    }
    GroupMemoryBarrierWithGroupSync();
    uint first_byte = (bytes << 8 | uint(bin)) >> 8 * LEVEL;
    float scale = BY_MASS != 0 ? exp(-start_of(first_byte)) / unit : 1;
    store_histogram((row * LEVELS + LEVEL) * PARTS + part, bin, float(counts[bin]) * scale);
#endif
}
