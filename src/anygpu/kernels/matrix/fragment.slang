// The matrix product with packed weights, whose operands go from memory straight into fragments.
//
// It computes the transpose, so that the weights are the left operand. They were packed in the
// order of its registers, and never touch shared memory. The depth is permuted within each block
// of four runs, so that a plain run of a row of A is a line of two right operands. The columns are
// permuted within each group of 32, so that a thread ends with four neighbours, which it stores.
//
// The loader and the epilogue are the skeleton's. With STAGED, subgroups share A through shared
// memory. Without, each loads its own. Either way they may split the depth between them.
//
// With BITS the weights are quantised, and each subgroup decodes its own as it comes to them.
//
// A turn of the loop takes TURN steps, since operands are copied between registers at its end.

#include "matrix/fragments.slang"
#if BITS
#include "matrix/codes.slang"
#endif
#include "matrix/subgroup_grid.slang"
#include "matrix/tile_order.slang"

static const int PART_M = TILE_M / SUBGROUPS_M;
static const int PART_N = TILE_N / SUBGROUPS_N;
static const int COUNT_M = PART_M / 16;
static const int COLUMN_GROUPS = PART_N / 32;
static const int BLOCKS = TILE_BLOCKS / SUBGROUPS_K; // that one subgroup takes in a step

// A thread's runs of results. Subgroups that split the depth share these out, to add up and finish.
static const int RESULTS = COUNT_M * COLUMN_GROUPS * 4;
static const int OWN = (RESULTS + SUBGROUPS_K - 1) / SUBGROUPS_K;

#if SHARED_UNITS
groupshared uint4 memory[SHARED_UNITS];
#endif

#if STAGED
static const int ACROSS = TILE_BLOCKS * 4, ROWS_A_TURN = THREADS / ACROSS;
static const int TURNS = (TILE_M + ROWS_A_TURN - 1) / ROWS_A_TURN;

// Two rows of a block fill the banks for a read; the swap does the same for a write.
int unit_of(int stage, int block, int row, int run)
{
    return ((stage * TILE_BLOCKS + block) * TILE_M + (row ^ (block & 1))) * 4 + run;
}
#endif

// The epilogue's loads start with the first if registers allow, and else with the last step.
#define EARLY_EPILOGUE (OWN <= 4 || STEPS == 1 || (OWN <= 8 && STEPS == 2))

#if BITS
typedef LoadedCodes Weights[BLOCKS][COLUMN_GROUPS];
#else
#define permuted(run) run
// By block, column group, half of the block and half of the group.
typedef Left Weights[BLOCKS][COLUMN_GROUPS][2][2];
#endif

struct Worker
{
    int batch, thread, g, t;
    int matrix, first_block; // of its weights
    int3 place; // of its subgroup: (row, column, depth)
    int2 corner; // of the tile

    Sums sums[COUNT_M][COLUMN_GROUPS][2];
    Weights weights; // of the next step, on their way, as is `runs`
#if STAGED
    LoadedA runs[TURNS];
#else
    LoadedA runs[BLOCKS][2 * COUNT_M];
#endif
    FetchedRun fetched[AT_ONCE];

    int block_of(int step, int block)
    {
        int depth = step * TILE_BLOCKS + place.z * BLOCKS + block;
        bool may_overhang = SPLIT != 0 || WEIGHT_BLOCKS % TILE_BLOCKS != 0;
        return may_overhang ? min(depth + first_block, WEIGHT_BLOCKS - 1) : depth;
    }

    int group_of(int j)
    {
        return min(int(uint(corner.y + place.y * PART_N) / 32) + j, WEIGHT_GROUPS - 1);
    }

    [mutating] void fetch_weights(int step, int block)
    {
        int depth = block_of(step, block);
        [unroll] for (int j = 0; j < COLUMN_GROUPS; j++)
        {
#if BITS
            weights[block][j] = load_codes(matrix, depth * 4 + t, group_of(j) * 8 + g);
#else
            int group = matrix * WEIGHT_GROUPS + group_of(j);
            int first = (group * WEIGHT_BLOCKS + depth) * 128 + (thread & 31);
            [unroll] for (int i = 0; i < 4; i++)
            {
                uint4 words = LOAD_WEIGHTS(first, i * 32);
                weights[block][j][i / 2][i % 2] = make_left(words.xz, words.yw);
            }
#endif
        }
    }

