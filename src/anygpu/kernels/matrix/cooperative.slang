// The tile multiply on cooperative matrices. Subgroups form a grid over the tile's rows and
// columns, and over its depth too where a tile is too small to occupy them all.

#include "matrix/matrices.slang"
#include "matrix/subgroup_grid.slang"

typealias Run = uint4;
typealias Sums = vector<RESULT, 4>;

static const int PART_M = TILE_M / SUBGROUPS_M;
static const int PART_N = TILE_N / SUBGROUPS_N;
static const int PART_K = TILE_K / SUBGROUPS_K;
static const int COUNT_M = PART_M / MATRIX_M;
static const int COUNT_N = PART_N / MATRIX_N;

// A tile lies as it does in memory. One unit of padding a line keeps matrix loads free of bank
// conflicts.
static const int PITCH_A = (A_ALONG_DEPTH != 0 ? TILE_K : TILE_M) / RUN + 1;
static const int PITCH_B = (B_ALONG_DEPTH != 0 ? TILE_K : TILE_N) / RUN + 1;
static const int UNITS_A = PITCH_A * (A_ALONG_DEPTH != 0 ? TILE_M : TILE_K);
static const int UNITS_B = PITCH_B * (B_ALONG_DEPTH != 0 ? TILE_N : TILE_K);
static const int STAGE_UNITS = UNITS_A + UNITS_B;

// The results leave through the same memory, one row of matrices from each subgroup at a time.
static const int PITCH_C = TILE_N / FLOATS + 1;
static const int SLAB_ROWS = SUBGROUPS_M * MATRIX_M;
static const int UNITS_C = SUBGROUPS_K * SLAB_ROWS * PITCH_C;

groupshared uint4 memory[STAGES * STAGE_UNITS > UNITS_C ? STAGES * STAGE_UNITS : UNITS_C];

void put_a(int stage, int2 at, Run run)
{
    int unit = A_ALONG_DEPTH != 0 ? at.x * PITCH_A + at.y : at.y * PITCH_A + at.x;
    memory[stage * STAGE_UNITS + unit] = run;
}

void put_b(int stage, int2 at, Run run)
{
    int unit = B_ALONG_DEPTH != 0 ? at.x * PITCH_B + at.y : at.y * PITCH_B + at.x;
    memory[stage * STAGE_UNITS + UNITS_A + unit] = run;
}

MatrixA matrix_a(int stage, int row, int k)
{
#if A_ALONG_DEPTH
    return MatrixA.Load<BY_ROWS>(memory, stage * STAGE_UNITS + row * PITCH_A + k / RUN, PITCH_A);
#else
    return MatrixA.Load<BY_COLUMNS>(memory, stage * STAGE_UNITS + k * PITCH_A + row / RUN, PITCH_A);
#endif
}

MatrixB matrix_b(int stage, int column, int k)
{
    int start = stage * STAGE_UNITS + UNITS_A;
#if B_ALONG_DEPTH
    return MatrixB.Load<BY_COLUMNS>(memory, start + column * PITCH_B + k / RUN, PITCH_B);
#else
    return MatrixB.Load<BY_ROWS>(memory, start + k * PITCH_B + column / RUN, PITCH_B);
#endif
}

struct Accumulator
{
    MatrixC sums[COUNT_M][COUNT_N];

    [mutating] void clear()
    {
        [unroll] for (int i = 0; i < COUNT_M; i++)
            [unroll] for (int j = 0; j < COUNT_N; j++) sums[i][j] = MatrixC(ACCUMULATOR(0));
    }

    [mutating] void multiply(int stage, int thread)
    {
        int3 first = subgroup_place(thread) * int3(PART_M, PART_N, PART_K);
        UNROLL_IF_ROOMY for (int k = 0; k < PART_K; k += MATRIX_K)
        {
            MatrixB b[COUNT_N];
            [unroll] for (int j = 0; j < COUNT_N; j++)
                b[j] = matrix_b(stage, first.y + j * MATRIX_N, first.z + k);
            [unroll] for (int i = 0; i < COUNT_M; i++)
            {
                MatrixA a = matrix_a(stage, first.x + i * MATRIX_M, first.z + k);
                [unroll] for (int j = 0; j < COUNT_N; j++)
                    sums[i][j] = multiply_add(a, b[j], sums[i][j]);
            }
        }
    }

    // Which thread holds which element of a matrix is the driver's secret, so the epilogue gets
    // its runs through shared memory. That also makes its stores wide and coalesced.
    void finish(int batch, int row, int column, int thread)
    {
        int3 place = subgroup_place(thread);
        int corner = (place.z * SLAB_ROWS + place.x * MATRIX_M) * PITCH_C;
        corner += place.y * (PART_N / FLOATS);
        // Unrolled, a long epilogue would run no faster than its instructions can be fetched.
        [loop] for (int slab = 0; slab < COUNT_M; slab++)
        {
            GroupMemoryBarrierWithGroupSync();
            [unroll] for (int i = 0; i < COUNT_M; i++)
                if (i == slab)
                    [unroll] for (int j = 0; j < COUNT_N; j++)
                        sums[i][j].Store<BY_ROWS>(memory, corner + j * MATRIX_N / FLOATS, PITCH_C);
            GroupMemoryBarrierWithGroupSync();
            store_slab(batch, row + slab * MATRIX_M, column, thread);
        }
    }

    static void store_slab(int batch, int row, int column, int thread)
    {
        static const int ACROSS = TILE_N / RESULT_RUN, RUNS = SLAB_ROWS * ACROSS;
        static const int TURNS = (RUNS + THREADS - 1) / THREADS;
        Finished finished[TURNS];
        int2 places[TURNS];
        UNROLL_FOR_SPEED for (int turn = 0; turn < TURNS; turn++)
        {
            uint number = min(uint(turn * THREADS + thread), RUNS - 1);
            int line = int(number / ACROSS), run = int(number % ACROSS);
            Sums low = 0, high = 0;
            [unroll] for (int part = 0; part < SUBGROUPS_K; part++)
            {
                int unit = (part * SLAB_ROWS + line) * PITCH_C + run * 2;
                low += bit_cast<Sums>(memory[unit]);
                high += bit_cast<Sums>(memory[unit + 1]);
            }
            int down = line / MATRIX_M * PART_M + line % MATRIX_M;
            int2 at = int2(row + down, column + run * RESULT_RUN);
            finished[turn] = finish_run(batch, at.x, at.y, spread(low, high));
            places[turn] = at;
        }
        UNROLL_FOR_SPEED for (int turn = 0; turn < TURNS; turn++)
            if (RUNS % THREADS == 0 || turn * THREADS + thread < RUNS)
                store_run(batch, places[turn].x, places[turn].y, finished[turn]);
    }
};

#include "matrix/skeleton.slang"
