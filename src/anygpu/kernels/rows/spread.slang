// A workgroup takes a part of a sheet's lines and a strip of its columns, a run to each thread.
// It finds their statistics or, if it MAPS, applies those of their whole rows.
//
// Generated: `load_source` and `use_source` give a run, `load_epilogue` and `use_epilogue` are the
// epilogue, and `load_statistics` and `store_statistics` move those with a number.

#include "rows/statistics.slang"

static const int DOWN = THREADS / ACROSS;
static const int OWN = WIDTH / SPAN; // statistics of a thread

#if !MAPS && THREADS > ACROSS
groupshared float3 partials[OWN][THREADS / 2];
#endif

struct Worker
{
    int sheet, part, run, down;

    int line(int turn, int i) { return ((part * TURNS + turn) * AT_ONCE + i) * DOWN + down; }

    // Counted through all sheets.
    int first_column() { return (sheet * RUNS + run) * WIDTH; }

    void fetch(int turn, out float values[AT_ONCE][WIDTH])
    {
        LoadedSource loaded[AT_ONCE];
        [unroll] for (int i = 0; i < AT_ONCE; i++)
            loaded[i] = load_source(sheet, min(line(turn, i), LINES - 1), run);
        [unroll] for (int i = 0; i < AT_ONCE; i++)
            use_source(loaded[i], sheet, min(line(turn, i), LINES - 1), run, values[i]);
    }

#if MAPS
    void map()
    {
        float shifts[OWN], scales[OWN];
        [unroll] for (int k = 0; k < OWN; k++)
        {
            float4 fields;
            load_statistics(int(uint(first_column() + k * SPAN) / uint(SHARE)), fields);
            shifts[k] = Statistics.from(fields).shift;
            scales[k] = Statistics.from(fields).scale();
        }
        [loop] for (int turn = 0; turn < TURNS && line(turn, 0) < LINES; turn++)
        {
            float values[AT_ONCE][WIDTH];
            LoadedEpilogue fetched[AT_ONCE];
            [unroll] for (int i = 0; i < AT_ONCE; i++)
                fetched[i] = load_epilogue(sheet, min(line(turn, i), LINES - 1), run);
            fetch(turn, values);
            [unroll] for (int i = 0; i < AT_ONCE; i++)
            {
                [unroll] for (int j = 0; j < WIDTH; j++)
                    values[i][j] = mapped(values[i][j], shifts[j / SPAN], scales[j / SPAN]);
                if (line(turn, i) < LINES)
                    use_epilogue(fetched[i], sheet, line(turn, i), run, values[i]);
            }
        }
    }
#else
    void measure(out Statistics own[OWN])
    {
        float sums[OWN]; // of the elements less the first, which stands in for their mean
        [unroll] for (int k = 0; k < OWN; k++)
        {
            own[k] = Statistics.of_none();
            sums[k] = 0;
        }
        [loop] for (int turn = 0; turn < TURNS && line(turn, 0) < LINES; turn++)
        {
            float values[AT_ONCE][WIDTH];
            fetch(turn, values);
            [unroll] for (int n = 0; n < AT_ONCE * WIDTH; n++)
            {
                int i = n / WIDTH, k = n % WIDTH / SPAN;
                float x = values[i][n % WIDTH];
                bool is_real = line(turn, i) < LINES;
#if SOFTMAX
                own[k].include({ 1, is_real ? x : -INFINITY, isnan(x) ? x : 0.0 });
#else
                if (CENTER != 0 && i == 0 && n % SPAN == 0 && turn == 0) own[k].shift = x;
                float deviation = is_real ? x - own[k].shift : 0.0;
                sums[k] += deviation;
                own[k].total += deviation * deviation;
                if (n % SPAN == 0) own[k].count += is_real ? SPAN : 0;
#endif
            }
        }
        [unroll] for (int k = 0; k < OWN * CENTER; k++)
        {
            float mean = sums[k] / max(own[k].count, 1);
            own[k].shift += mean;
            own[k].total -= mean * sums[k];
        }
    }
#endif
};

void work(uint3 id, uint local)
{
    int group = group_number(id);
    if (group >= GROUPS) return;
    uint outer = uint(group) / uint(STRIPS), sheet = outer / uint(PARTS);
    int run = (group - int(outer) * STRIPS) * ACROSS + int(local % ACROSS);
    int part = int(outer) - int(sheet) * PARTS;
    Worker worker = { int(sheet), part, min(run, RUNS - 1), int(local / ACROSS) };
#if MAPS
    if (run < RUNS) worker.map();
#else
    Statistics own[OWN];
    worker.measure(own);
#if THREADS > ACROSS
    [loop] for (int distance = THREADS / 2; distance >= ACROSS; distance /= 2)
    {
        GroupMemoryBarrierWithGroupSync();
        if (local >= distance && local < 2 * distance)
            [unroll] for (int k = 0; k < OWN; k++)
                partials[k][local - distance] = own[k].fields().xyz;
        GroupMemoryBarrierWithGroupSync();
        if (local < distance)
            [unroll] for (int k = 0; k < OWN; k++)
                own[k].include(Statistics.from(float4(partials[k][local], 0)));
    }
#endif
    if (local < ACROSS && run < RUNS)
        [unroll] for (int k = 0; k < OWN; k++)
        {
            int row = int(uint(worker.first_column()) / SPAN) + k;
            store_statistics(row * PARTS + part, own[k].fields());
        }
#endif
}
