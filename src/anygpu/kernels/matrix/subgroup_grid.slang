// The place of a thread's subgroup in the grid: (row, column, depth).
int3 subgroup_place(int thread)
{
    uint subgroup = uint(thread) / (THREADS / (SUBGROUPS_M * SUBGROUPS_N * SUBGROUPS_K));
    uint3 place = uint3(subgroup / SUBGROUPS_N, subgroup, subgroup / SUBGROUPS_N / SUBGROUPS_M);
    return int3(place % uint3(SUBGROUPS_M, SUBGROUPS_N, SUBGROUPS_K));
}
