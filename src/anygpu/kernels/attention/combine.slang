// Combines the parts that split.slang has left, with a thread for each element of the result.

void compute(int item)
{
    int row = int(uint(item) / uint(COLUMNS)), column = item - row * COLUMNS;
    int head = int(uint(row) / uint(QUERIES)), query = row - head * QUERIES;
    LoadedEpilogue epilogue = load_epilogue(head, 0, query, column);

    float sums[SPLITS], peaks[SPLITS], totals[SPLITS];
    [unroll] for (int split = 0; split < SPLITS; split++)
    {
        sums[split] = load_part(row * SPLITS + split, column);
        peaks[split] = load_part(row * SPLITS + split, COLUMNS);
        totals[split] = load_part(row * SPLITS + split, COLUMNS + 1);
    }

    float peak = -INFINITY, sum = 0, total = 0;
    [unroll] for (int split = 0; split < SPLITS; split++) peak = max(peak, peaks[split]);
    float shift = peak == -INFINITY ? 0.0 : peak; // every key is masked
    [unroll] for (int split = 0; split < SPLITS; split++)
    {
        float factor = exp(peaks[split] - shift);
        sum += factor * sums[split];
        total += factor * totals[split];
    }

    float masked = ZERO_MASKED != 0 || KEYS == 0 ? 0.0 : NOT_A_NUMBER;
    bool is_void = ZERO_NAN != 0 && isnan(total);
    float results[1] = { total == 0 ? masked : is_void ? 0.0 : sum / total };
    use_epilogue(epilogue, head, 0, query, column, results);
}

#include "elementwise/elementwise.slang"
