// Flash attention on cooperative matrices. A band of MATRIX_M queries goes through all the keys,
// whose blocks the workgroup shares. Where one subgroup lacks the registers, STRIPS of them take a
// band together: each scores some of a block's keys, and sums some of the values' columns.
//
// The layout of a matrix is opaque, so its scores pass through the band's own part of shared
// memory, where a team of TEAM threads turns each row into weights.

#include "matrix/matrices.slang"
#include "attention/running.slang"
#include "attention/query_block.slang"

static const int SHARE = BLOCK_KEYS / TEAM; // scores of a row that one thread handles

static const int STRIP_KEYS = BLOCK_KEYS / STRIPS;
static const int STRIP_COLUMNS = VALUE_DEPTH / STRIPS;

static const int PITCH_K = DEPTH / HALVES + 1;
static const int PITCH_V = VALUE_DEPTH / HALVES + 1;
static const int SECONDS = SECOND_DEPTH != 0 ? BLOCK_KEYS / FLOATS : 0; // they follow the scores
static const int PITCH_S = SECONDS + BLOCK_KEYS / FLOATS + 1;

// A row of scores is overwritten by its weights, and after them by its factor, repeated.
static const int FACTORS = BLOCK_KEYS / HALVES;

#if STRIPS == 1
// The queries pass through before anything else is there, and then stay in registers.
static const int START_V = BLOCK_KEYS * PITCH_K;
static const int START_S = START_V + BLOCK_KEYS * PITCH_V;
static const int START_Q = 0;
void band_barrier() { GroupMemoryBarrierWithWaveSync(); }
#else
// The values take the place of the keys, which leaves room for the queries to stay.
static const int START_V = 0;
static const int START_S = BLOCK_KEYS * (PITCH_K > PITCH_V ? PITCH_K : PITCH_V);
static const int START_Q = START_S + BLOCK_QUERIES * PITCH_S;
void band_barrier() { GroupMemoryBarrierWithGroupSync(); }
#endif

static const int END_S = START_S + BLOCK_QUERIES * PITCH_S;
static const int END_Q = START_Q + BLOCK_QUERIES * PITCH_K;
groupshared uint4 memory[END_S > END_Q ? END_S : END_Q];

// Copies `lines` lines from `first` on into shared memory at `start`.
#define COPY_TILE(start, load, first, lines, depth)                                      \
    UNROLL_IF_ROOMY for (int turn = 0; turn < lines * (depth / RUN); turn += THREADS)    \
    {                                                                                    \
        int line = int(uint(turn + thread) / (depth / RUN));                             \
        int run = int(uint(turn + thread) % (depth / RUN));                              \
        int unit = start + line * (depth / RUN + 1) + run;                               \
        if (lines * (depth / RUN) % THREADS == 0 || line < lines)                        \
            memory[unit] = load(batch, first + line, 0, run).get();                      \
    }

MatrixA queries_of(int band, int d)
{
    int unit = START_Q + band * MATRIX_M * PITCH_K + d * (MATRIX_K / HALVES);
    return MatrixA.Load<BY_ROWS>(memory, unit, PITCH_K);
}

float[RUN] run_at(int unit) { return spread(asfloat(memory[unit]), asfloat(memory[unit + 1])); }

// A matrix whose rows are filled with their teams' factors.
MatrixC row_factors(float factor, int own, int row, int member)
{
    for (int i = member; i < MATRIX_N / FLOATS; i += TEAM)
        memory[row + FACTORS + i] = asuint(factor);
    band_barrier();
    return MatrixC.Load<BY_ROWS>(memory, own + FACTORS, PITCH_S);
}

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local);
    int subgroup = int(uint(thread) / SUBGROUP), member = int(uint(thread) % TEAM);
    int band = int(uint(subgroup) / STRIPS), strip = int(uint(subgroup) % STRIPS);
    QueryBlock block = QueryBlock(group_number(id), thread);
    int batch = block.batch, first_query = block.first_query;
    int query = first_query + int(uint(thread) / TEAM);
    int own = START_S + band * MATRIX_M * PITCH_S;
    int row = START_S + int(uint(thread) / TEAM) * PITCH_S;

    COPY_TILE(START_Q, load_q, first_query, BLOCK_QUERIES, DEPTH)
#if STRIPS == 1
    GroupMemoryBarrierWithGroupSync();
    MatrixA q[DEPTH / MATRIX_K];
    [unroll] for (int d = 0; d < DEPTH / MATRIX_K; d++) q[d] = queries_of(band, d);
