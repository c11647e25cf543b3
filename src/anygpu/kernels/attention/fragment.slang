// Flash attention whose scores never leave the registers. Each subgroup takes 16 queries through
// all the keys, and the four lanes that share a row of a fragment are its softmax's team.
//
// Depths, keys and output columns are each permuted within blocks of 32, so that a lane always has
// eight neighbours: it loads, masks and stores whole runs.

#include "matrix/fragments.slang"
#include "attention/running.slang"

#define RUN 8
static const int KEY_FRAGMENTS = BLOCK_KEYS / 8;
static const int RUNS_K = BLOCK_KEYS * DEPTH / RUN, TURNS_K = (RUNS_K + THREADS - 1) / THREADS;
static const int QUADS_V = BLOCK_KEYS * VALUE_DEPTH / 32;
static const int TURNS_V = (QUADS_V + THREADS - 1) / THREADS;
static const int PITCH_V = VALUE_DEPTH / RUN + 1;

groupshared uint4 keys[RUNS_K];
groupshared uint4 values[BLOCK_KEYS * PITCH_V];

// The key in a line of shared memory. Lane t then scores keys 8t to 8t + 7 of each 32.
int key_of(int line) { return (line & ~0x1E) | (line & 0x6) << 2 | (line & 0x18) >> 2; }

// A block of keys and values on its way to shared memory.
struct Block
{
    LoadedK k[TURNS_K];
    LoadedV v[TURNS_V][4];

    [mutating] void fetch(int batch, int first_key, int thread)
    {
        [unroll] for (int turn = 0; turn < TURNS_K; turn++)
        {
            uint unit = min(uint(turn * THREADS + thread), RUNS_K - 1);
            int run = int(unit / (4 * BLOCK_KEYS) * 4 + unit % 4);
            k[turn] = load_k(batch, first_key + key_of(int(unit / 4 % BLOCK_KEYS)), 0, run);
        }
        [unroll] for (int turn = 0; turn < TURNS_V; turn++)
        {
            int2 at = quad(turn, thread);
            [unroll] for (int i = 0; i < 4; i++)
                v[turn][i] = load_v(batch, first_key + key_of(at.x), 0, at.y + i);
        }
    }

    // The line, and the first of the four runs, that a thread carries.
    static int2 quad(int turn, int thread)
    {
        uint number = min(uint(turn * THREADS + thread), QUADS_V - 1);
        return int2(int(number / (VALUE_DEPTH / 32)), int(number % (VALUE_DEPTH / 32)) * 4);
    }

    void put(int thread)
    {
        [unroll] for (int turn = 0; turn < TURNS_K; turn++)
            if (RUNS_K % THREADS == 0 || turn * THREADS + thread < RUNS_K)
                keys[turn * THREADS + thread] = k[turn].get();
        [unroll] for (int turn = 0; turn < TURNS_V; turn++)
        {
            int2 at = quad(turn, thread);
            uint4 a = v[turn][0].get(), b = v[turn][1].get();
            uint4 c = v[turn][2].get(), d = v[turn][3].get();
            if (QUADS_V % THREADS == 0 || turn * THREADS + thread < QUADS_V)
                [unroll] for (int i = 0; i < 4; i++)
                    values[at.x * PITCH_V + at.y + i] = uint4(a[i], b[i], c[i], d[i]);
        }
    }
};

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local);
    int lane = thread & 31, t = lane & 3;
    int batch = int(uint(group_number(id)) / uint(BLOCKS_PER_HEAD));
    int first_query = (group_number(id) - batch * BLOCKS_PER_HEAD) * BLOCK_QUERIES;
    int query = first_query + (thread >> 5) * 16 + (lane >> 2); // and the one eight further

    Block block;
    block.fetch(batch, 0, thread);
    Left q[DEPTH / 16];
    [unroll] for (int d = 0; d < DEPTH / 32; d++)
    {
        uint4 upper = load_q(batch, query, 0, d * 4 + t).get();
        uint4 lower = load_q(batch, query + 8, 0, d * 4 + t).get();
        q[2 * d] = make_left(uint4(upper.x, lower.x, upper.y, lower.y));
        q[2 * d + 1] = make_left(uint4(upper.z, lower.z, upper.w, lower.w));
    }

    RunningSoftmax softmax[2] = { RunningSoftmax(), RunningSoftmax() };
    Sums sums[VALUE_DEPTH / 8];
    [unroll] for (int j = 0; j < VALUE_DEPTH / 8; j++) sums[j] = make_sums(0);

    [loop] for (int first_key = 0; first_key < KEYS; first_key += BLOCK_KEYS)
    {
        if (first_key > 0) GroupMemoryBarrierWithGroupSync();
        block.put(thread);
        GroupMemoryBarrierWithGroupSync();
        if (first_key + BLOCK_KEYS < KEYS) block.fetch(batch, first_key + BLOCK_KEYS, thread);

        float scores[2][2 * KEY_FRAGMENTS];
        [unroll] for (int j = 0; j < KEY_FRAGMENTS; j++)
        {
            Sums product = make_sums(0);
            [unroll] for (int d = 0; d < DEPTH / 32; d++)
            {
                uint4 run = keys[(d * BLOCK_KEYS + j * 8) * 4 + lane];
                product = multiply_add(q[2 * d], make_right(run.xy), product);
                product = multiply_add(q[2 * d + 1], make_right(run.zw), product);
            }
            float4 own = values_of(product);
            [unroll] for (int i = 0; i < 4; i++) scores[i / 2][2 * j + i % 2] = own[i];
        }

        float2 factors;
        [unroll] for (int row = 0; row < 2; row++)
        {
            [unroll] for (int first = 0; first < 2 * KEY_FRAGMENTS; first += RUN)
            {
                float run[RUN];
                [unroll] for (int i = 0; i < RUN; i++) run[i] = scores[row][first + i];
                int number = (first_key >> 3) + first / RUN * 4 + t;
                adjust_scores(batch, min(query + 8 * row, QUERIES - 1), number, run);
                [unroll] for (int i = 0; i < RUN; i++) scores[row][first + i] = run[i];
            }
            factors[row] = softmax[row].absorb(scores[row], thread);
        }
        [unroll] for (int j = 0; j < VALUE_DEPTH / 8; j++)
            sums[j] = make_sums(values_of(sums[j]) * factors.xxyy);

        [unroll] for (int step = 0; step < BLOCK_KEYS / 16; step++)
        {
            uint4 words;
            [unroll] for (int i = 0; i < 4; i++)
            {
                int first = 4 * step + i / 2 * 2;
                words[i] = pack_float16(scores[i % 2][first], scores[i % 2][first + 1]);
            }
            Left weights = make_left(words);
            [unroll] for (int j = 0; j < VALUE_DEPTH / 8; j++)
            {
                Right v = LOAD_RIGHT_ACROSS(values, step * 16 * PITCH_V + j, PITCH_V);
                sums[j] = multiply_add(weights, v, sums[j]);
            }
        }
    }

    [unroll] for (int row = 0; row < 2; row++)
    {
        float factor = softmax[row].normaliser(thread);
        [unroll] for (int first = 0; first < VALUE_DEPTH / 8; first += 4)
        {
            float results[RUN];
            [unroll] for (int i = 0; i < RUN; i++)
                results[i] = NORMALISED(values_of(sums[first + i / 2])[2 * row + i % 2], factor);
            write_run(batch, query + 8 * row, (first + t) * RUN, results);
        }
    }
}
