// The matrix product with packed weights, whose operands go from memory straight into fragments.
//
// It computes the transpose, so that the weights are the left operand. They were packed in the
// order of its registers, and never touch shared memory. The depth is permuted within each block of
// four runs, so that a plain run of a row of A makes two right operands. The columns are permuted
// within each group of 32, so that a thread ends with four neighbours, which it stores itself.
//
// The loader and the epilogue are the skeleton's. With STAGED, subgroups share A through shared
// memory. Without, each loads its own. Either way they may split the depth between them.
//
// Registers hold a ring of RING steps' operands, and each is loaded again as soon as it has been
// used. The loop is unrolled over the ring, since a copy between registers would wait for its load.

#include "matrix/fragments.slang"
#include "matrix/subgroup_grid.slang"
#include "matrix/tile_order.slang"

static const int PART_M = TILE_M / SUBGROUPS_M;
static const int PART_N = TILE_N / SUBGROUPS_N;
static const int COUNT_M = PART_M / 8;
static const int COLUMN_GROUPS = PART_N / 32;
static const int BLOCKS = TILE_BLOCKS / SUBGROUPS_K; // that one subgroup takes in a step
static const int RUNS = BLOCKS * COUNT_M; // of A, that a thread multiplies in a step

// A thread's runs of results. Subgroups that split the depth share these out, to add up and finish.
static const int RESULTS = COUNT_M * COLUMN_GROUPS * 2;
static const int OWN = (RESULTS + SUBGROUPS_K - 1) / SUBGROUPS_K;

#if SHARED_UNITS
groupshared uint4 memory[SHARED_UNITS];
#endif

#if STAGED
static const int ACROSS = TILE_BLOCKS * 4, ROWS_A_TURN = THREADS / ACROSS;
static const int TURNS = (TILE_M + ROWS_A_TURN - 1) / ROWS_A_TURN;

// Two rows of a block fill the banks for a read; the swap does the same for a write.
int unit_of(int step, int block, int row, int run)
{
    return (((step & 1) * TILE_BLOCKS + block) * TILE_M + (row ^ (block & 1))) * 4 + run;
}
#endif

// The epilogue's loads start with the first if registers allow, and else with the last step.
#define EARLY_EPILOGUE (OWN <= 4 || (OWN <= 8 && STEPS <= RING))

struct Worker
{
    int batch, thread, g, t;
    int3 place; // of its subgroup: (row, column, depth)
    int2 corner; // of the tile

    Sums sums[COUNT_M][COLUMN_GROUPS][2];
    uint4 weights[RING][BLOCKS][COLUMN_GROUPS][4]; // by half of the block, then of the group
#if STAGED
    LoadedA runs[RING][TURNS];
    uint4 next[OVERLAP]; // the first runs of the next step
#else
    LoadedA runs[RING][RUNS];
#endif
    FetchedRun fetched[AT_ONCE];

    [mutating] void fetch_weights(int slot, int step, int block)
    {
        int depth = step * TILE_BLOCKS + place.z * BLOCKS + block;
        int part = SPLIT != 0 ? int(uint(batch) / uint(BATCHES)) : 0, matrix = batch - part * BATCHES;
        if (SPLIT != 0 || WEIGHT_BLOCKS % TILE_BLOCKS != 0)
            depth = min(depth + part * PART_BLOCKS, WEIGHT_BLOCKS - 1);
        [ForceUnroll] for (int j = 0; j < COLUMN_GROUPS; j++)
        {
            int group = min(int(uint(corner.y + place.y * PART_N) / 32) + j, WEIGHT_GROUPS - 1);
            int first = ((matrix * WEIGHT_GROUPS + group) * WEIGHT_BLOCKS + depth) * 128;
            [ForceUnroll] for (int i = 0; i < 4; i++)
                weights[slot][block][j][i] = LOAD_WEIGHTS(first + (thread & 31), i * 32);
        }
    }

    [mutating] void multiply(int slot, int number, uint4 run)
    {
        [unroll] for (int side = 0; side < 2; side++)
        {
            Right right = make_right(side == 0 ? run.xy : run.zw);
            [unroll] for (int j = 0; j < 2 * COLUMN_GROUPS; j++)
            {
                int i = number % COUNT_M;
                Left left = make_left(weights[slot][number / COUNT_M][j / 2][side * 2 + j % 2]);
                sums[i][j / 2][j % 2] = multiply_add(left, right, sums[i][j / 2][j % 2]);
            }
        }
    }

#if STAGED
    LoadedA[TURNS] fetch_tile(int step)
    {
        LoadedA tile[TURNS];
        [unroll] for (int turn = 0; turn < TURNS; turn++)
        {
            int row = turn * ROWS_A_TURN + int(uint(thread) / ACROSS);
            if (TILE_M % ROWS_A_TURN != 0) row = min(row, TILE_M - 1);
            tile[turn] = load_a(batch, corner.x + row, step, int(uint(thread) % ACROSS));
        }
        return tile;
    }

    void put_tile(int step, LoadedA tile[TURNS])
    {
        int row = int(uint(thread) / ACROSS), run = int(uint(thread) % ACROSS);
        int first = unit_of(step, run >> 2, row, run & 3);
        [unroll] for (int turn = 0; turn < TURNS; turn++)
            if ((turn + 1) * ROWS_A_TURN <= TILE_M || turn * ROWS_A_TURN + row < TILE_M)
                memory[first + turn * ROWS_A_TURN * 4] = tile[turn].get();
    }

