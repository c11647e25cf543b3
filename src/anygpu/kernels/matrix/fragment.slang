// The matrix product with packed weights, whose operands go from memory straight into fragments.
//
// It computes the transpose, so that the weights are the left operand. They were packed in the
// order of its registers, and never touch shared memory. The depth is permuted within each block of
// 32, so that a plain 16-byte run of a row of A makes two right operands. The columns are permuted
// within each group of 32, so that a thread ends with four neighbours, which it stores itself.
//
// The loader and the epilogue are the skeleton's. With STAGED, subgroups share A through shared
// memory. Without, each loads its own, and they may split the depth between them.
//
// The driver moves loads freely between barriers. With FENCED they lie before a step's barrier, so
// they are sure to be in flight while it multiplies; without, it may spread them over the step.

#include "matrix/fragments.slang"
#include "matrix/subgroup_grid.slang"
#include "matrix/tile_order.slang"

static const int PART_M = TILE_M / SUBGROUPS_M;
static const int PART_N = TILE_N / SUBGROUPS_N;
static const int COUNT_M = PART_M / 8;
static const int COLUMN_GROUPS = PART_N / 32;
static const int BLOCKS = TILE_K / 32 / SUBGROUPS_K; // that one subgroup takes in a step

#if STAGED
static const int ACROSS = TILE_K / 8;
static const int TURNS = TILE_M * ACROSS / THREADS;
groupshared uint4 tile[2 * TILE_M * ACROSS];

// Two rows of a block fill the banks for a read; the swap does the same for a write.
int unit_of(int stage, int block, int row, int run)
{
    return ((stage * BLOCKS + block) * TILE_M + (row ^ (block & 1))) * 4 + run;
}
#endif

// A thread's runs of results. Subgroups that split the depth share these out, to add up and finish.
static const int RESULTS = COUNT_M * COLUMN_GROUPS * 2;
static const int OWN = (RESULTS + SUBGROUPS_K - 1) / SUBGROUPS_K;
static const int AT_ONCE = OWN <= 16 ? OWN : OWN % 8 == 0 ? 8 : OWN / 2;
#if SUBGROUPS_K > 1
groupshared float4 partials[RESULTS][THREADS];
#endif

// The epilogue's loads start with the first if registers allow, and else with the last step.
#define EARLY_EPILOGUE (OWN <= 4 || STEPS == 1 || (OWN <= 8 && STEPS == 2))

// By block, column group, half of the block and half of the group.
typedef uint4 Weights[BLOCKS][COLUMN_GROUPS][2][2];

struct Worker
{
    int batch, thread, g, t;
    int3 place; // of its subgroup: (row, column, depth)
    int2 corner; // of the tile

    Sums sums[COUNT_M][COLUMN_GROUPS][2];
    Weights weights; // of the next step, on their way, as is `runs`
#if STAGED
    LoadedA runs[TURNS];
#else
    LoadedA runs[BLOCKS][COUNT_M];
#endif
    FetchedRun fetched[AT_ONCE];

    [mutating] void fetch(int step)
    {
#if STAGED
        [unroll] for (int turn = 0; turn < TURNS; turn++)
        {
            int row = turn * (THREADS / ACROSS) + int(uint(thread) / ACROSS);
            runs[turn] = load_a(batch, corner.x + row, step, int(uint(thread) % ACROSS));
        }
#endif
        [unroll] for (int block = 0; block < BLOCKS; block++)
        {
            int within = place.z * BLOCKS + block;
            int depth = min(step * (TILE_K / 32) + within, WEIGHT_BLOCKS - 1);
            [unroll] for (int j = 0; j < COLUMN_GROUPS; j++)
            {
                int group = min(int(uint(corner.y + place.y * PART_N) / 32) + j, WEIGHT_GROUPS - 1);
                int first = ((batch * WEIGHT_GROUPS + group) * WEIGHT_BLOCKS + depth) * 128;
                [unroll] for (int i = 0; i < 4; i++)
                    weights[block][j][i / 2][i % 2] = LOAD_WEIGHTS(first + (thread & 31), i * 32);
            }
#if !STAGED
            int row = corner.x + place.x * PART_M + g;
            [unroll] for (int i = 0; i < COUNT_M; i++)
                runs[block][i] = load_a(batch, row + i * 8, step, within * 4 + t);
#endif
        }
    }

    void put_tile(int stage)
    {
#if STAGED
        int run = int(uint(thread) % ACROSS);
        int first = unit_of(stage, run >> 2, int(uint(thread) / ACROSS), run & 3);
        [unroll] for (int turn = 0; turn < TURNS; turn++)
            tile[first + turn * (THREADS / ACROSS) * 4] = runs[turn].get();
#endif
    }

