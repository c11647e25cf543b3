// The portable worker for vector_skeleton.slang, which multiplies in float32.

#include "matrix/vector_sums.slang"

static const int RUNS_K = PIECE_K / RUN_K;
static const int RUNS_N = PIECE_N / RUN_N;

#define FOR_EACH_SUM                                  \
    [unroll] for (int p = 0; p < PRODUCTS; p++)       \
        [unroll] for (int row = 0; row < ROWS; row++) \
            [unroll] for (int n = 0; n < PIECE_N; n++)

#if NORMALISED
// Pieces of up to 32 elements start in different banks.
int staged_at(int depth) { return depth + (depth >> 5 << 2); }
groupshared float4 staged[ROWS][(DEPTH + DEPTH / 8) / 4 + 1];

void stage_item(int row, int item, float x[ITEM])
{
    staged[row][staged_at(item * ITEM) >> 2] = float4(x[0], x[1], x[2], x[3]);
}
#endif

struct Worker
{
    int batch, matrix, slice, first_column;
    float sums[PRODUCTS][ROWS][PIECE_N];
    LoadedB b[TURNS][RUNS_K][RUNS_N];
#if !NORMALISED
    LoadedA a[TURNS][ROWS];
#endif

    int piece_of(int first, int turn) { return real_piece(first + turn * SLICES + slice); }
    int run_of(int j) { return int(uint(min(first_column + j * RUN_N, COLUMNS - 1)) / RUN_N); }

    [mutating] void clear() { FOR_EACH_SUM sums[p][row][n] = 0; }

    [mutating] void fetch(int first, int turn)
    {
        int piece = piece_of(first, turn);
        [unroll] for (int i = 0; i < RUNS_K; i++)
            [unroll] for (int j = 0; j < RUNS_N; j++)
                b[turn][i][j] = load_b(matrix, piece * RUNS_K + i, run_of(j));
#if !NORMALISED
        [unroll] for (int row = 0; row < ROWS; row++)
            a[turn][row] = load_a(batch, real_row(row), piece);
#endif
    }

    void read_row(int turn, int row, int piece, inout float x[PIECE_K])
    {
#if NORMALISED
        uint at = uint(staged_at(piece * PIECE_K));
        [unroll] for (int k = 0; k < PIECE_K; k++)
            x[k] = staged[row][at / 4 + k / 4][PIECE_K < 4 ? at % 4 + k : k % 4];
#else
        use_a(a[turn][row], batch, real_row(row), piece, x);
#endif
    }

    [mutating] void multiply(int first, int turn)
    {
        int piece = piece_of(first, turn);
        float x[ROWS][PIECE_K] = {};
        [unroll] for (int row = 0; row < ROWS; row++) read_row(turn, row, piece, x[row]);

        float own[PRODUCTS][ROWS][PIECE_N] = {};
        [unroll] for (int i = 0; i < RUNS_K; i++)
            [unroll] for (int j = 0; j < RUNS_N; j++)
            {
                float codes[PRODUCTS][RUN_K * RUN_N], zero[PRODUCTS], scale[PRODUCTS];
                int depth = piece * RUNS_K + i;
                use_b(b[turn][i][j], matrix, depth, run_of(j), codes, zero, scale);
                [unroll] for (int at = 0; at < PRODUCTS * ROWS * RUN_N; at++)
                {
                    int p = at / RUN_N / ROWS, row = at / RUN_N % ROWS, n = at % RUN_N;
                    float before = own[p][row][j * RUN_N + n];
                    float sum = AFFINE != 0 ? 0.0 : before, total = 0;
                    [unroll] for (int k = 0; k < RUN_K; k++)
                    {
                        float element = x[row][i * RUN_K + k];
                        sum += element * codes[p][(k / PAIR * RUN_N + n) * PAIR + k % PAIR];
                        total += element;
                    }
                    if (AFFINE != 0) sum = before + (sum - zero[p] * total) * scale[p];
                    own[p][row][j * RUN_N + n] = sum;
                }
            }

        bool real = !OVERHANGS || first + turn * SLICES + slice < PIECES;
        FOR_EACH_SUM sums[p][row][n] += select(real, own[p][row][n], 0.0);
    }

    // Adds up the slices of each subgroup, and leaves the rest to shared memory.
    [mutating] void share(int column)
    {
#if SUBGROUP
        [unroll] for (int distance = SUBGROUP / 2; distance > 0; distance /= 2)
            if (distance < INNER || distance >= INNER * ACROSS)
                FOR_EACH_SUM sums[p][row][n] += exchange(sums[p][row][n], distance);
#endif
        if (uint(slice) % SHUFFLED_SLICES == 0)
            FOR_EACH_SUM partials[uint(slice) / SHUFFLED_SLICES][p][row][column + n] =
                sums[p][row][n];
        GroupMemoryBarrierWithGroupSync();
    }
};

#include "matrix/vector_skeleton.slang"
