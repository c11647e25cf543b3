// A team of threads scans each part of a row, in turns of RUN items a thread. Where rows have
// several parts, a pass with ONLY_TOTALS comes first, so that each knows what lies before it.
//
// An item has WIDTH elements. With ACROSS, they belong to as many rows, and else all to one.

static const int ROWS = ACROSS != 0 ? WIDTH : 1;
static const uint TEAMS = THREADS / TEAM, SPACING = ACROSS != 0 ? TEAMS : 1;

#if TEAM > 1
groupshared NUMBER partials[ROWS][THREADS];
#endif

struct Member
{
    int thread, number;
    NUMBER own[ROWS]; // the totals of what it has taken in this turn
    NUMBER carry[ROWS]; // the totals of all before this turn

    [mutating] void begin_turn()
    {
        [unroll] for (int row = 0; row < ROWS; row++) own[row] = IDENTITY;
    }

    // Replace `own` with the totals of all before this thread's items, and advance `carry`.
    [mutating] void end_turn()
    {
#if TEAM > 1
        [ForceUnroll] for (int distance = 1; distance < 4 * TEAM; distance *= 4)
        {
            GroupMemoryBarrierWithGroupSync();
            [unroll] for (int row = 0; row < ROWS; row++) partials[row][thread] = own[row];
            GroupMemoryBarrierWithGroupSync();
            [unroll] for (int back = distance; back < min(4 * distance, TEAM); back += distance)
                if (number >= back)
                    [unroll] for (int row = 0; row < ROWS; row++)
                        own[row] = combine(partials[row][thread - back * SPACING], own[row]);
        }
#endif
        [unroll] for (int row = 0; row < ROWS; row++)
        {
            NUMBER before = carry[row], total = own[row];
#if TEAM > 1
            if (number > 0) before = combine(before, partials[row][thread - SPACING]);
            total = partials[row][thread + (TEAM - 1 - number) * SPACING];
#endif
            own[row] = before;
            carry[row] = combine(carry[row], total);
        }
    }

    // Beyond the end it loads the last item, and leaves that out, since a branch would hold it up.
    [mutating] void take(int output, int item, int end, out NUMBER values[WIDTH])
    {
        load_item(output, min(item, ITEMS - 1), values);
        [unroll] for (int i = 0; i < WIDTH; i++)
        {
            if (item < end) own[i % ROWS] = combine(own[i % ROWS], values[i]);
            values[i] = own[i % ROWS];
        }
    }
};

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS || ITEMS == 0) return;
    Member member;
    member.thread = int(local);
    member.number = int(local / SPACING % TEAM);
    int team = group_number(id) * TEAMS + int(ACROSS != 0 ? local % TEAMS : local / TEAM);
    int output = team % OUTPUTS, part = min(team / OUTPUTS, PARTS - 1);
    int start = part * SHARE, end = team < OUTPUTS * PARTS ? min(start + SHARE, ITEMS) : 0;
    [unroll] for (int row = 0; row < ROWS; row++) member.carry[row] = IDENTITY;
    member.begin_turn();

#if defined(ONLY_TOTALS)
    for (int first = start + member.number; first < end; first += RUN * TEAM)
        [unroll] for (int k = 0; k < RUN; k++)
        {
            NUMBER values[WIDTH];
            member.take(output, first + k * TEAM, end, values);
        }
    member.end_turn();
    if (member.number == 0 && team < OUTPUTS * PARTS)
        [unroll] for (int row = 0; row < ROWS; row++)
            store_total(part, output * ROWS + row, member.carry[row]);
#else
#if IN_PARTS
    for (int earlier = member.number; earlier < part; earlier += TEAM)
        [unroll] for (int row = 0; row < ROWS; row++)
            member.own[row] = combine(member.own[row], load_total(earlier, output * ROWS + row));
    member.end_turn();
#endif
    for (int done = 0; done < SHARE; done += RUN * TEAM)
    {
        int first = start + done + member.number * RUN;
        NUMBER values[RUN][WIDTH];
        member.begin_turn();
        [unroll] for (int k = 0; k < RUN; k++) member.take(output, first + k, end, values[k]);
        member.end_turn();
        [unroll] for (int k = 0; k < RUN; k++)
        {
            [unroll] for (int i = 0; i < WIDTH; i++)
                values[k][i] = combine(member.own[i % ROWS], values[k][i]);
            if (first + k < end) store_item(output, first + k, values[k]);
        }
    }
#endif
}
