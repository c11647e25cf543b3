// Portable flash attention. A workgroup takes a block of queries through all the keys, and a
// team of threads shares ROWS of those queries: each member scores four keys of a block, and
// sums every TEAM-th run of the values.
//
// Shared memory holds DEPTH of a head's columns at a time. Where that is not all of them, the
// queries pass through it again for each block of keys.

#include "attention/running.slang"
#include "attention/query_block.slang"

#define RUN 4
static const int TEAMS = THREADS / TEAM;
static const int ROWS = BLOCK_QUERIES / TEAMS;
static const int VALUE_RUNS = (VALUE_DEPTH / RUN + TEAM - 1) / TEAM;

static const int PITCH_Q = DEPTH / RUN + 1;
static const int PITCH_KV = (DEPTH > VALUE_DEPTH ? DEPTH : VALUE_DEPTH) / RUN + 1;
groupshared float4 queries[BLOCK_QUERIES * PITCH_Q];
groupshared float4 tile[BLOCK_KEYS * PITCH_KV]; // of the keys, and then of the values
groupshared float4 weights[BLOCK_QUERIES * (TEAM + 1)];

// Copies `lines` lines from `first` on into `copy`, each to the line that `place` gives.
#define COPY_TILE(copy, pitch, place, load, first, lines, depth, chunk)                \
    UNROLL_IF_ROOMY for (int turn = 0; turn < lines * (depth / RUN); turn += THREADS)  \
    {                                                                                  \
        uint n = min(uint(turn + thread), lines * (depth / RUN) - 1);                  \
        int line = int(n / (depth / RUN)), run = int(n % (depth / RUN));               \
        float4 loaded = load(batch, first + line, chunk, run).get();                   \
        if (lines * (depth / RUN) % THREADS == 0 || turn + thread == n)                \
            copy[place(line) * pitch + run] = loaded;                                  \
    }

// Key 4·member + i lies in line TEAM·i + member, so that a team reads from different banks.
int line_of(int key) { return key % RUN * TEAM + key / RUN; }

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local);
    int member = thread % TEAM, team = thread / TEAM;
    QueryBlock block = QueryBlock(group_number(id), thread);
    int batch = block.batch, first_query = block.first_query;

#if CHUNKS == 1
    COPY_TILE(queries, PITCH_Q, int, load_q, first_query, BLOCK_QUERIES, DEPTH, 0)
#endif

    RunningSoftmax softmax[ROWS];
    float4 sums[ROWS][VALUE_CHUNKS * VALUE_RUNS] = {};
    [unroll] for (int r = 0; r < ROWS; r++) softmax[r] = RunningSoftmax();

    for (int first_key = block.visited.x; first_key < block.visited.y; first_key += BLOCK_KEYS)
    {
        float scores[ROWS][RUN] = {}, firsts[ROWS][RUN] = {};
        for (int chunk = 0; chunk < CHUNKS; chunk++)
        {
            GroupMemoryBarrierWithGroupSync();
#if CHUNKS > 1
            COPY_TILE(queries, PITCH_Q, int, load_q, first_query, BLOCK_QUERIES, DEPTH, chunk)
#endif
            COPY_TILE(tile, PITCH_KV, line_of, load_k, first_key, BLOCK_KEYS, DEPTH, chunk)
            GroupMemoryBarrierWithGroupSync();

            UNROLL_IF_ROOMY for (int d = 0; d < DEPTH / RUN; d++)
            {
                if (SECOND_DEPTH != 0 && chunk * DEPTH + d * RUN == SECOND_DEPTH)
                {
                    firsts = scores;
                    scores = {};
                }
                [unroll] for (int i = 0; i < RUN; i++)
                {
                    float4 k = tile[(i * TEAM + member) * PITCH_KV + d];
                    [unroll] for (int r = 0; r < ROWS; r++)
                    {
                        float4 q = queries[(r * TEAMS + team) * PITCH_Q + d];
                        [unroll] for (int j = 0; j < RUN; j++) scores[r][i] += q[j] * k[j];
                    }
                }
            }
        }

        [unroll] for (int r = 0; r < ROWS; r++)
        {
            int line = r * TEAMS + team;
            float row[RUN] = scores[r];
            if (SECOND_DEPTH != 0) row = firsts[r];
            finish_scores(block, line, first_key, member * RUN, row, scores[r]);
            float factor = absorb(softmax[r], row, scores[r], thread);
            weights[line * (TEAM + 1) + member] = float4(row[0], row[1], row[2], row[3]);
            [unroll] for (int j = 0; j < VALUE_CHUNKS * VALUE_RUNS; j++) sums[r][j] *= factor;
        }

        [unroll] for (int chunk = 0; chunk < VALUE_CHUNKS; chunk++)
        {
            GroupMemoryBarrierWithGroupSync();
            COPY_TILE(tile, PITCH_KV, int, load_v, first_key, BLOCK_KEYS, VALUE_DEPTH, chunk)
            GroupMemoryBarrierWithGroupSync();

            UNROLL_IF_ROOMY for (int keys = 0; keys < TEAM; keys++)
            {
                float4 own[ROWS];
                [unroll] for (int r = 0; r < ROWS; r++)
                    own[r] = weights[(r * TEAMS + team) * (TEAM + 1) + keys];
                [unroll] for (int n = 0; n < VALUE_RUNS * RUN; n++)
                {
                    int j = n / RUN, run = min(j * TEAM + member, VALUE_DEPTH / RUN - 1);
                    float4 v = tile[(keys * RUN + n % RUN) * PITCH_KV + run];
                    [unroll] for (int r = 0; r < ROWS; r++)
                        sums[r][chunk * VALUE_RUNS + j] += own[r][n % RUN] * v;
                }
            }
        }
    }

    [unroll] for (int r = 0; r < ROWS; r++)
    {
        float normaliser = softmax[r].normaliser(thread);
        [unroll] for (int j = 0; j < VALUE_CHUNKS * VALUE_RUNS; j++)
        {
            int query = first_query + r * TEAMS + team, column = (j * TEAM + member) * RUN;
            write_run(batch, query, column, spread(softmax[r].results(sums[r][j], normaliser)));
        }
    }
}
