// The portable tile multiply: each thread keeps THREAD_M × THREAD_N results in registers.

#define RUN 4
typealias Run = vector<NUMBER, RUN>;

static const int THREADS_M = TILE_M / THREAD_M;
static const int THREADS_N = TILE_N / THREAD_N;

// Both tiles lie depth-major. The padding spreads the stores that transpose over the banks.
static const int PITCH_A = TILE_M + RUN;
static const int PITCH_B = TILE_N + RUN;
groupshared Run tile_a[STAGES * TILE_K * PITCH_A / RUN];
groupshared Run tile_b[STAGES * TILE_K * PITCH_B / RUN];

#define DEFINE_PUT(name, tile, PITCH, ALONG_DEPTH)                                 \
    void name(int stage, int2 at, Run run)                                         \
    {                                                                              \
        int line = stage * TILE_K + at.y * (ALONG_DEPTH != 0 ? RUN : 1);           \
        if (ALONG_DEPTH == 0)                                                      \
            tile[line * (PITCH / RUN) + at.x] = run;                               \
        else                                                                       \
            [unroll] for (int i = 0; i < RUN; i++)                                 \
                tile[(line + i) * (PITCH / RUN) + (at.x >> 2)][at.x & 3] = run[i]; \
    }
DEFINE_PUT(put_a, tile_a, PITCH_A, A_ALONG_DEPTH)
DEFINE_PUT(put_b, tile_b, PITCH_B, B_ALONG_DEPTH)

// With DOT_PRODUCTS, each number of an operand is a word of four signed bytes along the depth.
void add_products(inout Run sums, NUMBER a, Run b)
{
#if DOT_PRODUCTS
    [unroll] for (int i = 0; i < RUN; i++) sums[i] = dot4add_i8packed(uint(a), uint(b[i]), sums[i]);
#else
    sums += a * b;
#endif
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
        int y = int(uint(thread) / THREADS_N), x = int(uint(thread) % THREADS_N);
        UNROLL_FOR_SPEED for (int k = 0; k < TILE_K; k++)
        {
            Run b[THREAD_N / RUN];
            [unroll] for (int j = 0; j < THREAD_N / RUN; j++)
                b[j] = tile_b[(stage * TILE_K + k) * (PITCH_B / RUN) + j * THREADS_N + x];
            [unroll] for (int block = 0; block < THREAD_M / RUN; block++)
            {
                Run a = tile_a[(stage * TILE_K + k) * (PITCH_A / RUN) + block * THREADS_M + y];
                [unroll] for (int i = 0; i < RUN; i++)
                    [unroll] for (int j = 0; j < THREAD_N / RUN; j++)
                        add_products(sums[block * RUN + i][j], a[i], b[j]);
            }
        }
    }

    void finish(int batch, int row, int column, int thread)
    {
        int y = int(uint(thread) / THREADS_N), x = int(uint(thread) % THREADS_N);
        [unroll] for (int block = 0; block < THREAD_M / RUN; block++)
            [unroll] for (int j = 0; j < THREAD_N / RUN; j++)
            {
                int top = row + (block * THREADS_M + y) * RUN;
                int left = column + (j * THREADS_N + x) * RUN;
                Finished finished[RUN];
                [unroll] for (int i = 0, own = block * RUN; i < RUN; i++, own++)
                    finished[i] = finish_run(batch, top + i, left, spread(sums[own][j]));
                [unroll] for (int i = 0; i < RUN; i++) store_run(batch, top + i, left, finished[i]);
            }
    }
};

#include "matrix/skeleton.slang"