    [mutating] void fetch(int step)
    {
#if STAGED
        [unroll] for (int turn = 0; turn < TURNS; turn++)
        {
            int row = turn * ROWS_A_TURN + int(uint(thread) / ACROSS);
            if ((turn + 1) * ROWS_A_TURN > TILE_M) row = min(row, TILE_M - 1);
            runs[turn] = load_a(batch, corner.x + row, step, int(uint(thread) % ACROSS));
        }
#endif
        [ForceUnroll] for (int block = 0; block < BLOCKS; block++)
        {
            fetch_weights(step, block);
#if !STAGED
            int row = corner.x + place.x * PART_M + g, run = (place.z * BLOCKS + block) * 4 + t;
            [unroll] for (int i = 0; i < 2 * COUNT_M; i++)
                runs[block][i] = load_a(batch, row + i * 8, step, run);
#endif
        }
    }

    void put_tile(int stage)
    {
#if STAGED
        int row = int(uint(thread) / ACROSS), run = int(uint(thread) % ACROSS);
        int first = unit_of(stage, run >> 2, row, run & 3);
        [unroll] for (int turn = 0; turn < TURNS; turn++)
            if ((turn + 1) * ROWS_A_TURN <= TILE_M || turn * ROWS_A_TURN + row < TILE_M)
                memory[first + turn * ROWS_A_TURN * 4] = permuted(runs[turn].get());
#endif
    }

    [mutating] void multiply(int i, Left left[COLUMN_GROUPS][2][2], uint4 upper, uint4 lower)
    {
        Right right[2] = { make_right(upper.xy, lower.xy), make_right(upper.zw, lower.zw) };
        [unroll] for (int side = 0; side < 2; side++)
            [unroll] for (int j = 0; j < COLUMN_GROUPS; j++)
                [unroll] for (int k = 0; k < 2; k++)
                    sums[i][j][k] = multiply_add(left[j][side][k], right[side], sums[i][j][k]);
    }

    [mutating] void take_step<let MORE : bool>(int step, int stage)
    {
        Weights current = weights;
#if !STAGED
        LoadedA own[BLOCKS][2 * COUNT_M] = runs;
#endif
        if (MORE)
            fetch(step + 1);
        else if (!EARLY_EPILOGUE)
            fetch_epilogue(0);
        [ForceUnroll] for (int block = 0; block < BLOCKS; block++)
        {
#if BITS
            Left left[COLUMN_GROUPS][2][2];
            int run = block_of(step, block) * 4 + t;
            [ForceUnroll] for (int j = 0; j < COLUMN_GROUPS; j++)
                left[j] = Decoded(current[block][j], matrix, run, group_of(j) * 8 + g).left[0];
#else
            Left left[COLUMN_GROUPS][2][2] = current[block];
#endif
            [ForceUnroll] for (int i = 0; i < COUNT_M; i++)
            {
#if STAGED
                int unit = unit_of(stage, place.z * BLOCKS + block, place.x * PART_M + g, t);
                multiply(i, left, memory[unit + i * 64], memory[unit + i * 64 + 32]);
#else
                uint4 upper = own[block][2 * i].get(), lower = own[block][2 * i + 1].get();
                multiply(i, left, permuted(upper), permuted(lower));
#endif
            }
        }
        if (STAGED != 0 && MORE)
        {
            put_tile(1 - stage);
            GroupMemoryBarrierWithGroupSync();
        }
    }

    [mutating] void sum_products()
    {
        if (EARLY_EPILOGUE) fetch_epilogue(0);
        if (STAGED != 0)
        {
            put_tile(0);
            GroupMemoryBarrierWithGroupSync();
        }
        [loop] for (int step = 0; step + TURN < STEPS; step += TURN)
            [ForceUnroll] for (int i = 0; i < TURN; i++)
                take_step<true>(step + i, TURN == 2 ? i : step & 1);
        if (TURN == 2 && STEPS % 2 == 0) take_step<true>(STEPS - 2, 0);
        take_step<false>(STEPS - 1, STEPS - 1 & 1);
    }

    // Four neighbouring columns of one of the thread's four rows in a fragment.
    float4 result(int number)
    {
        int i = number / 4 / COLUMN_GROUPS, j = number / 4 % COLUMN_GROUPS, row = number % 4;
        Sums low = sums[i][j][0], high = sums[i][j][1];
        return float4(sum_of(low, row), sum_of(low, row + 4),
                      sum_of(high, row), sum_of(high, row + 4));
    }

