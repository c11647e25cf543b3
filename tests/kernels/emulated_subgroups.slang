// Subgroups of SUBGROUP threads, through shared memory. Their threads are not consecutive in the
// workgroup, which no API promises either.

static int this_thread; // only the entry point knows which it is
#define thread_number(local) \
    (this_thread = int(local % (THREADS / SUBGROUP) * SUBGROUP + local / (THREADS / SUBGROUP)))

groupshared float exchanged[THREADS];

float emulated_exchange(float x, int distance)
{
    GroupMemoryBarrierWithGroupSync();
    exchanged[this_thread] = x;
    GroupMemoryBarrierWithGroupSync();
    return distance < SUBGROUP ? exchanged[this_thread ^ distance] : NOT_A_NUMBER;
}

#undef exchange
#define exchange emulated_exchange
#define GroupMemoryBarrierWithWaveSync GroupMemoryBarrierWithGroupSync
