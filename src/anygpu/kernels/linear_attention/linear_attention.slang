// The columns of a head's state evolve apart from each other. A team takes one through all the
// tokens, and each member holds a few runs of its rows.

#include "rows/team.slang"

static const int RUNS = DEPTH / WIDTH;
static const int OWN = (RUNS + TEAM - 1) / TEAM;

#define FOR_EACH_RUN [unroll] for (int own = 0, run = member; own < OWN; own++, run += TEAM)
#define FOR_EACH_ROW \
    FOR_EACH_RUN [unroll] for (int i = 0, row = run * WIDTH; i < WIDTH; i++, row++) if (run < RUNS)

struct Token
{
    float q[OWN][WIDTH], k[OWN][WIDTH], kept[OWN][WIDTH];
    float v, rate;

    __init(int token, int column, int member)
    {
        FOR_EACH_RUN
        {
            load_q(token, min(run, RUNS - 1), q[own]);
            load_k(token, min(run, RUNS - 1), k[own]);
            load_kept(token, min(run, RUNS - 1), kept[own]);
        }
        v = load_v(token, column);
        rate = load_rate(token, 0);
    }
};

void work(uint3 id, uint local)
{
    if (group_number(id) >= GROUPS) return;
    int thread = thread_number(local), member = int(uint(thread) % TEAM);
    int number = group_number(id) * (THREADS / TEAM) + int(uint(thread) / TEAM);
    bool is_real = number < TEAMS; // the others repeat the last, since sums need every thread
    int head = int(uint(min(number, TEAMS - 1)) / uint(COLUMNS));
    int column = min(number, TEAMS - 1) - head * COLUMNS, first = head * ROWS;

    float state[OWN][WIDTH] = {};
    FOR_EACH_ROW state[own][i] = load_state(head * DEPTH + row, column);
    if (STEPS > 0)
    {
        Token next = Token(head * STEPS, column, member);
        [loop] for (int step = 0; step < STEPS; step++)
        {
            Token token = next;
            next = Token(head * STEPS + min(step + 1, STEPS - 1), column, member);
            float held = 0, output = 0, update = token.v;
            FOR_EACH_ROW state[own][i] *= token.kept[own][i];
#if DELTA
            FOR_EACH_ROW held += state[own][i] * token.k[own][i];
            update = token.rate * (update - team_sum(held, thread));
#endif
            FOR_EACH_ROW state[own][i] += token.k[own][i] * update;
            FOR_EACH_ROW output += state[own][i] * token.q[own][i];
            output = team_sum(output, thread);
            if (is_real && member == 0) store_result(first + step, column, output);
#if EVERY
            int start = first + STEPS + (step + 1) * DEPTH;
            if (is_real) FOR_EACH_ROW store_result(start + row, column, state[own][i]);
#endif
        }
    }
    if (is_real) FOR_EACH_ROW store_result(first + STEPS + row, column, state[own][i]);
}
