// TEAM threads walk the trees of one group for one row, and combine WIDTH columns of their leaves.
// Neighbouring threads have neighbouring rows, so that they read the same tree.
//
// Threads with nothing to do repeat another's work, and indices are clamped, because lavapipe loads
// from addresses that a subgroup shares even where none of its threads is active.

// By their bits, since a device may take subnormal numbers for zero.
int compare(float number, float threshold)
{
    int a = asint(number) & 0x7FFFFFFF, b = asint(threshold) & 0x7FFFFFFF;
    if (a > asint(INFINITY)) return MISSING;
    a = asint(number) < 0 ? -a : a;
    b = asint(threshold) < 0 ? -b : b;
    return a < b ? LESS : a > b ? GREATER : EQUAL;
}

#if USES_DOUBLE
int compare(double number, double threshold)
{
    if (isnan(number)) return MISSING;
    return number < threshold ? LESS : number > threshold ? GREATER : EQUAL;
}
#endif

int leaf_reached(int row, int at)
{
    do
    {
        int fields[4];
        load_branch(max(at, 0), fields);
        int outcome = compare(load_feature(row, fields[0]), load_threshold(0, max(at, 0)));
        at = at < 0 ? at : (fields[1] & outcome) != 0 ? fields[2] : fields[3];
    } while (at >= 0);
    return max(~at, 0);
}

// A sum so far, as multiples of QUANTUM, which add up exactly in any order, and what is left over.
// The usual compensated sum would not do: compilers simplify its correction to zero.
typealias Partial = vector<NUMBER, 2>;

#ifdef SUM
static const float IDENTITY = 0;
Partial partial(NUMBER weight)
{
    NUMBER whole = trunc(weight * PER_QUANTUM) * QUANTUM;
    return Partial(whole, abs(weight) < INFINITY ? weight - whole : 0);
}
Partial combine(Partial a, Partial b) { return a + b; }
#else
Partial partial(NUMBER weight) { return Partial(weight, 0); }
#ifdef MIN
static const float IDENTITY = INFINITY;
Partial combine(Partial a, Partial b) { return Partial(op_minimum(a.x, b.x), 0); }
#else
static const float IDENTITY = -INFINITY;
Partial combine(Partial a, Partial b) { return Partial(op_maximum(a.x, b.x), 0); }
#endif
#endif

groupshared Partial partials[THREADS];

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int teams = THREADS / TEAM, member = int(local) / teams;
    int item = group_number(id) * teams + int(local) % teams;
    int row = item % max(ROWS, 1), tile = item / max(ROWS, 1);
    int group = min(tile / TILES, TREE_GROUPS - 1), first = tile % TILES * WIDTH;
    bool inside = tile < TREE_GROUPS * TILES;

    Partial own[WIDTH];
    [unroll] for (int i = 0; i < WIDTH; i++) own[i] = Partial(IDENTITY, 0);
    for (int start = 0; start < TREES; start += TEAM)
    {
        int leaf = leaf_reached(row, load_root(group, min(start + member, TREES - 1)));
        [unroll] for (int i = 0; i < WIDTH; i++)
        {
            NUMBER weight = load_leaf(leaf, min(first + i, COLUMNS - 1));
            own[i] = combine(own[i], partial(start + member < TREES ? weight : IDENTITY));
        }
    }

    for (int i = 0; i < WIDTH; i++)
    {
        Partial total = own[i];
        for (int half_team = TEAM / 2; half_team > 0; half_team /= 2)
        {
            // TEAM is never 2, so no round writes what the one before reads: one barrier is enough.
            if (member >= half_team && member < 2 * half_team) partials[local] = total;
            GroupMemoryBarrierWithGroupSync();
            if (member < half_team) total = combine(total, partials[local + half_team * teams]);
        }
        if (inside && member == 0 && first + i < COLUMNS)
            store_result(row * TREE_GROUPS + group, first + i, total.x + total.y);
    }
}