    uint4 staged(int step, int number)
    {
        int block = place.z * BLOCKS + number / COUNT_M;
        return memory[unit_of(step, block, place.x * PART_M + g, t) + number % COUNT_M * 32];
    }

    [mutating] void await_tile(int step)
    {
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int n = 0; n < OVERLAP; n++) next[n] = staged(step, n);
    }

    // The barrier lies OVERLAP runs before the end, whose products hide the wait for the next.
    [mutating] void take_step<let MORE : bool>(int slot, int step)
    {
        bool is_last = !MORE && slot == RING - 1;
        uint4 own[RUNS];
        [unroll] for (int n = 0; n < RUNS; n++)
        {
            if (n == PUT_AT && !is_last)
            {
                put_tile(step + 1, runs[(slot + 1) % RING]);
                if (MORE) runs[(slot + 1) % RING] = fetch_tile(min(step + 1 + RING, STEPS - 1));
            }
            if (n == 0)
                [unroll] for (int i = 0; i < OVERLAP; i++) own[i] = next[i];
            if (n + OVERLAP < RUNS) own[n + OVERLAP] = staged(step, n + OVERLAP);
            if (n + OVERLAP == RUNS && !is_last) await_tile(step + 1);
            multiply(slot, n, own[n]);
            if (MORE && (n + 1) % COUNT_M == 0) fetch_weights(slot, step + RING, n / COUNT_M);
        }
    }
#else
    [mutating] void fetch_run_of_a(int slot, int step, int n)
    {
        int row = corner.x + place.x * PART_M + n % COUNT_M * 8 + g;
        runs[slot][n] = load_a(batch, row, step, (place.z * BLOCKS + n / COUNT_M) * 4 + t);
    }

    [mutating] void take_step<let MORE : bool>(int slot, int step)
    {
        [unroll] for (int n = 0; n < RUNS; n++)
        {
            multiply(slot, n, runs[slot][n].get());
            if (MORE) fetch_run_of_a(slot, step + RING, n);
            if (MORE && (n + 1) % COUNT_M == 0) fetch_weights(slot, step + RING, n / COUNT_M);
        }
    }
#endif

    // The last step has the last slot of the ring, so the first turn may skip some.
    [mutating] void sum_products()
    {
        int skipped = int(uint(RING - uint(STEPS) % RING) % RING);
#if STAGED
        LoadedA first[TURNS] = fetch_tile(0);
#endif
        [unroll] for (int slot = 0; slot < RING; slot++)
        {
            int step = min(slot < skipped ? slot + RING - skipped : slot - skipped, STEPS - 1);
            [unroll] for (int block = 0; block < BLOCKS; block++) fetch_weights(slot, step, block);
#if STAGED
            runs[slot] = fetch_tile(slot == skipped ? min(RING, STEPS - 1) : step);
#else
            [unroll] for (int n = 0; n < RUNS; n++) fetch_run_of_a(slot, step, n);
#endif
        }
        if (EARLY_EPILOGUE) fetch_epilogue(0);
#if STAGED
        put_tile(0, first);
        await_tile(0);
#endif
        [loop] for (int step = -skipped; step < STEPS - RING; step += RING)
            [unroll] for (int slot = 0; slot < RING; slot++)
                if (slot >= skipped || step >= 0) take_step<true>(slot, step + slot);
        [unroll] for (int slot = 0; slot < RING; slot++)
        {
            if (slot == RING - 1 && !EARLY_EPILOGUE) fetch_epilogue(0);
            if (STEPS - RING + slot >= 0) take_step<false>(slot, STEPS - RING + slot);
        }
    }

    // Four neighbouring columns of one of the thread's two rows in a fragment.
    Values result(int number)
    {
        int i = number / 2 / COLUMN_GROUPS, j = number / 2 % COLUMN_GROUPS;
        Values low = values_of(sums[i][j][0]), high = values_of(sums[i][j][1]);
        return number % 2 == 0 ? Values(low.xz, high.xz) : Values(low.yw, high.yw);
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

    // The thread's own AT_ONCE results from number `done`.
    Values[AT_ONCE] totals(int done)
    {
        Values own[AT_ONCE];
#if SUBGROUPS_K > 1
        static const int SPACING = THREADS / SUBGROUPS_K;
        if (STAGED != 0 || done > 0) GroupMemoryBarrierWithGroupSync();
        [unroll] for (int n = 0; n < SUBGROUPS_K * AT_ONCE; n++)
        {
            int number = n / AT_ONCE * OWN + done + n % AT_ONCE;
            if (number < RESULTS) memory[n * THREADS + thread] = bit_cast<uint4>(result(number));
        }
        GroupMemoryBarrierWithGroupSync();
        [unroll] for (int k = 0; k < AT_ONCE; k++)
        {
            int first = min(place.z * AT_ONCE + k, RESULTS - 1) * THREADS + thread % SPACING;
            own[k] = 0;
            [unroll] for (int part = 0; part < SUBGROUPS_K; part++)
                own[k] += bit_cast<Values>(memory[first + part * SPACING]);
        }
#else
        [unroll] for (int k = 0; k < AT_ONCE; k++) own[k] = result(done + k);
#endif
        return own;
    }

    [mutating] void finish()
    {
        [unroll] for (int done = 0; done < OWN; done += AT_ONCE)
        {
            Values own[AT_ONCE] = totals(done);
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
    worker.sum_products();
    worker.finish();
}
