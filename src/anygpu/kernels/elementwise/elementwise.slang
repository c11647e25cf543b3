// One thread for each run of elements. The generated `compute` does all the work.

void work(uint3 id, uint local)
{
    uint item = uint(group_number(id)) * THREADS + local;
    if (item < uint(ITEMS)) compute(int(item));
}
