// Sums and maxima over a team of TEAM consecutive threads. Every member gets the answer, and
// every thread of the workgroup must take part. TEAM divides SUBGROUP, or is a multiple of it.

static const int SHUFFLED = SUBGROUP == 0 ? 1 : (SUBGROUP < TEAM ? SUBGROUP : TEAM);
static const int MOST_SERIAL = 8; // partial results that every member combines for itself

#if TEAM > 1 && TEAM > SUBGROUP
groupshared float team_partials[THREADS / SHUFFLED];
#endif

float team_combine<let LARGEST : bool>(float a, float b) { return LARGEST ? max(a, b) : a + b; }

float team_reduce<let LARGEST : bool>(float x, int thread)
{
#if SUBGROUP
    [unroll] for (int distance = SHUFFLED / 2; distance > 0; distance /= 2)
        x = team_combine<LARGEST>(x, exchange(x, distance));
#endif
#if TEAM > 1 && TEAM > SUBGROUP
    const int parts = TEAM / SHUFFLED;
    int own = thread / SHUFFLED, first = thread / TEAM * parts;
    GroupMemoryBarrierWithGroupSync(); // the last reduction's readers are done
    if (thread % SHUFFLED == 0) team_partials[own] = x;
    GroupMemoryBarrierWithGroupSync();
    int remaining = parts;
    [unroll] for (; remaining > MOST_SERIAL; remaining = (remaining + 1) / 2)
    {
        if (thread % SHUFFLED == 0 && own - first < remaining / 2)
        {
            x = team_combine<LARGEST>(x, team_partials[own + (remaining + 1) / 2]);
            team_partials[own] = x;
        }
        GroupMemoryBarrierWithGroupSync();
    }
    x = team_partials[first];
    // DXC refuses to unroll up to what another loop leaves.
    [unroll] for (int i = 1; i < MOST_SERIAL; i++)
        if (i < remaining) x = team_combine<LARGEST>(x, team_partials[first + i]);
#endif
    return x;
}

float team_sum(float x, int thread) { return team_reduce<false>(x, thread); }
float team_max(float x, int thread) { return team_reduce<true>(x, thread); }