    [mutating] void take_step<let MORE : bool>(int step)
    {
        Weights current = weights;
#if !STAGED
        LoadedA own[BLOCKS][COUNT_M] = runs;
#endif
#if FENCED
        put_tile(step & 1);
#endif
        if (MORE)
            fetch(step + 1);
        else if (!EARLY_EPILOGUE)
            fetch_epilogue(0);
#if FENCED
        GroupMemoryBarrierWithGroupSync();
#endif
        [unroll] for (int block = 0; block < BLOCKS; block++)
            [unroll] for (int i = 0; i < COUNT_M; i++)
            {
#if STAGED
                uint4 run = tile[unit_of(step & 1, block, place.x * PART_M + g, t) + i * 32];
#else
                uint4 run = own[block][i].get();
#endif
                [unroll] for (int side = 0; side < 2; side++)
                {
                    Right right = make_right(side == 0 ? run.xy : run.zw);
                    [unroll] for (int j = 0; j < 2 * COLUMN_GROUPS; j++)
                    {
                        Left left = make_left(current[block][j / 2][side][j % 2]);
                        sums[i][j / 2][j % 2] = multiply_add(left, right, sums[i][j / 2][j % 2]);
                    }
                }
            }
#if STAGED && !FENCED
        if (MORE)
        {
            put_tile((step + 1) & 1);
            GroupMemoryBarrierWithGroupSync();
        }
#endif
    }

    // Four neighbouring columns of one of the thread's two rows in a fragment.
    float4 result(int number)
    {
        int i = number / 2 / COLUMN_GROUPS, j = number / 2 % COLUMN_GROUPS;
        float4 low = values_of(sums[i][j][0]), high = values_of(sums[i][j][1]);
        return number % 2 == 0 ? float4(low.xz, high.xz) : float4(low.yw, high.yw);
    }

    int2 place_of(int own)
    {
        int number = min(place.z * OWN + own, RESULTS - 1); // a subgroup may have none
        int i = number / 2 / COLUMN_GROUPS, j = number / 2 % COLUMN_GROUPS;
        int2 within = int2(i * 8 + 2 * t + number % 2, j * 32 + 4 * g);
        return corner + place.xy * int2(PART_M, PART_N) + within;
    }

    [mutating] void fetch_epilogue(int done)
    {
        [unroll] for (int k = 0; k < AT_ONCE; k++)
            fetched[k] = fetch_run(batch, place_of(done + k).x, place_of(done + k).y);
    }

    [mutating] void finish()
    {
#if SUBGROUPS_K > 1
        static const int SPACING = THREADS / SUBGROUPS_K;
        [unroll] for (int n = 0; n < RESULTS; n++) partials[n][thread] = result(n);
        GroupMemoryBarrierWithGroupSync();
        if (place.z * OWN >= RESULTS) return;
#endif
        [unroll] for (int done = 0; done < OWN; done += AT_ONCE)
        {
            Finished finished[AT_ONCE];
            [unroll] for (int k = 0; k < AT_ONCE; k++)
            {
#if SUBGROUPS_K > 1
                float4 total = 0;
                [unroll] for (int part = 0; part < SUBGROUPS_K; part++)
                    total += partials[place.z * OWN + done + k][part * SPACING + thread % SPACING];
#else
                float4 total = result(done + k);
#endif
                int2 at = place_of(done + k);
                finished[k] = finish_run(batch, at.x, at.y, fetched[k], spread(total));
            }
            if (done + AT_ONCE < OWN) fetch_epilogue(done + AT_ONCE);
            [unroll] for (int k = 0; k < AT_ONCE; k++)
                store_run(batch, place_of(done + k).x, place_of(done + k).y, finished[k]);
        }
    }
};

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    Worker worker;
    worker.thread = thread_number(local);
    worker.corner = tile_of(group_number(id), worker.batch) * int2(TILE_M, TILE_N);
    uint lane = uint(worker.thread) % 32;
    worker.g = int(lane / 4);
    worker.t = int(lane % 4);
    worker.place = subgroup_place(worker.thread);

    [unroll] for (int n = 0; n < RESULTS; n++)
        worker.sums[n / 2 / COLUMN_GROUPS][n / 2 % COLUMN_GROUPS][n % 2] = make_sums(0);
    worker.fetch(0);
    if (EARLY_EPILOGUE) worker.fetch_epilogue(0);
#if STAGED && !FENCED
    worker.put_tile(0);
    GroupMemoryBarrierWithGroupSync();
#endif

    [loop] for (int step = 0; step < STEPS - 1; step++) worker.take_step<true>(step);
    worker.take_step<false>(STEPS - 1);
    worker.finish();
}
