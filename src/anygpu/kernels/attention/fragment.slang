// Flash attention whose scores never leave the registers. A subgroup takes PART_QUERIES queries
// through the keys, and the four lanes that share a row of a fragment are its softmax's team.
// SUBGROUPS_K of them may share out each block's keys, and merge their sums at the end.
//
// Depths, keys and output columns are each permuted within groups of 32, so that a lane always has
// eight neighbours: it loads, masks and stores whole runs. Keys and values lie in shared memory as
// the lanes read them, two right operands to a unit.

#include "matrix/fragments.slang"
#include "attention/running.slang"
#include "attention/query_block.slang"

#define RUN 8
static const int PART_QUERIES = BLOCK_QUERIES * SUBGROUPS_K / (THREADS / 32);
static const int PART_KEYS = BLOCK_KEYS / SUBGROUPS_K;
static const int ROWS = PART_QUERIES / 8; // of a thread
static const int GROUPS_K = DEPTH / 32, GROUPS_V = VALUE_DEPTH / 32;

static const int UNITS_K = BLOCK_KEYS * DEPTH / RUN, TURNS_K = (UNITS_K + THREADS - 1) / THREADS;
static const int QUADS_V = BLOCK_KEYS * GROUPS_V, TURNS_V = (QUADS_V + THREADS - 1) / THREADS;
static const int STAGE_UNITS = UNITS_K + 4 * QUADS_V;

groupshared uint4 memory[SHARED_UNITS];

// The line of shared memory that has a key. Lane t then scores keys 8t to 8t + 7 of each 32.
int line_of(int key) { return (key & ~0x1E) | (key & 0x6) << 2 | (key & 0x18) >> 2; }

// Neighbouring groups trade pairs of lines, which spreads a write over the banks.
int unit_of_keys(int group, int line, int run)
{
    return (group * BLOCK_KEYS + (line ^ (group & 1))) * 4 + run;
}

// Of two columns of four keys. `part` counts groups of columns, for each 16 keys.
int unit_of_values(int part, int side, int lane)
{
    return UNITS_K + (part * 2 + side) * 32 + (lane ^ (lane >> 3) ^ (part & 1) << 2);
}

uint2 transposed(uint a, uint b) { return uint2(a & 0xFFFF | b << 16, a >> 16 | b & 0xFFFF0000); }

// A block of keys and values on its way to shared memory.
struct Block
{
    LoadedK k[TURNS_K];
    LoadedV v[TURNS_V][4]; // a run of each of four keys

    // The line and the run that a thread carries in a turn, of so many runs to a line.
    static int2 place(int turn, int thread, uint count, uint across)
    {
        uint number = uint(turn * THREADS + thread);
        if (count % THREADS != 0) number = min(number, count - 1);
        return int2(int(number / across), int(number % across));
    }

    [mutating] void fetch(int batch, int first_key, int thread)
    {
        [unroll] for (int turn = 0; turn < TURNS_K; turn++)
        {
            int2 at = place(turn, thread, UNITS_K, DEPTH / RUN);
            k[turn] = load_k(batch, first_key + at.x, 0, at.y);
        }
        [unroll] for (int turn = 0; turn < TURNS_V; turn++)
        {
            int2 at = place(turn, thread, QUADS_V, VALUE_DEPTH / RUN);
            [unroll] for (int i = 0; i < 4; i++)
                v[turn][i] = load_v(batch, first_key + 4 * at.x + i, 0, at.y);
        }
    }

    void put(int start, int thread)
    {
        [unroll] for (int turn = 0; turn < TURNS_K; turn++)
        {
            int2 at = place(turn, thread, UNITS_K, DEPTH / RUN);
            if ((turn + 1) * THREADS <= UNITS_K || turn * THREADS + thread < UNITS_K)
                memory[start + unit_of_keys(at.y >> 2, line_of(at.x), at.y & 3)] = k[turn].get();
        }
        [unroll] for (int turn = 0; turn < TURNS_V; turn++)
        {
            int2 at = place(turn, thread, QUADS_V, VALUE_DEPTH / RUN);
            int part = (at.x >> 3 << 1 | at.x & 1) * GROUPS_V + (at.y >> 2);
            uint4 a = v[turn][0].get(), b = v[turn][1].get();
            uint4 c = v[turn][2].get(), d = v[turn][3].get();
            if ((turn + 1) * THREADS <= QUADS_V || turn * THREADS + thread < QUADS_V)
                [unroll] for (int i = 0; i < 4; i++)
                {
                    int lane = (at.y & 3) * 8 + i % 2 * 4 + (at.x >> 1 & 3);
                    uint4 unit = uint4(transposed(a[i], b[i]), transposed(c[i], d[i])).xzyw;
                    memory[start + unit_of_values(part, i / 2, lane)] = unit;
                }
        }
    }
};

