// Flash attention whose scores never leave the registers. A subgroup takes PART_QUERIES queries
// through the keys, and the four lanes that share a row of a fragment are its softmax's team.
//
// Depths, keys and output columns are each permuted within groups of 32, so that a lane always has
// eight neighbours: it loads, masks and stores whole runs. Keys and values lie in shared memory as
// the lanes read them, a line of two right operands to a unit.

#include "matrix/fragments.slang"
#include "attention/running.slang"
#include "attention/query_block.slang"

#define RUN 8
static const int PART_QUERIES = BLOCK_QUERIES / (THREADS / 32);
static const int ROWS = PART_QUERIES / 8; // of a thread
static const int GROUPS_K = DEPTH / 32, GROUPS_V = VALUE_DEPTH / 32;

static const int UNITS_K = BLOCK_KEYS * DEPTH / RUN, TURNS_K = (UNITS_K + THREADS - 1) / THREADS;
static const int QUADS_V = BLOCK_KEYS * GROUPS_V, TURNS_V = (QUADS_V + THREADS - 1) / THREADS;
static const int STAGE_UNITS = UNITS_K + 4 * QUADS_V;

typealias Scores = Array<Array<float, BLOCK_KEYS / 4>, ROWS>; // a thread's

groupshared uint4 memory[STAGES * STAGE_UNITS];

