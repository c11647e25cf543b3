// The block of queries that a workgroup takes, and the keys that it has to visit for them.
//
// Generated: `adjust_part` applies the steps to SCORE_PART scores. If attention is RANGED,
// `load_range` gives a query's first key and the one after its last. Unless SECOND_DEPTH is 0, the
// depth from there on gives the `seconds`, products of their own.

#if RANGED
groupshared int extremes[4];
#endif

struct QueryBlock
{
    int batch, first_query;
    int2 visited; // the first key of the first block, and the end
    int2 common; // the keys that all its queries see

    // Every thread of the workgroup must take part.
    __init(int group, int thread)
    {
#if RANGED
        // Causal attention's last blocks take longest, so those of all heads start first.
        int rank = int(uint(group) / uint(HEADS));
        batch = group - rank * HEADS;
        first_query = (BLOCKS_PER_HEAD - 1 - rank) * BLOCK_QUERIES;
        if (thread < 4) extremes[thread] = -KEYS;
        GroupMemoryBarrierWithGroupSync();
        if (thread < BLOCK_QUERIES)
        {
            int2 own = load_range(batch, min(first_query + thread, QUERIES - 1));
            int4 ends = int4(-own.x, own.y, own.x, -own.y);
            [unroll] for (int i = 0; i < 4; i++) InterlockedMax(extremes[i], ends[i]);
        }
        GroupMemoryBarrierWithGroupSync();
        visited = int2(max(-extremes[0], 0) & -BLOCK_KEYS, min(extremes[1], KEYS));
        common = int2(extremes[2], -extremes[3]);
#else
        batch = int(uint(group) / uint(BLOCKS_PER_HEAD));
        first_query = (group - batch * BLOCKS_PER_HEAD) * BLOCK_QUERIES;
        visited = common = int2(0, KEYS);
#endif
    }

    // The `i`th query of the block, or the last that there is.
    int query(int i) { return min(first_query + i, QUERIES - 1); }

    // For N keys from `key`, which is a multiple of N.
    void adjust<let N : int>(int i, int key, inout float scores[N], inout float seconds[N])
    {
        [unroll] for (int first = 0; first < N; first += SCORE_PART)
        {
            float part[SCORE_PART], others[SCORE_PART];
            int number = int(uint(key + first) / SCORE_PART);
            if (RAGGED_KEYS != 0) number = min(number, KEYS / SCORE_PART - 1);
            [unroll] for (int j = 0; j < SCORE_PART; j++) part[j] = scores[first + j];
            [unroll] for (int j = 0; j < SCORE_PART; j++) others[j] = seconds[first + j];
            adjust_part(batch, query(i), number, part, others);
            [unroll] for (int j = 0; j < SCORE_PART; j++) scores[first + j] = part[j];
            if (GIVES == GIVES_STATISTICS)
                [unroll] for (int j = 0; j < SCORE_PART; j++) seconds[first + j] = others[j];
        }
    }

    // Whether `hide` has anything to do in this block of keys.
    bool has_edge(int first_key)
    {
        if (RANGED == 0 && RAGGED_KEYS == 0) return false;
        return first_key < common.x || first_key + BLOCK_KEYS > common.y;
    }

    int2 range_of(int i)
    {
#if RANGED
        return min(load_range(batch, query(i)), int2(KEYS));
#else
        return int2(0, KEYS);
#endif
    }
};

float hide(float score, int key, int2 range)
{
    float hidden = GIVES == GIVES_SUM ? 0.0 : -INFINITY;
    return (RANGED == 0 || key >= range.x) && key < range.y ? score : hidden;
}

// A thread's N scores of the `i`th query, from `within` keys into the block at `first_key`.
void finish_scores<let N : int>(
    QueryBlock block, int i, int first_key, int within,
    inout float scores[N], inout float seconds[N])
{
    block.adjust(i, first_key + within, scores, seconds);
    if (!block.has_edge(first_key)) return;
    int2 range = block.range_of(i);
    [unroll] for (int j = 0; j < N; j++) scores[j] = hide(scores[j], first_key + within + j, range);
}

// Turns finished `scores` into weights, and returns the factor for all that has been added up.
float absorb<let N : int>(
    inout RunningSoftmax softmax, inout float scores[N], float seconds[N], int thread)
{
    float factor = softmax.absorb(scores, thread);
    if (GIVES == GIVES_STATISTICS && SECOND_DEPTH != 0)
        [unroll] for (int i = 0; i < N; i++) softmax.weighted += scores[i] * seconds[i];
    return factor;
}
