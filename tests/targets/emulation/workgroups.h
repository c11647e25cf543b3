// Runs a grid on one processor thread. A workgroup's threads take turns, from barrier to barrier.

#include <ucontext.h>

namespace emulation
{
enum Fault { NONE, OUT_OF_BOUNDS, DEADLOCK };
constexpr int MOST_THREADS = 1024, WARP = 32, STACK = 1 << 17;

struct Binding { char* data; size_t size; };
struct Meeting { int arrived, round; };

static uint3 group, size, local;
static Fault fault;
static Binding* bindings; // the first is the block of parameters
static int current, running, progress;
static bool finished[MOST_THREADS];
static Meeting whole, warps[MOST_THREADS / WARP];
static ucontext_t scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];

static void call_kernel();

static void meet(Meeting& meeting, const int& expected)
{
    int round = meeting.round;
    meeting.arrived++, progress++;
    while (meeting.round == round)
        if (meeting.arrived == expected) meeting = { 0, round + 1 }, progress++;
        else swapcontext(&threads[current], &scheduler);
}

static void barrier() { meet(whole, running); }

// A lane that stays away leaves the others waiting for ever.
template <class T> T shuffle(T x, int distance)
{
    static T offered[MOST_THREADS];
    offered[current] = x;
    meet(warps[current / WARP], WARP);
    x = offered[current ^ distance];
    meet(warps[current / WARP], WARP);
    return x;
}

static void start_thread()
{
    call_kernel();
    finished[current] = true;
    running--, progress++;
}

static void select_thread(int i)
{
    current = i;
    local = uint3(i % size.x, i / size.x % size.y, i / size.x / size.y);
}

static void run_workgroup(bool waits)
{
    int count = running = size.x * size.y * size.z;
    whole = {};
    for (int i = 0; i < count; i++)
    {
        select_thread(i);
        if (!waits)
        {
            call_kernel();
            continue;
        }
        finished[i] = false;
        warps[i / WARP] = {};
        if (!threads[i].uc_link) getcontext(&threads[i]);
        threads[i].uc_stack = { stacks[i], 0, STACK };
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], start_thread, 0);
    }
    while (waits && running && !fault)
    {
        progress = 0;
        for (int i = 0; i < count; i++)
            if (!finished[i]) select_thread(i), swapcontext(&scheduler, &threads[i]);
        if (!progress) fault = DEADLOCK;
    }
}

extern "C" Fault dispatch(uint* grid, uint* shape, Binding* given, bool waits)
{
    size = uint3(shape[0], shape[1], shape[2]), bindings = given, fault = NONE;
    for (group.z = 0; group.z < grid[2]; group.z++)
        for (group.y = 0; group.y < grid[1]; group.y++)
            for (group.x = 0; group.x < grid[0] && !fault; group.x++) run_workgroup(waits);
    return fault;
}
} // namespace emulation
