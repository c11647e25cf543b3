// What a softmax or a normalisation has to know of a part of a row.

struct Statistics
{
    float count;
    float shift; // the largest element, or the mean if there is centring
    // The sum of the elements' exponentials, or of their squares, once they are shifted. A peak's
    // 1 stays out of it, in which it would swallow tiny probabilities.
    float total;

    static Statistics of_none() { return { 0, SOFTMAX != 0 ? -INFINITY : 0.0, 0 }; }
    static Statistics from(float4 fields) { return { fields.x, fields.y, fields.z }; }
    float4 fields() { return float4(count, shift, total, 0); }

    [mutating] void include(Statistics other)
    {
#if SOFTMAX
        bool is_higher = other.shift > shift;
        float low = is_higher ? shift : other.shift, lower = is_higher ? total : other.total;
        shift = is_higher ? other.shift : shift;
        total = is_higher ? other.total : total;
        total += low == -INFINITY ? lower : (1 + lower) * op_exp(low - shift);
#else
        // By Chan's rule, since the mean of the squares less the squared mean cancels badly.
        float gap = other.shift - shift, share = other.count / max(count + other.count, 1);
        total += other.total + gap * share * count * gap;
        shift = count == 0 ? other.shift : shift + gap * share;
#endif
        count += other.count;
    }

    float scale()
    {
#if !SOFTMAX
        return rsqrt(total / count + EPSILON);
#else
        if (abs(shift) == INFINITY) return NOT_A_NUMBER;
        return LOGARITHM != 0 ? op_log1p(total) : 1 / (1 + total);
#endif
    }
};

float mapped(float x, float shift, float scale)
{
    if (SOFTMAX == 0) return (x - shift) * scale;
    return LOGARITHM != 0 ? x - shift - scale : exp(x - shift) * scale;
}
