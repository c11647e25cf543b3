// Coordinate descent on p'Qp, as ops/coupling.py defines it. `pulls` is Qp.

// The probability that class i beats another class j.
float wins(int row, int i, int j)
{
    int low = min(i, j), high = max(i, j);
    float first = load_pair(row, low * (2 * CLASSES - low - 3) / 2 + high - 1);
    return i < j ? first : 1 - first;
}

float off_diagonal(int row, int i, int j) { return -wins(row, i, j) * wins(row, j, i); }

void compute(int row)
{
    float p[CLASSES], pulls[CLASSES], diagonal[CLASSES], level = 0;
    for (int i = 0; i < CLASSES; i++)
    {
        float squares = 0, others = 0;
        for (int j = 0; j < CLASSES; j++)
        {
            if (j == i) continue;
            squares += wins(row, j, i) * wins(row, j, i);
            others += off_diagonal(row, i, j);
        }
        p[i] = 1.0 / CLASSES;
        diagonal[i] = squares;
        pulls[i] = (squares + others) / CLASSES;
        level += p[i] * pulls[i];
    }

    for (int sweep = 0; sweep < SWEEPS; sweep++)
    {
        float steepest = 0;
        for (int i = 0; i < CLASSES; i++) steepest = op_maximum(steepest, abs(pulls[i] - level));
        if (steepest < TOLERANCE / CLASSES) break;
        for (int i = 0; i < CLASSES; i++)
        {
            float step = (level - pulls[i]) / diagonal[i], scale = op_divide(1.0, 1 + step);
            p[i] += step;
            level = 0;
            for (int j = 0; j < CLASSES; j++)
            {
                float q = j == i ? diagonal[i] : off_diagonal(row, i, j);
                p[j] *= scale;
                pulls[j] = (pulls[j] + step * q) * scale;
                level += p[j] * pulls[j];
            }
        }
    }
    for (int i = 0; i < CLASSES; i++) store_result(row, i, p[i]);
}

#include "elementwise/elementwise.slang"