    int2 place_of(int own)
    {
        uint number = uint(place.z * OWN + own);
        if (RESULTS % SUBGROUPS_K != 0) number = min(number, RESULTS - 1);
        uint i = number / 4 / COLUMN_GROUPS, j = number / 4 % COLUMN_GROUPS;
        int2 within = int2(i * 16 + number / 2 % 2 * 8 + number % 2 + 2 * t, j * 32 + 4 * g);
        return corner + place.xy * int2(PART_M, PART_N) + within;
    }

    [mutating] void fetch_epilogue(int done)
    {
        [unroll] for (int k = 0; k < AT_ONCE; k++)
            fetched[k] = fetch_run(batch, place_of(done + k).x, place_of(done + k).y);
    }

    // The thread's own AT_ONCE results from number `done`.
    float4[AT_ONCE] totals(int done)
    {
        float4 own[AT_ONCE];
#if SUBGROUPS_K > 1
        static const int SPACING = THREADS / SUBGROUPS_K;
        if (STAGED != 0 || done > 0) GroupMemoryBarrierWithGroupSync();
        [ForceUnroll] for (int n = 0; n < SUBGROUPS_K * AT_ONCE; n++)
        {
            int number = n / AT_ONCE * OWN + done + n % AT_ONCE;
            if (number < RESULTS) memory[n * THREADS + thread] = asuint(result(number));
        }
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int k = 0; k < AT_ONCE; k++)
        {
            int first = min(place.z * AT_ONCE + k, RESULTS - 1) * THREADS + thread % SPACING;
            own[k] = 0;
            [unroll] for (int part = 0; part < SUBGROUPS_K; part++)
                own[k] += asfloat(memory[first + part * SPACING]);
        }
#else
        [ForceUnroll] for (int k = 0; k < AT_ONCE; k++) own[k] = result(k);
        [ForceUnroll] for (int first = AT_ONCE; first < OWN; first += AT_ONCE)
            [branch] if (first == done)
                [ForceUnroll] for (int k = 0; k < AT_ONCE; k++) own[k] = result(first + k);
#endif
        return own;
    }

    [mutating] void finish()
    {
#if SUBGROUPS_K == 1
        // All of a layer's kernels should fit the instruction cache, or each starts slowly.
        [loop]
#else
        [ForceUnroll]
#endif
        for (int done = 0; done < OWN; done += AT_ONCE)
        {
            float4 own[AT_ONCE] = totals(done);
            if (place.z * OWN >= RESULTS) return;
            Finished finished[AT_ONCE];
            [unroll] for (int k = 0; k < AT_ONCE; k++)
            {
                int2 at = place_of(done + k);
                finished[k] = finish_run(batch, at.x, at.y, fetched[k], spread(own[k]));
            }
            if (done + AT_ONCE < OWN) fetch_epilogue(done + AT_ONCE);
            [unroll] for (int k = 0; k < AT_ONCE; k++)
                store_run(batch, place_of(done + k).x, place_of(done + k).y, finished[k]);
        }
    }
};

// A step looks ahead by less than a trip to main memory takes, and all tiles would make each such
// trip together. So the first workgroups bring all the weights into the cache, a share each.
// The answer is zero, but the driver cannot know that, or it would drop the loads.
float warm_cache(int group, int thread)
{
    uint seen = 0;
    if (group < WARMERS)
        [unroll] for (int i = 0; i < TOUCHES; i++)
        {
            int line = (i * WARMERS + group) * THREADS + thread;
            seen |= LOAD_WEIGHTS(min(line * LINE_UNITS, WEIGHT_UNITS - 1), 0).x;
        }
    return asfloat(seen & NO_BITS);
}

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    Worker worker;
    worker.thread = thread_number(local);
    worker.corner = tile_of(group_number(id), worker.batch) * int2(TILE_M, TILE_N);
    int part = SPLIT != 0 ? int(uint(worker.batch) / uint(BATCHES)) : 0;
    worker.matrix = matrix_of(worker.batch - part * BATCHES);
    worker.first_block = part * PART_BLOCKS;
    uint lane = uint(worker.thread) % 32;
    worker.g = int(lane / 4);
    worker.t = int(lane % 4);
    worker.place = subgroup_place(worker.thread);

    worker.fetch(0);
    float zero = TOUCHES > 0 ? warm_cache(group_number(id), worker.thread) : 0;
    [unroll] for (int n = 0; n < RESULTS / 2; n++)
        worker.sums[n / 2 / COLUMN_GROUPS][n / 2 % COLUMN_GROUPS][n % 2] = make_sums(0, 0);
    worker.sums[0][0][0] = make_sums(float4(zero, 0, 0, 0), 0);
    worker.sum_products();
    worker.finish();
}
