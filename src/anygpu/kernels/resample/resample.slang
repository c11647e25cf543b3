// A thread sums the taps of one pixel, in all its channels.
//
// Generated: `load_first`, `load_weight` and `load` give the operands, and `store` is the epilogue.

void work(uint3 id, uint local)
{
    uint pixel = uint(group_number(id)) * THREADS + local;
    if (pixel >= uint(PIXELS)) return;
    uint line = pixel / uint(COLUMNS);
    int picture = int(line / uint(ROWS));
    int row = int(line) - picture * ROWS, column = int(pixel - line * uint(COLUMNS));

    int along = ACROSS != 0 ? column : row;
    int first = load_first(picture, along);
    float totals[CHANNELS] = {};
    for (int tap = 0; tap < TAPS; tap++)
    {
        float weight = load_weight(picture, along, tap);
        int at = min(first + tap, LAST);
        int y = ACROSS != 0 ? row : at, x = ACROSS != 0 ? at : column;
        [unroll] for (int i = 0; i < CHANNELS; i++)
            totals[i] += weight * load(picture, y, x, i);
    }
    [unroll] for (int i = 0; i < CHANNELS; i++)
    {
        float result[1] = { totals[i] };
        store(picture, row, column, i, result);
    }
}
