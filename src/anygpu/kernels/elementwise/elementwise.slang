// One thread for each run of elements. The generated `compute` does all the work.

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void run(uint3 id: SV_GroupID, uint local: SV_GroupIndex)
{
    uint item = uint(group_number(id)) * THREADS + local;
    if (item < uint(ITEMS)) compute(int(item));
}
