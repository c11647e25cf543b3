// The softmax of one row of scores, of which a team of threads sees one block at a time. A weight
// is 2 to the power of SCORE_SCALE times its score.

#include "rows/team.slang"

#define GIVES_MEAN 0
#define GIVES_STATISTICS 1
#define GIVES_SUM 2 // its scores come as weights

#define NORMALISED(sum, factor) (ZERO_NAN != 0 && isnan(factor) ? 0.0 : (sum) * (factor))

struct RunningSoftmax
{
    float peak = -INFINITY; // that the weights are relative to
    float total = 0; // this thread's share of the sum of the weights
    float weighted = 0; // and of the weights times their factors, for statistics

    float shift() { return peak == -INFINITY ? 0.0 : peak; } // every key so far may be masked

    // Returns the factor for all that has been added up.
    [mutating] float raise_peak(float to)
    {
        float factor = to == peak ? 1.0 : exp2((peak - to) * SCORE_SCALE);
        peak = to;
        total *= factor;
        if (GIVES == GIVES_STATISTICS) weighted *= factor;
        return factor;
    }

    float peak_with<let N : int>(float scores[N], int thread)
    {
        float largest = peak;
        [unroll] for (int i = 0; i < N; i++) largest = max(largest, scores[i]);
        return team_max(largest, thread);
    }

    // Turns `scores` into weights, and returns what `raise_peak` does.
    [mutating] float absorb<let N : int>(inout float scores[N], int thread)
    {
        if (GIVES == GIVES_SUM) return 1;
        float factor = raise_peak(peak_with(scores, thread));
        [unroll] for (int i = 0; i < N; i++)
        {
            scores[i] = exp2((scores[i] - shift()) * SCORE_SCALE);
            total += scores[i];
        }
        return factor;
    }

    // The factor that normalises the row, once it has been absorbed whole.
    [mutating] float normaliser(int thread)
    {
        if (GIVES == GIVES_SUM) return 1;
        float sum = team_sum(total, thread);
        if (GIVES == GIVES_STATISTICS)
        {
            if (sum == 0) sum = 1;
            weighted = team_sum(weighted, thread) / sum;
            return log(sum);
        }
        if (sum == 0) return ZERO_MASKED != 0 || KEYS == 0 ? 0.0 : NOT_A_NUMBER;
        return 1 / sum;
    }

    // Four of a row's results, from a column that is a multiple of four.
    float4 results(float4 sums, float normaliser)
    {
        if (GIVES == GIVES_STATISTICS) return float4(shift(), normaliser, weighted, 0);
        return NORMALISED(sums, normaliser);
    }
};
