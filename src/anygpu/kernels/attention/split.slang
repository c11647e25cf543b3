// Attention for one query of HEADS heads that share their keys and values. A workgroup takes one
// split of the keys and one strip of the values' columns.
//
// A block of keys goes through three phases, each with its own division of the threads:
//
//   score:  LANES neighbours share a key, and each multiplies one run of it by every head's query
//   weigh:  a team takes a head, and each member turns the runs' products of a key into its weight
//   mix:    VALUE_LANES neighbours share a value, and each adds one run of it to every head's sum
//
// Keys and values go straight into registers. As soon as a phase has used its own, it starts the
// loads for the next block.

#include "attention/running.slang"

static const int KEYS_A_TURN = THREADS / LANES;
static const int VALUES_A_TURN = THREADS / VALUE_LANES;
static const int KEY_TURNS = (BLOCK_KEYS + KEYS_A_TURN - 1) / KEYS_A_TURN;
static const int WEIGHT_TURNS = (BLOCK_KEYS + TEAM - 1) / TEAM;
static const int VALUE_TURNS = (BLOCK_KEYS + VALUES_A_TURN - 1) / VALUES_A_TURN;

static const int SHUFFLED_VALUES = SUBGROUP > VALUE_LANES ? SUBGROUP / VALUE_LANES : 1;
static const int PARTS = VALUES_A_TURN / SHUFFLED_VALUES;

groupshared float products[HEADS][LANES][BLOCK_KEYS + 4];
groupshared float weights[HEADS][BLOCK_KEYS];
groupshared float factors[HEADS];
groupshared float normalisers[HEADS];
groupshared float partials[PARTS][HEADS][VALUE_RUN][VALUE_LANES];

#define FOR_EACH_KEY(own, turns, stride) \
    [unroll] for (int turn = 0, key = own; turn < turns; turn++, key += stride) if (key < count)
#define FOR_EACH_SUM                                     \
    [unroll] for (int head = 0; head < HEADS; head++)    \
        [unroll] for (int i = 0; i < VALUE_RUN; i++)

struct Worker
{
    int group, query, thread, end;
    int key_slice, key_run, own_head, member, value_slice, value_run;

    LoadedK keys[KEY_TURNS];
    LoadedSteps steps[WEIGHT_TURNS];
    LoadedV values[VALUE_TURNS];
    float q[HEADS][RUN];
    float sums[HEADS][VALUE_RUN];
    RunningSoftmax softmax;

    int keys_from(int first) { return min(end - first, BLOCK_KEYS); }

    [mutating] void fetch_keys(int first)
    {
        int count = keys_from(first);
        FOR_EACH_KEY(key_slice, KEY_TURNS, KEYS_A_TURN)
            keys[turn] = load_k(group, 0, first + key, key_run);
    }

    [mutating] void fetch_steps(int first)
    {
        int head = min(own_head, HEADS - 1), key = first + member;
        [unroll] for (int turn = 0; turn < WEIGHT_TURNS; turn++)
            steps[turn] = load_steps(group, head, query, min(key + turn * TEAM, end - 1));
    }

    [mutating] void fetch_values(int first)
    {
        int count = keys_from(first);
        FOR_EACH_KEY(value_slice, VALUE_TURNS, VALUES_A_TURN)
            values[turn] = load_v(group, 0, first + key, value_run);
    }

    void score(int first)
    {
        int count = keys_from(first);
        FOR_EACH_KEY(key_slice, KEY_TURNS, KEYS_A_TURN)
        {
            float k[RUN];
            use_k(keys[turn], group, 0, first + key, key_run, k);
            [unroll] for (int head = 0; head < HEADS; head++)
            {
                float product = 0;
                [unroll] for (int i = 0; i < RUN; i++) product += q[head][i] * k[i];
                products[head][key_run][key] = product;
            }
        }
    }

    [mutating] void weigh(int first)
    {
        int count = own_head < HEADS ? keys_from(first) : 0;
        float scores[WEIGHT_TURNS];
        [unroll] for (int turn = 0; turn < WEIGHT_TURNS; turn++) scores[turn] = -INFINITY;
        FOR_EACH_KEY(member, WEIGHT_TURNS, TEAM)
        {
            float score = 0;
            UNROLL_FOR_SPEED for (int i = 0; i < LANES; i++) score += products[own_head][i][key];
            use_steps(steps[turn], group, own_head, query, first + key, score);
            scores[turn] = score;
        }
        float factor = softmax.absorb(scores, thread);
        FOR_EACH_KEY(member, WEIGHT_TURNS, TEAM) weights[own_head][key] = scores[turn];
        if (member == 0 && own_head < HEADS) factors[own_head] = factor;
    }

