// Polynomials with a recurrence of three terms, whose coefficients are linear in the degree.

StructuredBuffer<float> points;
StructuredBuffer<float> degrees;
RWStructuredBuffer<float> values;
cbuffer Settings
{
    uint count;
    uint stride;
    float most;
    float first_slope;
    float first_shift;
    float slope;
    float slope_rise;
    float shift;
    float shift_rise;
    float drag;
    float drag_rise;
    float divisor_rise;
};

// GPUs multiply by a reciprocal, whose error would grow where the values are exactly 1.
float quotient(float a, float b)
{
    float rough = a / b;
    return isfinite(rough) ? rough + fma(-rough, b, a) / b : rough;
}

[numthreads(64, 1, 1)]
void orthogonal_polynomials(uint3 id : SV_DispatchThreadID)
{
    for (uint i = id.x; i < count; i += stride)
    {
        float x = points[i], degree = degrees[i];
        float previous = 1, current = first_slope * x + first_shift;
        for (float k = 1; k + 1 <= degree && k < most; k++)
        {
            float factor = (slope + slope_rise * k) * x + (shift + shift_rise * k);
            float next = factor * current - (drag + drag_rise * k) * previous;
            previous = current;
            current = quotient(next, 1 + divisor_rise * k);
        }
        values[i] = degree >= 1 ? current : degree > -1 ? 1.0 : 0.0;
    }
}
