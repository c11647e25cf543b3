// The entry point of every built-in kernel, whose template defines `work`.

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void run(uint3 id: SV_GroupID, uint local: SV_GroupIndex)
{
    work(id, local);
    LAST_STATEMENT
}
