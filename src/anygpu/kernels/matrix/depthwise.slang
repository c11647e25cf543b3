// A depthwise convolution. A thread computes a run of channels at COUNT neighbouring positions of a
// line, whose windows overlap, so that it loads each input once for a row of the kernel.
//
// Generated: `load_input`, `load_weights`, and the epilogue of a matrix of positions by channels.

static const int REACH = (COUNT - 1) * STRIDE + TAPS;

void compute(int item)
{
    uint block = uint(item) / uint(RUNS), line = block / uint(BLOCKS);
    int run = item - int(block) * RUNS, first = (int(block) - int(line) * BLOCKS) * COUNT;

    float sums[COUNT][WIDTH] = {};
    UNROLL_ROWS for (int row = 0; row < KERNEL_ROWS; row++)
    {
        float weights[TAPS][WIDTH];
        [unroll] for (int tap = 0; tap < TAPS; tap++) load_weights(row, tap, run, weights[tap]);
        [unroll] for (int at = 0; at < REACH; at++)
        {
            float values[WIDTH];
            int column = first * STRIDE + at;
            if (RAGGED != 0) column = min(column, LAST_COLUMN);
            load_input(int(line), row, column, run, values);
            [unroll] for (int i = 0; i < COUNT; i++)
            {
                int tap = at - i * STRIDE;
                if (tap >= 0 && tap < TAPS)
                    [unroll] for (int j = 0; j < WIDTH; j++)
                        sums[i][j] += values[j] * weights[tap][j];
            }
        }
    }

    Finished finished[COUNT];
    [unroll] for (int i = 0; i < COUNT; i++)
        finished[i] = finish_run(int(line), first + i, run * WIDTH, sums[i]);
    [unroll] for (int i = 0; i < COUNT; i++)
        store_run(int(line), first + i, run * WIDTH, finished[i]);
}

#include "elementwise/elementwise.slang"
