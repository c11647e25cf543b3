// A product of at most ROWS rows. A workgroup takes a few columns through the whole depth, which
// its threads split into slices. Weights go from memory straight into registers, and are used once.
//
// Each generated `load_` function only starts loads, and its `use_` function waits for them. All
// that the first step and the epilogue read is requested up front, so a product that fits in one
// step makes one trip to memory.
//
// The file that includes this one supplies `Worker`, which multiplies, and `stage_item`.

#if NORMALISED
#define TEAM THREADS
#include "rows/team.slang"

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
            stage_item(row, item, x);
        }
    }
};
#endif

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
    worker.matrix = matrix_of(batch);
    worker.slice = int(thread / (INNER * ACROSS) * INNER + thread % INNER);
    worker.first_column = corner + column;
    worker.clear();
    [unroll] for (int turn = 0; turn < TURNS; turn++) worker.fetch(0, turn);

    static const int RESULT_RUNS = TILE_N / RESULT_RUN;
    int own_row = int(thread / RESULT_RUNS), own = int(thread % RESULT_RUNS) * RESULT_RUN;
    int part = int(uint(min(corner + own, COLUMNS - 1)) / RESULT_RUN);
    LoadedEpilogue epilogue = load_epilogue(batch, real_row(own_row), part);
#if NORMALISED
    [unroll] for (int row = 0; row < ROWS; row++) normaliser.stage(batch, row, int(thread));
    GroupMemoryBarrierWithGroupSync();
#endif

    // A turn's next loads start as soon as it has used its own, so memory is never left idle.
    for (int first = 0;;)
    {
        int next = first + TURNS * SLICES;
        bool more = ONE_STEP == 0 && next < PIECES;
        [unroll] for (int turn = 0; turn < TURNS; turn++)
        {
            worker.multiply(first, turn);
            if (more) worker.fetch(next, turn);
        }
        if (!more) break;
        first = next;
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