    [mutating] void mix(int first)
    {
        int count = keys_from(first);
        FOR_EACH_SUM sums[head][i] *= factors[head];
        FOR_EACH_KEY(value_slice, VALUE_TURNS, VALUES_A_TURN)
        {
            float v[VALUE_RUN];
            use_v(values[turn], group, 0, first + key, value_run, v);
            FOR_EACH_SUM sums[head][i] += weights[head][key] * v[i];
        }
    }

    // Adds up the sums of each subgroup, and leaves the rest to shared memory.
    [mutating] void share(int lane)
    {
#if SUBGROUP
        [unroll] for (int distance = SUBGROUP / 2; distance >= VALUE_LANES; distance /= 2)
            FOR_EACH_SUM sums[head][i] += exchange(sums[head][i], distance);
#endif
        if (uint(value_slice) % SHUFFLED_VALUES == 0)
            FOR_EACH_SUM partials[uint(value_slice) / SHUFFLED_VALUES][head][i][lane] =
                sums[head][i];
    }
};

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    uint thread = uint(thread_number(local)), number = uint(group_number(id));
    uint row = number / STRIPS / SPLITS;
    int split = int(number / STRIPS % SPLITS), first = split * SPLIT_KEYS;
    int lane = int(thread % VALUE_LANES), run = int(number % STRIPS) * VALUE_LANES + lane;

    Worker worker;
    worker.thread = int(thread);
    worker.group = int(row / uint(QUERIES));
    worker.query = int(row) - worker.group * QUERIES;
    worker.end = min(first + SPLIT_KEYS, KEYS);
    worker.key_slice = thread < KEYS_A_TURN * LANES ? int(thread / LANES) : BLOCK_KEYS;
    worker.key_run = int(thread % LANES);
    worker.own_head = int(thread / TEAM);
    worker.member = int(thread % TEAM);
    worker.value_slice = int(thread / VALUE_LANES);
    worker.value_run = min(run, COLUMNS / VALUE_RUN - 1);
    worker.softmax = RunningSoftmax();
    FOR_EACH_SUM worker.sums[head][i] = 0;
    int group = worker.group, query = worker.query;

    LoadedQ q[HEADS];
    [unroll] for (int head = 0; head < HEADS; head++)
        q[head] = load_q(group, head, query, worker.key_run);
    worker.fetch_keys(first);
    if (first < worker.end) worker.fetch_steps(first);
    worker.fetch_values(first);
    [unroll] for (int head = 0; head < HEADS; head++)
        use_q(q[head], group, head, query, worker.key_run, worker.q[head]);

    for (; first < worker.end; first += BLOCK_KEYS)
    {
        bool more = first + BLOCK_KEYS < worker.end;
        worker.score(first);
        if (more) worker.fetch_keys(first + BLOCK_KEYS);
        GroupMemoryBarrierWithGroupSync();
        worker.weigh(first);
        if (more) worker.fetch_steps(first + BLOCK_KEYS);
        GroupMemoryBarrierWithGroupSync();
        worker.mix(first);
        if (more) worker.fetch_values(first + BLOCK_KEYS);
    }

    bool leads = worker.member == 0 && worker.own_head < HEADS;
#if SPLITS == 1
    float normaliser = worker.softmax.normaliser(int(thread));
    if (leads) normalisers[worker.own_head] = normaliser;
#else
#define PART_OF(head) (((group * HEADS + head) * QUERIES + query) * SPLITS + split)
    float total = team_sum(worker.softmax.total, int(thread));
    if (leads)
    {
        store_part(PART_OF(worker.own_head), COLUMNS, worker.softmax.peak);
        store_part(PART_OF(worker.own_head), COLUMNS + 1, total);
    }
#endif
    worker.share(lane);
    GroupMemoryBarrierWithGroupSync();

    int head = worker.value_slice;
    if (head >= HEADS || run != worker.value_run) return;
    float results[VALUE_RUN] = {};
    UNROLL_FOR_SPEED for (int part = 0; part < PARTS; part++)
        [unroll] for (int i = 0; i < VALUE_RUN; i++) results[i] += partials[part][head][i][lane];
#if SPLITS == 1
    [unroll] for (int i = 0; i < VALUE_RUN; i++)
        results[i] = NORMALISED(results[i], normalisers[head]);
    use_epilogue(load_epilogue(group, head, query, run), group, head, query, run, results);
#else
    [unroll] for (int i = 0; i < VALUE_RUN; i++)
        store_part(PART_OF(head), run * VALUE_RUN + i, results[i]);
#endif
}
