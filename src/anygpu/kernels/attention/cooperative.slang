// Flash attention on cooperative matrices. Each subgroup takes MATRIX_M queries through all the
// keys, whose blocks the workgroup shares.
//
// The layout of a matrix is opaque, so its scores pass through the subgroup's own part of shared
// memory, where a team of TEAM threads turns each row into weights.

#include "matrix/matrices.slang"
#include "attention/running.slang"

static const int SHARE = BLOCK_KEYS / TEAM; // scores of a row that one thread handles

static const int PITCH_K = DEPTH / HALVES + 1;
static const int PITCH_V = VALUE_DEPTH / HALVES + 1;
static const int PITCH_S = BLOCK_KEYS / FLOATS + 1;

// A row of scores is overwritten by its weights, and after them by its factor, repeated.
static const int FACTORS = BLOCK_KEYS / HALVES;
static const int START_V = BLOCK_KEYS * PITCH_K;
static const int START_S = START_V + BLOCK_KEYS * PITCH_V;
static const int UNITS = START_S + BLOCK_QUERIES * PITCH_S;

// The queries pass through before anything else is there.
groupshared uint4 memory[UNITS > BLOCK_QUERIES * PITCH_K ? UNITS : BLOCK_QUERIES * PITCH_K];

// Copies `lines` lines from `first` on into shared memory at `start`.
#define COPY_TILE(start, load, first, lines, depth)                                      \
    UNROLL_FOR_SPEED for (int turn = 0; turn < lines * (depth / RUN); turn += THREADS)   \
    {                                                                                    \
        int line = int(uint(turn + thread) / (depth / RUN));                             \
        int run = int(uint(turn + thread) % (depth / RUN));                              \
        int unit = start + line * (depth / RUN + 1) + run;                               \
        if (lines * (depth / RUN) % THREADS == 0 || line < lines)                        \
            memory[unit] = load(batch, first + line, 0, run).get();                      \
    }

void subgroup_barrier() { GroupMemoryBarrierWithWaveSync(); }

// A matrix whose rows are filled with their teams' factors.
MatrixC row_factors(float factor, int own, int row, int member)
{
    for (int i = member; i < MATRIX_N / FLOATS; i += TEAM)
        memory[row + FACTORS + i] = asuint(factor);
    subgroup_barrier();
    return MatrixC.Load<BY_ROWS>(memory, own + FACTORS, PITCH_S);
}

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void run(uint3 id: SV_GroupID, uint local: SV_GroupIndex)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local);
    int subgroup = int(uint(thread) / SUBGROUP), member = int(uint(thread) % TEAM);
    int batch = int(uint(group_number(id)) / uint(BLOCKS_PER_HEAD));
    int first_query = (group_number(id) - batch * BLOCKS_PER_HEAD) * BLOCK_QUERIES;
    int query = first_query + int(uint(thread) / TEAM);
    int own = START_S + subgroup * MATRIX_M * PITCH_S;
    int row = START_S + int(uint(thread) / TEAM) * PITCH_S;

    COPY_TILE(0, load_q, first_query, BLOCK_QUERIES, DEPTH)
    GroupMemoryBarrierWithGroupSync();
    MatrixA q[DEPTH / MATRIX_K];
    [unroll] for (int d = 0; d < DEPTH / MATRIX_K; d++)
    {
        int unit = subgroup * MATRIX_M * PITCH_K + d * (MATRIX_K / HALVES);
        q[d] = MatrixA.Load<BY_ROWS>(memory, unit, PITCH_K);
    }

    RunningSoftmax softmax = RunningSoftmax();
    MatrixC sums[VALUE_DEPTH / MATRIX_N];
    [unroll] for (int j = 0; j < VALUE_DEPTH / MATRIX_N; j++) sums[j] = MatrixC(0.0);

    for (int first_key = 0; first_key < KEYS; first_key += BLOCK_KEYS)
    {
        GroupMemoryBarrierWithGroupSync();
        COPY_TILE(0, load_k, first_key, BLOCK_KEYS, DEPTH)
        COPY_TILE(START_V, load_v, first_key, BLOCK_KEYS, VALUE_DEPTH)
        GroupMemoryBarrierWithGroupSync();

        UNROLL_FOR_SPEED for (int key = 0; key < BLOCK_KEYS; key += MATRIX_N)
        {
            MatrixC scores = MatrixC(0.0);
            [unroll] for (int d = 0; d < DEPTH / MATRIX_K; d++)
            {
                int unit = key * PITCH_K + d * (MATRIX_K / HALVES);
                MatrixB k = MatrixB.Load<BY_COLUMNS>(memory, unit, PITCH_K);
                scores = multiply_add(q[d], k, scores);
            }
            scores.Store<BY_ROWS>(memory, own + key / FLOATS, PITCH_S);
        }
        subgroup_barrier();

        float share[SHARE];
        [unroll] for (int i = 0; i < SHARE; i += RUN)
        {
            int key = member * SHARE + i;
            float4 low = asfloat(memory[row + key / FLOATS]);
            float4 high = asfloat(memory[row + key / FLOATS + 1]);
            float scores[RUN] = spread(low, high);
            adjust_scores(batch, min(query, QUERIES - 1), (first_key + key) / RUN, scores);
            [unroll] for (int lane = 0; lane < RUN; lane++) share[i + lane] = scores[lane];
        }
        float factor = softmax.absorb(share, thread);
        subgroup_barrier();

        [unroll] for (int i = 0; i < SHARE; i += RUN)
        {
            uint4 packed;
            [unroll] for (int word = 0; word < 4; word++)
                packed[word] = pack_float16(share[i + 2 * word], share[i + 2 * word + 1]);
            memory[row + (member * SHARE + i) / HALVES] = packed;
        }
        MatrixC factors = row_factors(factor, own, row, member);
        [unroll] for (int j = 0; j < VALUE_DEPTH / MATRIX_N; j++) sums[j] = sums[j] * factors;

        UNROLL_FOR_SPEED for (int key = 0; key < BLOCK_KEYS; key += MATRIX_K)
        {
            MatrixA weights = MatrixA.Load<BY_ROWS>(memory, own + key / HALVES, PITCH_S);
            [unroll] for (int j = 0; j < VALUE_DEPTH / MATRIX_N; j++)
            {
                int unit = START_V + key * PITCH_V + j * (MATRIX_N / HALVES);
                MatrixB v = MatrixB.Load<BY_ROWS>(memory, unit, PITCH_V);
                sums[j] = multiply_add(weights, v, sums[j]);
            }
        }
    }

    // The results leave the same way, as many columns at a time as a row of scores has.
    float normaliser = softmax.normaliser(thread);
    [unroll] for (int first = 0; first < VALUE_DEPTH; first += BLOCK_KEYS)
    {
        int columns = min(BLOCK_KEYS, VALUE_DEPTH - first);
        subgroup_barrier();
        [unroll] for (int at = 0; at < columns; at += MATRIX_N)
            sums[(first + at) / MATRIX_N].Store<BY_ROWS>(memory, own + at / FLOATS, PITCH_S);
        subgroup_barrier();
        for (int column = member * RUN; column < columns; column += TEAM * RUN)
        {
            float4 low = asfloat(memory[row + column / FLOATS]) * normaliser;
            float4 high = asfloat(memory[row + column / FLOATS + 1]) * normaliser;
            write_run(batch, query, first + column, spread(low, high));
        }
    }
}