struct Worker
{
    QueryBlock queries;
    int thread, lane, t;
    int row; // its first among the block's queries; the others follow at steps of 8
    int share; // which of the subgroups that share the keys it is in

    Left q[ROWS / 2][DEPTH / 16];
    RunningSoftmax softmax[ROWS];
    Sums sums[ROWS / 2][VALUE_DEPTH / 8];

    [mutating] void begin()
    {
        [unroll] for (int r = 0; r < ROWS; r += 2)
        {
            int query = queries.first_query + row + 8 * r;
            [unroll] for (int d = 0; d < GROUPS_K; d++)
            {
                uint4 upper = load_q(queries.batch, query, 0, d * 4 + t).get();
                uint4 lower = load_q(queries.batch, query + 8, 0, d * 4 + t).get();
                q[r / 2][2 * d] = make_left(uint4(upper.xy, lower.xy).xzyw);
                q[r / 2][2 * d + 1] = make_left(uint4(upper.zw, lower.zw).xzyw);
            }
            softmax[r] = softmax[r + 1] = RunningSoftmax();
            [unroll] for (int j = 0; j < VALUE_DEPTH / 8; j++) sums[r / 2][j] = make_sums(0);
        }
    }

    // Of the keys from `within` in the block.
    void score(int start, int within, out float scores[ROWS][AT_ONCE / 4])
    {
        [unroll] for (int j = 0; j < AT_ONCE / 8; j++)
        {
            Sums products[ROWS / 2];
            [unroll] for (int r = 0; r < ROWS / 2; r++) products[r] = make_sums(0);
            [unroll] for (int d = 0; d < GROUPS_K; d++)
            {
                uint4 run = memory[start + unit_of_keys(d, lane >> 2, t) + (within + j * 8) * 4];
                [unroll] for (int r = 0; r < ROWS / 2; r++)
                {
                    products[r] = multiply_add(q[r][2 * d], make_right(run.xy), products[r]);
                    products[r] = multiply_add(q[r][2 * d + 1], make_right(run.zw), products[r]);
                }
            }
            [unroll] for (int i = 0; i < 2 * ROWS; i++)
                scores[i / 2][2 * j + i % 2] = values_of(products[i / 4])[i % 4];
        }
    }

    // Of the thread's keys, the first of which is `key`.
    void finish_scores(int first_key, int key, inout float scores[ROWS][AT_ONCE / 4])
    {
        [unroll] for (int r = 0; r < ROWS; r++)
            [unroll] for (int first = 0; first < AT_ONCE / 4; first += RUN)
            {
                float run[RUN];
                [unroll] for (int i = 0; i < RUN; i++) run[i] = scores[r][first + i];
                queries.adjust(row + 8 * r, key + 4 * first, run);
                [unroll] for (int i = 0; i < RUN; i++) scores[r][first + i] = run[i];
            }
        [branch] if (queries.has_edge(first_key))
            [unroll] for (int r = 0; r < ROWS; r++)
            {
                int2 range = queries.range_of(row + 8 * r) - key;
                [unroll] for (int i = 0; i < AT_ONCE / 4; i++)
                    scores[r][i] = hide(scores[r][i], i / RUN * 32 + i % RUN, range);
            }
    }

    [mutating] void scale(float factors[ROWS])
    {
        [unroll] for (int r = 0; r < ROWS; r += 2)
            [unroll] for (int j = 0; j < VALUE_DEPTH / 8; j++)
            {
                float2 own = float2(factors[r], factors[r + 1]);
                sums[r / 2][j] = make_sums(values_of(sums[r / 2][j]) * own.xxyy);
            }
    }

    [mutating] void add_values(int start, int within, float weights[ROWS][AT_ONCE / 4])
    {
        [unroll] for (int step = 0; step < AT_ONCE / 16; step++)
        {
            Left left[ROWS / 2];
            [unroll] for (int r = 0; r < ROWS; r += 2)
            {
                uint4 words;
                [unroll] for (int i = 0; i < 4; i++)
                {
                    int own = r + i % 2, first = 4 * step + i / 2 * 2;
                    words[i] = PACK_OPERANDS(weights[own][first], weights[own][first + 1]);
                }
                left[r / 2] = make_left(words);
            }
            [unroll] for (int j = 0; j < VALUE_DEPTH / 8; j += 2)
            {
                int unit = unit_of_values(step * GROUPS_V + j / 4, j / 2 % 2, lane);
                uint4 v = memory[start + unit + within * (VALUE_DEPTH / RUN)];
                [unroll] for (int r = 0; r < ROWS / 2; r++)
                {
                    sums[r][j] = multiply_add(left[r], make_right(v.xy), sums[r][j]);
                    sums[r][j + 1] = multiply_add(left[r], make_right(v.zw), sums[r][j + 1]);
                }
            }
        }
    }

