// A product of at most ROWS rows. A workgroup takes a few columns through the whole depth, which
// its threads split into slices. Weights go from memory straight into registers, and are used once.
//
// Each generated `load_` function only starts loads, and its `use_` function waits for them. All
// that the first step and the epilogue read is requested up front, so a product that fits in one
// step makes one trip to memory.

static const int SLICES = THREADS / ACROSS;
static const int PARTS = SLICES / SHUFFLED_SLICES;
static const int TILE_N = ACROSS * PIECE_N;
static const int RUNS_K = PIECE_K / RUN_K;
static const int RUNS_N = PIECE_N / RUN_N;

groupshared float partials[PARTS][PRODUCTS][ROWS][TILE_N];

#define FOR_EACH_SUM                                  \
    [unroll] for (int p = 0; p < PRODUCTS; p++)       \
        [unroll] for (int row = 0; row < ROWS; row++) \
            [unroll] for (int n = 0; n < PIECE_N; n++)

// float(word >> shift & mask), for the generated `use_b`. The bits become part of a mantissa where
// they lie, since shifts and conversions run at half the rate of other arithmetic, or less.
float bit_field(uint word, uint shift, uint mask)
{
    uint exponent = (127 + 23 - (shift & 15)) << 23;
    uint field = select(shift < 32, word >> (shift & 16), 0u) & (mask << (shift & 15));
    return asfloat(field | exponent) - asfloat(exponent);
}

// Rows beyond the last repeat it, and are dropped in the end.
int real_row(int row) { return ROWS == 1 ? 0 : min(row, REAL_ROWS - 1); }

#if NORMALISED
#define TEAM THREADS
#include "rows/team.slang"

// Pieces of up to 32 elements start in different banks.
int staged_at(int depth) { return depth + (depth >> 5 << 2); }
groupshared float4 staged[ROWS][(DEPTH + DEPTH / 8) / 4 + 1];

static const int ITEMS = DEPTH / ITEM;
static const int HELD = (ITEMS + THREADS - 1) / THREADS;

#define FOR_EACH_ITEM \
    [unroll] for (int turn = 0, item = thread; turn < HELD; turn++, item += THREADS)
#define FOR_EACH_ELEMENT FOR_EACH_ITEM [unroll] for (int i = 0; i < ITEM; i++)
#define OWN_ITEM batch, real_row(row), min(item, ITEMS - 1)

// Every workgroup normalises the rows for itself, while its weights are on their way.
struct Normaliser
{
    LoadedSource sources[ROWS][HELD];
    LoadedA affine[ROWS][HELD];

    [mutating] void fetch(int batch, int thread)
    {
        [unroll] for (int row = 0; row < ROWS; row++)
            FOR_EACH_ITEM sources[row][turn] = load_source(OWN_ITEM);
        [unroll] for (int row = 0; row < ROWS; row++)
            FOR_EACH_ITEM affine[row][turn] = load_a(OWN_ITEM);
    }

    void stage(int batch, int row, int thread)
    {
        float held[HELD][ITEM] = {};
        FOR_EACH_ITEM use_source(sources[row][turn], OWN_ITEM, held[turn]);
        float shift = 0, total = 0;
#if CENTER
        FOR_EACH_ELEMENT shift += select(item < ITEMS, held[turn][i], 0.0);
        shift = op_divide(team_sum(shift, thread), float(DEPTH));
        FOR_EACH_ELEMENT held[turn][i] -= shift;
#endif
        FOR_EACH_ELEMENT total += select(item < ITEMS, held[turn][i] * held[turn][i], 0.0);
        float scale = rsqrt(team_sum(total, thread) / float(DEPTH) + EPSILON);
        FOR_EACH_ELEMENT held[turn][i] *= scale;
        FOR_EACH_ITEM if (item < ITEMS)
        {
            float x[ITEM] = held[turn];
            use_a(affine[row][turn], OWN_ITEM, x);
            staged[row][staged_at(item * ITEM) >> 2] = float4(x[0], x[1], x[2], x[3]);
        }
    }
};
#endif

struct Worker
{
    int batch, slice, first_column;
    float sums[PRODUCTS][ROWS][PIECE_N];
    LoadedB b[TURNS][RUNS_K][RUNS_N];
#if !NORMALISED
    LoadedA a[TURNS][ROWS];
#endif

    // Pieces and columns beyond the last repeat it, which costs less than a branch.
    int piece_of(int first, int turn) { return min(first + turn * SLICES + slice, PIECES - 1); }
    int run_of(int j) { return int(uint(min(first_column + j * RUN_N, COLUMNS - 1)) / RUN_N); }

    [mutating] void fetch(int first)
    {
        [unroll] for (int turn = 0; turn < TURNS; turn++)
            [unroll] for (int i = 0; i < RUNS_K; i++)
                [unroll] for (int j = 0; j < RUNS_N; j++)
                    b[turn][i][j] = load_b(batch, piece_of(first, turn) * RUNS_K + i, run_of(j));
#if !NORMALISED
        [unroll] for (int turn = 0; turn < TURNS; turn++)
            [unroll] for (int row = 0; row < ROWS; row++)
                a[turn][row] = load_a(batch, real_row(row), piece_of(first, turn));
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
                use_b(b[turn][i][j], batch, piece * RUNS_K + i, run_of(j), codes, zero, scale);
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

        bool real = first + turn * SLICES + slice < PIECES;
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

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    uint thread = uint(thread_number(local));
    int batch = BATCHED != 0 ? int(uint(group_number(id)) / uint(TILES)) : 0;
    int corner = (group_number(id) - batch * TILES) * TILE_N;
    int column = int(thread / INNER % ACROSS) * PIECE_N;

#if NORMALISED
    Normaliser normaliser; // first, since loads may arrive only in the order of their starts
    normaliser.fetch(batch, int(thread));
#endif
    Worker worker;
    worker.batch = batch;
    worker.slice = int(thread / (INNER * ACROSS) * INNER + thread % INNER);
    worker.first_column = corner + column;
    FOR_EACH_SUM worker.sums[p][row][n] = 0;
    worker.fetch(0);

    static const int RESULT_RUNS = TILE_N / RESULT_RUN;
    int own_row = int(thread / RESULT_RUNS), own = int(thread % RESULT_RUNS) * RESULT_RUN;
    int part = int(uint(min(corner + own, COLUMNS - 1)) / RESULT_RUN);
    LoadedEpilogue epilogue = load_epilogue(batch, real_row(own_row), part);
#if NORMALISED
    [unroll] for (int row = 0; row < ROWS; row++) normaliser.stage(batch, row, int(thread));
    GroupMemoryBarrierWithGroupSync();
#endif

    for (int first = 0;;)
    {
        [unroll] for (int turn = 0; turn < TURNS; turn++) worker.multiply(first, turn);
        first += TURNS * SLICES;
        if (ONE_STEP != 0 || first >= PIECES) break;
        worker.fetch(first);
    }
    worker.share(column);

    if (own_row >= REAL_ROWS || corner + own >= COLUMNS) return;
    float results[PRODUCTS][RESULT_RUN] = {};
    UNROLL_FOR_SPEED for (int i = 0; i < PARTS; i++)
        [unroll] for (int p = 0; p < PRODUCTS; p++)
            [unroll] for (int n = 0; n < RESULT_RUN; n++)
                results[p][n] += partials[i][p][own_row][own + n];
    use_epilogue(epilogue, batch, own_row, part, results);
}
