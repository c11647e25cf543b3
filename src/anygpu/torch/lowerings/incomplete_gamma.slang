// The sums in the incomplete gamma functions, each taken until it has converged (DLMF 8.7, 8.9).

StructuredBuffer<float> shapes;
StructuredBuffer<float> points;
RWStructuredBuffer<float> sums;
cbuffer Settings { uint count; uint stride; float small; float large; };

static const int MOST_TERMS = 400;
static const float EPSILON = 3e-8;

// P(a, x) Γ(a + 1) / x^a - 1
float alternating_series(float a, float x)
{
    float power = 1, total = 0;
    for (int k = 1; k <= 14; k++)
    {
        power *= -x / k;
        total += power / (a + k);
    }
    return a * total;
}

// P(a, x) Γ(a + 1) e^x / x^a
float rising_series(float a, float x)
{
    float term = 1, total = 1;
    for (int k = 1; k < MOST_TERMS && term > total * EPSILON; k++)
    {
        term *= x / (a + k);
        total += term;
    }
    return total;
}

// Q(a, x) Γ(a + 1) e^x / x^a, as the sum of the differences between Legendre's convergents.
float continued_fraction(float a, float x)
{
    float below = x - a + 1, ratio = 1 / below, term = ratio, total = term;
    for (int k = 1; k < MOST_TERMS && abs(term) > total * EPSILON; k++)
    {
        float above = k * (a - k) * ratio;
        below += 2;
        ratio = 1 / (below + above);
        term *= -above * ratio;
        total += term;
    }
    return a * total;
}

[numthreads(64, 1, 1)]
void incomplete_gamma(uint3 id : SV_DispatchThreadID)
{
    for (uint i = id.x; i < count; i += stride)
    {
        float a = shapes[i], x = points[i], total = 0;
        if (a < large)
        {
            if (x >= a + 1) total = continued_fraction(a, x);
            else if (a < small) total = alternating_series(a, x);
            else total = rising_series(a, x);
        }
        sums[i] = total;
    }
}
