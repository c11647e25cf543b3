// The portable tile multiply: each thread keeps THREAD_M × THREAD_N results in registers. Where a
// tile is too small to occupy the threads, LAYERS of them share its depth.

#define RUN 4
typealias Run = vector<NUMBER, RUN>;

static const int THREADS_M = TILE_M / THREAD_M;
static const int THREADS_N = TILE_N / THREAD_N;
static const int LAYER = THREADS_M * THREADS_N;

// Both tiles lie depth-major. The padding spreads the stores that transpose over the banks.
static const int PITCH_A = TILE_M / RUN + 1;
static const int PITCH_B = TILE_N / RUN + 1;
static const int STAGE_RUNS = TILE_K * (PITCH_A + PITCH_B);
static const int PARTIAL_RUNS = LAYERS > 1 ? RUN * THREADS : 0;
groupshared Run memory[STAGES * STAGE_RUNS > PARTIAL_RUNS ? STAGES * STAGE_RUNS : PARTIAL_RUNS];

int start_a(int stage) { return stage * STAGE_RUNS; }
int start_b(int stage) { return stage * STAGE_RUNS + TILE_K * PITCH_A; }

void put_run<let ALONG_DEPTH : int>(int start, int pitch, int2 at, Run run)
{
    if (ALONG_DEPTH == 0)
        memory[start + at.y * pitch + at.x] = run;
    else
        [unroll] for (int i = 0; i < RUN; i++)
            memory[start + (at.y * RUN + i) * pitch + (at.x >> 2)][at.x & 3] = run[i];
}

void put_a(int stage, int2 at, Run x) { put_run<A_ALONG_DEPTH>(start_a(stage), PITCH_A, at, x); }
void put_b(int stage, int2 at, Run x) { put_run<B_ALONG_DEPTH>(start_b(stage), PITCH_B, at, x); }

// With DOT_PRODUCTS, each number of an operand is a word of four signed bytes along the depth.
void add_products(inout Run sums, NUMBER a, Run b)
{
#if DOT_PRODUCTS
    [unroll] for (int i = 0; i < RUN; i++) sums[i] = dot4add_i8packed(uint(a), uint(b[i]), sums[i]);
#else
    sums += a * b;
#endif
}

// A thread's (row, column, layer). Neighbours form squares of four, and 32 of them a patch of up
// to eight columns, so that they read the fewest distinct runs of shared memory.
int3 place_of(int thread)
{
    static const uint WIDE = THREADS_N < 8 ? THREADS_N : 8, PATCHES = THREADS_N / WIDE;
    uint own = uint(thread) % LAYER, square = own / 4, patch = own / (4 * WIDE);
    uint column = patch % PATCHES * WIDE + square % (WIDE / 2) * 2 + own % 2;
    uint row = patch / PATCHES * 4 + square / (WIDE / 2) % 2 * 2 + own / 2 % 2;
    return int3(row, column, uint(thread) / LAYER);
}

// A thread's results are blocks of RUN × RUN, interleaved with those of its neighbours.
struct Accumulator
{
    Run sums[THREAD_M][THREAD_N / RUN];

    [mutating] void clear()
    {
        [unroll] for (int i = 0; i < THREAD_M; i++)
            [unroll] for (int j = 0; j < THREAD_N / RUN; j++) sums[i][j] = Run(0);
    }

    [mutating] void multiply(int stage, int thread)
    {
        int3 place = place_of(thread);
        int first = place.z * (TILE_K / LAYERS);
        int runs_a = start_a(stage) + first * PITCH_A + place.x;
        int runs_b = start_b(stage) + first * PITCH_B + place.y;
        UNROLL_FOR_SPEED for (int k = 0; k < TILE_K / LAYERS; k++)
        {
            Run b[THREAD_N / RUN];
            [unroll] for (int j = 0; j < THREAD_N / RUN; j++)
                b[j] = memory[runs_b + k * PITCH_B + j * THREADS_N];
            [unroll] for (int block = 0; block < THREAD_M / RUN; block++)
            {
                Run a = memory[runs_a + k * PITCH_A + block * THREADS_M];
                [unroll] for (int i = 0; i < RUN; i++)
                    [unroll] for (int j = 0; j < THREAD_N / RUN; j++)
                        add_products(sums[block * RUN + i][j], a[i], b[j]);
            }
        }
    }

    // The layers share out a block's rows, and each adds up its own.
    void finish_block(int batch, int2 corner, int block, int j, int thread)
    {
        static const int OWN = RUN / LAYERS;
        int first = place_of(thread).z * OWN;
#if LAYERS > 1
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int i = 0; i < RUN; i++)
            memory[i * THREADS + thread] = sums[block * RUN + i][j];
        GroupMemoryBarrierWithGroupSync();
#endif
        Finished finished[OWN];
        [unroll] for (int i = 0; i < OWN; i++)
        {
#if LAYERS > 1
            Run total = Run(0);
            [unroll] for (int layer = 0; layer < LAYERS; layer++)
                total += memory[(first + i) * THREADS + layer * LAYER + thread % LAYER];
#else
            Run total = sums[block * RUN + i][j];
#endif
            finished[i] = finish_run(batch, corner.x + first + i, corner.y, spread(total));
        }
        [unroll] for (int i = 0; i < OWN; i++)
            store_run(batch, corner.x + first + i, corner.y, finished[i]);
    }

    void finish(int batch, int row, int column, int thread)
    {
        [unroll] for (int block = 0; block < THREAD_M / RUN; block++)
            [unroll] for (int j = 0; j < THREAD_N / RUN; j++)
            {
                int2 within = int2(block * THREADS_M, j * THREADS_N) + place_of(thread).xy;
                finish_block(batch, int2(row, column) + within * RUN, block, j, thread);
            }
    }
};

#include "matrix/skeleton.slang"