#define FOR_EACH_DEPTH [unroll] for (int d = 0; d < DEPTH / MATRIX_K; d++)
#define QUERIES_AT(d) q[d]
#else
#define FOR_EACH_DEPTH UNROLL_IF_ROOMY for (int d = 0; d < DEPTH / MATRIX_K; d++)
#define QUERIES_AT(d) queries_of(band, d)
#endif

    RunningSoftmax softmax = RunningSoftmax();
    MatrixC sums[STRIP_COLUMNS / MATRIX_N];
    [unroll] for (int j = 0; j < STRIP_COLUMNS / MATRIX_N; j++) sums[j] = MatrixC(0.0);

    for (int first_key = block.visited.x; first_key < block.visited.y; first_key += BLOCK_KEYS)
    {
        GroupMemoryBarrierWithGroupSync();
        COPY_TILE(0, load_k, first_key, BLOCK_KEYS, DEPTH)
#if STRIPS == 1
        COPY_TILE(START_V, load_v, first_key, BLOCK_KEYS, VALUE_DEPTH)
#endif
        GroupMemoryBarrierWithGroupSync();

        UNROLL_IF_ROOMY for (int within = 0; within < STRIP_KEYS; within += MATRIX_N)
        {
            int key = strip * STRIP_KEYS + within;
            MatrixC scores = MatrixC(0.0);
            FOR_EACH_DEPTH
            {
                if (SECOND_DEPTH != 0 && d == SECOND_DEPTH / MATRIX_K)
                {
                    scores.Store<BY_ROWS>(memory, own + key / FLOATS, PITCH_S);
                    scores = MatrixC(0.0);
                }
                int unit = key * PITCH_K + d * (MATRIX_K / HALVES);
                MatrixB k = MatrixB.Load<BY_COLUMNS>(memory, unit, PITCH_K);
                scores = multiply_add(QUERIES_AT(d), k, scores);
            }
            scores.Store<BY_ROWS>(memory, own + SECONDS + key / FLOATS, PITCH_S);
        }
        band_barrier();
#if STRIPS > 1
        COPY_TILE(START_V, load_v, first_key, BLOCK_KEYS, VALUE_DEPTH)
#endif

        float share[SHARE], others[SHARE];
        [unroll] for (int i = 0; i < SHARE; i += RUN)
        {
            int key = member * SHARE + i;
            float scores[RUN] = run_at(row + key / FLOATS);
            float seconds[RUN] = run_at(row + SECONDS + key / FLOATS);
            finish_scores(block, query - first_query, first_key, key, scores, seconds);
            [unroll] for (int lane = 0; lane < RUN; lane++) share[i + lane] = scores[lane];
            if (GIVES == GIVES_STATISTICS)
                [unroll] for (int lane = 0; lane < RUN; lane++) others[i + lane] = seconds[lane];
        }
        float factor = absorb(softmax, share, others, thread);
        GroupMemoryBarrierWithWaveSync(); // a team lies within a subgroup

        [unroll] for (int i = 0; i < SHARE; i += RUN)
        {
            uint4 packed;
            [unroll] for (int word = 0; word < 4; word++)
                packed[word] = PACK_OPERANDS(share[i + 2 * word], share[i + 2 * word + 1]);
            memory[row + (member * SHARE + i) / HALVES] = packed;
        }
        MatrixC factors = row_factors(factor, own, row, member);
        [unroll] for (int j = 0; j < STRIP_COLUMNS / MATRIX_N; j++) sums[j] = sums[j] * factors;

        UNROLL_IF_ROOMY for (int key = 0; key < BLOCK_KEYS; key += MATRIX_K)
        {
            MatrixA weights = MatrixA.Load<BY_ROWS>(memory, own + key / HALVES, PITCH_S);
            [unroll] for (int j = 0; j < STRIP_COLUMNS / MATRIX_N; j++)
            {
                int unit = START_V + key * PITCH_V + (j * STRIPS + strip) * (MATRIX_N / HALVES);
                MatrixB v = MatrixB.Load<BY_ROWS>(memory, unit, PITCH_V);
                sums[j] = multiply_add(weights, v, sums[j]);
            }
        }
    }

    // The results leave the same way, as many columns at a time as a row of scores has. The
    // strips' matrices lie in turn.
    float normaliser = softmax.normaliser(thread);
    [unroll] for (int first = 0; first < VALUE_DEPTH; first += BLOCK_KEYS)
    {
        int columns = min(BLOCK_KEYS, VALUE_DEPTH - first);
        band_barrier();
        [unroll] for (int at = 0; at < columns; at += STRIPS * MATRIX_N)
        {
            int unit = own + (at + strip * MATRIX_N) / FLOATS;
            sums[(first + at) / (STRIPS * MATRIX_N)].Store<BY_ROWS>(memory, unit, PITCH_S);
        }
        band_barrier();
        for (int column = member * RUN; column < columns; column += TEAM * RUN)
        {
            float4 low = softmax.results(asfloat(memory[row + column / FLOATS]), normaliser);
            float4 high = softmax.results(asfloat(memory[row + column / FLOATS + 1]), normaliser);
            write_run(batch, query, first + column, spread(low, high));
        }
    }
}