// The line of shared memory that has a key. Lane t then scores keys 8t to 8t + 7 of each 32.
int line_for(int key) { return (key & ~0x1E) | (key & 0x6) << 2 | (key & 0x18) >> 2; }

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
                memory[start + unit_of_keys(at.y >> 2, line_for(at.x), at.y & 3)] = k[turn].get();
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

    Left q[ROWS / 2][DEPTH / 16];
    RunningSoftmax softmax[ROWS];
    Left weights[ROWS / 2][BLOCK_KEYS / 16];
    Sums sums[ROWS / 2][VALUE_DEPTH / 16];

    [mutating] void begin()
    {
        [unroll] for (int r = 0; r < ROWS; r += 2)
        {
            int query = queries.first_query + row + 8 * r;
            [unroll] for (int d = 0; d < GROUPS_K; d++)
            {
                uint4 upper = load_q(queries.batch, query, 0, d * 4 + t).get();
                uint4 lower = load_q(queries.batch, query + 8, 0, d * 4 + t).get();
                q[r / 2][2 * d] = make_left(upper.xy, lower.xy);
                q[r / 2][2 * d + 1] = make_left(upper.zw, lower.zw);
            }
            softmax[r] = softmax[r + 1] = RunningSoftmax();
            [unroll] for (int j = 0; j < VALUE_DEPTH / 16; j++) sums[r / 2][j] = make_sums(0, 0);
        }
    }

    // Over the groups of the depth from FIRST up to END.
    void score<let FIRST : int, let END : int>(int start, out Scores scores)
    {
        [unroll] for (int j = 0; j < BLOCK_KEYS / 16; j++)
        {
            Sums products[ROWS / 2];
            [unroll] for (int r = 0; r < ROWS / 2; r++) products[r] = make_sums(0, 0);
            [unroll] for (int d = FIRST; d < END; d++)
            {
                int unit = start + unit_of_keys(d, lane >> 2, t) + j * 64;
                uint4 upper = memory[unit], lower = memory[unit + 32];
                Right near = make_right(upper.xy, lower.xy), far = make_right(upper.zw, lower.zw);
                [unroll] for (int r = 0; r < ROWS / 2; r++)
                {
                    products[r] = multiply_add(q[r][2 * d], near, products[r]);
                    products[r] = multiply_add(q[r][2 * d + 1], far, products[r]);
                }
            }
            [unroll] for (int i = 0; i < 4 * ROWS; i++)
                scores[i / 4][4 * j + i % 4] = line_of(products[i / 8], i / 4 % 2)[i % 4];
        }
    }

    void finish_scores(int first_key, inout Scores scores, inout Scores seconds)
    {
        int key = first_key + RUN * t; // the thread's first
        [unroll] for (int r = 0; r < ROWS; r++)
            [unroll] for (int first = 0; first < BLOCK_KEYS / 4; first += RUN)
            {
                float run[RUN], others[RUN];
                [unroll] for (int i = 0; i < RUN; i++) run[i] = scores[r][first + i];
                [unroll] for (int i = 0; i < RUN; i++) others[i] = seconds[r][first + i];
                queries.adjust(row + 8 * r, key + 4 * first, run, others);
                [unroll] for (int i = 0; i < RUN; i++) scores[r][first + i] = run[i];
                if (GIVES == GIVES_STATISTICS)
                    [unroll] for (int i = 0; i < RUN; i++) seconds[r][first + i] = others[i];
            }
        [branch] if (queries.has_edge(first_key))
            [unroll] for (int r = 0; r < ROWS; r++)
            {
                int2 range = queries.range_of(row + 8 * r) - key;
                [unroll] for (int i = 0; i < BLOCK_KEYS / 4; i++)
                    scores[r][i] = hide(scores[r][i], i / RUN * 32 + i % RUN, range);
            }
    }

    [mutating] void scale(float factors[ROWS])
    {
        [unroll] for (int r = 0; r < ROWS; r += 2)
            [unroll] for (int j = 0; j < VALUE_DEPTH / 16; j++)
            {
                float4 upper = line_of(sums[r / 2][j], 0), lower = line_of(sums[r / 2][j], 1);
                sums[r / 2][j] = make_sums(upper * factors[r], lower * factors[r + 1]);
            }
    }

    [mutating] void add_values(int start)
    {
        [unroll] for (int step = 0; step < BLOCK_KEYS / 16; step++)
            [unroll] for (int j = 0; j < VALUE_DEPTH / 16; j++)
            {
                int unit = unit_of_values(step * GROUPS_V + j / 2, j % 2, lane);
                uint4 v = memory[start + unit];
                Right right = make_right(v.xy, v.zw);
                [unroll] for (int r = 0; r < ROWS / 2; r++)
                    sums[r][j] = multiply_add(weights[r][step], right, sums[r][j]);
            }
    }

    [mutating] void weigh(Scores scores, Scores seconds, out float factors[ROWS])
    {
        [unroll] for (int r = 0; r < ROWS; r++)
            factors[r] = absorb(softmax[r], scores[r], seconds[r], thread);
        [unroll] for (int r = 0; r < ROWS; r += 2)
            [unroll] for (int step = 0; step < BLOCK_KEYS / 16; step++)
            {
                uint4 words;
                [unroll] for (int i = 0; i < 4; i++)
                {
                    int own = r + i / 2, first = 4 * step + i % 2 * 2;
                    words[i] = as_operands(scores[own][first], scores[own][first + 1]);
                }
                weights[r / 2][step] = make_left(words.xy, words.zw);
            }
    }

    [mutating] void take_block(int start, int first_key)
    {
        Scores scores, seconds;
        float factors[ROWS];
        score<0, GROUPS_K - SECOND_DEPTH / 32>(start, scores);
        score<GROUPS_K - SECOND_DEPTH / 32, GROUPS_K>(start, seconds);
        finish_scores(first_key, scores, seconds);
        weigh(scores, seconds, factors);
        if (GIVES == GIVES_MEAN) scale(factors);
        add_values(start);
    }

    [mutating] void finish()
    {
        [unroll] for (int r = 0; r < ROWS; r++)
        {
            float factor = softmax[r].normaliser(thread);
            [unroll] for (int group = 0; group < GROUPS_V; group++)
            {
                float4 low = line_of(sums[r / 2][2 * group], r % 2).xzyw;
                float4 high = line_of(sums[r / 2][2 * group + 1], r % 2).xzyw;
                low = softmax[r].results(low, factor);
                high = softmax[r].results(high, factor);
                int query = queries.first_query + row + 8 * r, column = (4 * group + t) * RUN;
                write_run(queries.batch, query, column, spread(low, high));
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
    worker.lane = thread & 31;
    worker.t = thread & 3;
    worker.row = int(uint(thread) / 32) * PART_QUERIES + (worker.lane >> 2);

    int batch = queries.batch, first = queries.visited.x, end = queries.visited.y;
    Block block;
    if (first < end) block.fetch(batch, first, thread);
    worker.begin();
    if (first < end)
    {
        // A block beyond the last is the last again, since a branch would cost copies of registers.
        int last = end - 1 & -BLOCK_KEYS, start = 0;
        [loop] for (int key = first; key < end; key += BLOCK_KEYS)
        {
            if (STAGES == 1) GroupMemoryBarrierWithGroupSync();
            if (STAGES == 2) start = STAGE_UNITS - start;
            block.put(start, thread);
            block.fetch(batch, min(key + BLOCK_KEYS, last), thread);
            GroupMemoryBarrierWithGroupSync();
            worker.take_block(start, key);
        }
    }
    worker.finish();
}
