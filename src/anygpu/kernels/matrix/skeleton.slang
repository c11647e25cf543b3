// The one matrix kernel: C = A · B for each batch, a tile of C to a workgroup.
//
// It has three slots. The generated loaders `load_a` and `load_b` fetch runs of RUN elements from
// wherever the operands lie, which is all that a convolution differs in. The file that includes
// this one supplies `Accumulator`, `put_a` and `put_b`: the tile multiply. The generated
// `finish_run` and `store_run` are the epilogue.

#include "matrix/tile_order.slang"

// One operand's tile on its way from memory to shared memory, a few runs to each thread.
struct Fetched<Loaded, let OUTER : int, let ALONG_DEPTH : int>
{
    static const int RUNS = OUTER * TILE_K / RUN;
    static const int TURNS = (RUNS + THREADS - 1) / THREADS;
    static const int ACROSS = (ALONG_DEPTH != 0 ? TILE_K : OUTER) / RUN;

    Loaded runs[TURNS];

    static bool exists(int turn, int thread)
    {
        return RUNS % THREADS == 0 || turn * THREADS + thread < RUNS;
    }

    // (outer, depth) within the tile. The one that the run lies along counts runs.
    static int2 place(int turn, int thread)
    {
        uint number = uint(turn * THREADS + thread);
        int2 place = int2(int(number / ACROSS), int(number % ACROSS));
        return ALONG_DEPTH != 0 ? place : place.yx;
    }

    static int first(int tile) { return tile * (ALONG_DEPTH != 0 ? OUTER : OUTER / RUN); }
};

typealias FetchedA = Fetched<LoadedA, TILE_M, A_ALONG_DEPTH>;
typealias FetchedB = Fetched<LoadedB, TILE_N, B_ALONG_DEPTH>;

void fetch(inout FetchedA a, inout FetchedB b, int batch, int2 tile, int step, int thread)
{
    [unroll] for (int turn = 0; turn < FetchedA.TURNS; turn++)
    {
        int2 at = FetchedA.place(turn, thread);
        if (FetchedA.exists(turn, thread))
            a.runs[turn] = load_a(batch, FetchedA.first(tile.x) + at.x, step, at.y);
    }
    [unroll] for (int turn = 0; turn < FetchedB.TURNS; turn++)
    {
        int2 at = FetchedB.place(turn, thread);
        if (FetchedB.exists(turn, thread))
            b.runs[turn] = load_b(batch, FetchedB.first(tile.y) + at.x, step, at.y);
    }
}

void put(FetchedA a, FetchedB b, int stage, int thread)
{
    [unroll] for (int turn = 0; turn < FetchedA.TURNS; turn++)
        if (FetchedA.exists(turn, thread))
            put_a(stage, FetchedA.place(turn, thread), Run(a.runs[turn].get()));
    [unroll] for (int turn = 0; turn < FetchedB.TURNS; turn++)
        if (FetchedB.exists(turn, thread))
            put_b(stage, FetchedB.place(turn, thread), Run(b.runs[turn].get()));
}

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local);
    int batch;
    int2 tile = tile_of(group_number(id), batch);

    Accumulator accumulator;
    accumulator.clear();

    // The next step's loads are in flight while this one multiplies. With two stages of shared
    // memory, a step needs one barrier and not two.
    FetchedA a;
    FetchedB b;
    if (STEPS > 0) fetch(a, b, batch, tile, 0, thread);
    for (int step = 0; step < STEPS; step++)
    {
        int stage = step & (STAGES - 1);
        put(a, b, stage, thread);
        GroupMemoryBarrierWithGroupSync();
        if (step + 1 < STEPS) fetch(a, b, batch, tile, step + 1, thread);
        accumulator.multiply(stage, thread);
        if (STAGES == 1) GroupMemoryBarrierWithGroupSync();
    }
    accumulator.finish(batch, tile.x * TILE_M, tile.y * TILE_N, thread);
}