    [mutating] void take_block(int start, int first_key)
    {
        [unroll] for (int done = 0; done < PART_KEYS; done += AT_ONCE)
        {
            int within = share * PART_KEYS + done;
            float scores[ROWS][AT_ONCE / 4], factors[ROWS];
            score(start, within, scores);
            finish_scores(first_key, first_key + within + RUN * t, scores);
            bool has_risen = SLACK == 0;
            [unroll] for (int r = 0; r < ROWS; r++)
            {
                factors[r] = softmax[r].absorb(scores[r], thread, SLACK);
                has_risen |= factors[r] != 1;
            }
            [branch] if (has_risen) scale(factors);
            add_values(start, within, scores);
        }
    }

    // The subgroups of the upper half of the shares hand on all that they have to the lower.
    [mutating] void merge(int half_shares)
    {
        static const int SPACING = THREADS / 2, SUMS = ROWS / 2 * VALUE_DEPTH / 8;
        int own = thread % (half_shares * THREADS / SUBGROUPS_K);
        GroupMemoryBarrierWithGroupSync();
        if (share >= half_shares && share < 2 * half_shares)
        {
            [unroll] for (int n = 0; n < SUMS; n++)
                memory[n * SPACING + own] = asuint(values_of(sums[n % (ROWS / 2)][n / (ROWS / 2)]));
            [unroll] for (int r = 0; r < ROWS; r += 2)
            {
                RunningSoftmax a = softmax[r], b = softmax[r + 1];
                float4 both = float4(a.peak, a.total, b.peak, b.total);
                memory[(SUMS + r / 2) * SPACING + own] = asuint(both);
            }
        }
        GroupMemoryBarrierWithGroupSync();
        if (share >= half_shares) return;
        float ours[ROWS], theirs[ROWS];
        [unroll] for (int r = 0; r < ROWS; r++)
        {
            float4 both = asfloat(memory[(SUMS + r / 2) * SPACING + own]);
            RunningSoftmax other = { both[r % 2 * 2], both[r % 2 * 2 + 1] };
            ours[r] = softmax[r].raise_peak(max(softmax[r].peak, other.peak));
            theirs[r] = other.raise_peak(softmax[r].peak);
            softmax[r].total += other.total;
        }
        scale(ours);
        [unroll] for (int n = 0; n < SUMS; n++)
        {
            int r = n % (ROWS / 2), j = n / (ROWS / 2);
            float2 factors = float2(theirs[2 * r], theirs[2 * r + 1]);
            float4 more = asfloat(memory[n * SPACING + own]) * factors.xxyy;
            sums[r][j] = make_sums(values_of(sums[r][j]) + more);
        }
    }

    void finish()
    {
        [unroll] for (int r = 0; r < ROWS; r++)
        {
            float factor = softmax[r].normaliser(thread);
            [unroll] for (int group = 0; group < GROUPS_V; group++)
            {
                float results[RUN];
                [unroll] for (int i = 0; i < RUN; i++)
                {
                    float4 own = values_of(sums[r / 2][4 * group + i / 4 * 2 + i % 2]);
                    results[i] = NORMALISED(own[r % 2 * 2 + i / 2 % 2], factor);
                }
                int query = queries.first_query + row + 8 * r;
                if (share == 0) write_run(queries.batch, query, (4 * group + t) * RUN, results);
            }
        }
    }
};

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    Worker worker;
    int thread = worker.thread = thread_number(local);
    QueryBlock queries = worker.queries = QueryBlock(group_number(id), thread);
    uint subgroup = uint(thread) / 32, bands = BLOCK_QUERIES / PART_QUERIES;
    worker.lane = thread & 31;
    worker.t = thread & 3;
    worker.row = int(subgroup % bands) * PART_QUERIES + (worker.lane >> 2);
    worker.share = SUBGROUPS_K > 1 ? int(subgroup / bands) : 0;

    // A block beyond the last is the last again, since a branch would cost copies of the registers.
    int last = max(KEYS - 1, 0) & -BLOCK_KEYS, start = 0;
    Block block;
    if (KEYS > 0) block.fetch(queries.batch, min(queries.visited.x, last), thread);
    worker.begin();
    if (STAGES == 2 && KEYS > 0)
    {
        block.put(0, thread);
        block.fetch(queries.batch, min(queries.visited.x + BLOCK_KEYS, last), thread);
    }
    [loop] for (int key = queries.visited.x; key < queries.visited.y; key += BLOCK_KEYS)
    {
        GroupMemoryBarrierWithGroupSync();
        block.put(STAGES == 2 ? STAGE_UNITS - start : 0, thread);
        block.fetch(queries.batch, min(key + STAGES * BLOCK_KEYS, last), thread);
        if (STAGES == 1) GroupMemoryBarrierWithGroupSync();
        worker.take_block(start, key);
        if (STAGES == 2) start = STAGE_UNITS - start;
    }
    [unroll] for (int shares = SUBGROUPS_K / 2; shares > 0; shares /= 2) worker.merge(shares);
    worker.finish();
}
