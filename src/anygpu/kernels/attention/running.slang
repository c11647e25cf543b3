// The softmax of one row of scores, of which a team of threads sees one block at a time.

#include "rows/team.slang"

#define NORMALISED(sum, factor) (ZERO_NAN != 0 && isnan(factor) ? 0.0 : (sum) * (factor))

struct RunningSoftmax
{
    float peak = -INFINITY;
    float total = 0; // this thread's share of the sum of the weights

    // Turns `scores` into weights. Returns the factor for all that earlier blocks have added up.
    [mutating] float absorb<let N : int>(inout float scores[N], int thread)
    {
        float largest = peak;
        [unroll] for (int i = 0; i < N; i++) largest = max(largest, scores[i]);
        largest = team_max(largest, thread);
        float shift = largest == -INFINITY ? 0.0 : largest; // every key so far is masked
        float factor = exp(peak - shift);
        peak = largest;
        total *= factor;
        [unroll] for (int i = 0; i < N; i++)
        {
            scores[i] = exp(scores[i] - shift);
            total += scores[i];
        }
        return factor;
    }

    // The factor that normalises the row, once it has been absorbed whole.
    float normaliser(int thread)
    {
        float sum = team_sum(total, thread);
        if (sum == 0) return ZERO_MASKED != 0 || KEYS == 0 ? 0.0 : NOT_A_NUMBER;
        return 1 / sum;
    }
};
