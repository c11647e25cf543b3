// A team of threads combines the statistics that spread.slang has left of the parts of a row.

#include "rows/statistics.slang"
#include "rows/team.slang"

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local), member = thread % TEAM;
    int row = group_number(id) * (THREADS / TEAM) + thread / TEAM;

    Statistics own = Statistics.of_none();
    for (int entry = member; entry < ENTRIES && row < ROWS; entry += TEAM)
    {
        float4 fields;
        load_statistics(row * ENTRIES + entry, fields);
        own.include(Statistics.from(fields));
    }

    Statistics all;
    all.count = team_sum(own.count, thread);
#if SOFTMAX
    all.shift = team_max(own.shift, thread);
    bool is_peak = own.shift == all.shift;
    float rest = is_peak ? own.total : (1 + own.total) * exp(own.shift - all.shift);
    all.total = team_sum(rest, thread) + (team_sum(is_peak ? 1.0 : 0.0, thread) - 1);
#else
    // Around one member's mean, so that equal elements have exactly their own.
    float anchor = team_sum(member == 0 ? own.shift : 0.0, thread);
    all.shift = anchor + team_sum((own.shift - anchor) * (own.count / all.count), thread);
    float gap = own.shift - all.shift;
    all.total = team_sum(own.total + own.count * gap * gap, thread);
#endif
    if (member == 0 && row < ROWS) store_statistics(row, all.fields());
}
