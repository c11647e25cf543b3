// The pointwise primitives that are more than an operator, each as `op_` and its name.
//
// Vulkan promises little of its own functions (sine to 2^-11, and only within ±pi; nothing about
// NaN in min and max), so most are written out here.

static const float INFINITY = asfloat(0x7F800000u);
static const float NOT_A_NUMBER = asfloat(0x7FC00000u);
static const float PI = 3.14159265358979;

float copy_sign(float magnitude, float sign)
{
    return asfloat((asuint(magnitude) & 0x7FFFFFFF) | (asuint(sign) & 0x80000000));
}

// HLSL's `round` leaves halves to the driver.
#define DEFINE_ROUND_EVEN(T)                                                  \
    T round_even(T x)                                                         \
    {                                                                         \
        T low = floor(x);                                                     \
        bool odd = low != 2 * floor(low * T(0.5));                            \
        return x - low > T(0.5) || (x - low == T(0.5) && odd) ? low + 1 : low; \
    }
DEFINE_ROUND_EVEN(float)

int floor_quotient(int a, int b)
{
    return a >= 0 ? int(uint(a) / uint(b)) : ~int(uint(~a) / uint(b));
}

// GPUs multiply by a reciprocal, so that 49 / 49 is below 1. One Newton step repairs that.
float op_divide(float a, float b)
{
    float quotient = a / b;
    float better = fma(fma(-quotient, b, a), 1.0 / b, quotient);
    return abs(better) < INFINITY && quotient != 0 ? better : quotient;
}

float op_minimum(float a, float b) { return a < b || isnan(a) ? a : b; }
float op_maximum(float a, float b) { return a > b || isnan(a) ? a : b; }
bool op_minimum(bool a, bool b) { return a && b; }
bool op_maximum(bool a, bool b) { return a || b; }
float op_rint(float x) { return copy_sign(round_even(x), x); }

// Long division, in which every subtraction is exact.
float op_fmod(float a, float b)
{
    float rest = abs(a), divisor = abs(b);
    if (!(rest < INFINITY && divisor >= 1.17549435e-38)) return NOT_A_NUMBER;
    while (rest >= divisor)
    {
        uint scaled = (asuint(rest) & 0x7F800000) | (asuint(divisor) & 0x007FFFFF);
        rest -= asfloat(asfloat(scaled) > rest ? scaled - 0x00800000 : scaled);
    }
    return copy_sign(rest, a);
}

float op_exp(float x) { return exp(x); }

float op_expm1(float x)
{
    float series = 1.0 / 720 + x * (1.0 / 5040);
    series = x + x * x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * series))));
    return abs(x) < 0.35 ? series : exp(x) - 1;
}

// log((1 + s) / (1 - s)), for |s| up to 0.25.
float log_ratio(float s)
{
    float z = s * s;
    float series = 1.0 / 7 + z * (1.0 / 9 + z * (1.0 / 11));
    return 2 * s * (1 + z * (1.0 / 3 + z * (1.0 / 5 + z * series)));
}

float op_log(float x)
{
    if (x <= 0) return x == 0 ? -INFINITY : NOT_A_NUMBER;
    return abs(x - 1) < 0.4 ? log_ratio((x - 1) / (x + 1)) : log(x);
}

float op_log1p(float x) { return abs(x) < 0.4 ? log_ratio(x / (2 + x)) : op_log(1 + x); }
float op_sqrt(float x) { return x < 0 ? NOT_A_NUMBER : sqrt(x); }

float op_tanh(float x)
{
    float grown = op_expm1(2 * abs(x));
    return copy_sign(abs(x) > 9.1 ? 1.0 : grown / (grown + 2), x);
}

// The normal distribution's tail beyond |x|, to 7.5e-8 (Abramowitz and Stegun, 26.2.17).
float normal_tail(float x)
{
    float t = 1 / (1 + 0.2316419 * abs(x));
    float sum = 0.7107068705 + t * (-0.7265760135 + t * 0.5307027145);
    return t * (0.127414796 + t * (-0.142248368 + t * sum)) * exp2(x * x * -0.72134752);
}

float op_normal_cdf(float x)
{
    float tail = normal_tail(x);
    return x < 0 ? tail : 1 - tail;
}

float op_erf(float x)
{
    float z = x * x;
    float series = 1 + z * (-1.0 / 3 + z * (0.1 + z * (-1.0 / 42 + z * (1.0 / 216 - z / 1320))));
    return z < 0.25 ? 1.12837917 * x * series : copy_sign(1 - 2 * normal_tail(x * 1.41421356), x);
}

// sin(x + quarters * pi/2). The parts of pi/2 are short, so that their multiples are exact.
float sine(float x, int quarters)
{
    float turns = floor(x * (2 / PI) + 0.5);
    precise float r = x - turns * 1.5703125;
    r = r - turns * 4.837512969970703125e-4;
    r = r - turns * 7.54978995489188216e-8;
    int quadrant = int(turns - 4 * floor(turns * 0.25)) + quarters;
    float z = r * r;
    float odd = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
    float even = 1 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320))));
    float result = (quadrant & 1) == 0 ? odd : even;
    return (quadrant & 2) == 0 ? result : -result;
}

float op_sin(float x) { return sine(x, 0); }
float op_cos(float x) { return sine(x, 1); }

float op_atan2(float y, float x)
{
    float small = min(abs(x), abs(y)), large = max(abs(x), abs(y));
    float t = large == 0 ? 0.0 : small == large ? 1.0 : small / large;
    bool shifted = t > 0.41421356;
    t = shifted ? (t - 1) / (t + 1) : t;
    float series = 0;
    [unroll] for (int n = 17; n > 0; n -= 2) series = 1.0 / n - t * t * series;
    float angle = t * series + (shifted ? PI / 4 : 0.0);
    angle = abs(y) > abs(x) ? PI / 2 - angle : angle;
    angle = asint(x) < 0 ? PI - angle : angle;
    return isnan(x) || isnan(y) ? NOT_A_NUMBER : copy_sign(angle, y);
}

float op_power(float x, float y)
{
    bool whole = y == floor(y);
    if (whole && abs(y) <= 32) // by squaring, so that small powers of integers are exact
    {
        float result = 1;
        for (uint n = uint(abs(y)); n != 0; n >>= 1, x *= x) result *= (n & 1) != 0 ? x : 1.0;
        return y < 0 ? op_divide(1.0, result) : result;
    }
    if (x < 0 && x > -INFINITY && !whole) return NOT_A_NUMBER;
    float magnitude = abs(x) == 1 ? 1.0 : exp(y * op_log(abs(x)));
    return whole && y != 2 * floor(y * 0.5) ? copy_sign(magnitude, x) : magnitude;
}

// Division by zero gives zero, and a shift by the whole width shifts everything out, as in NumPy.
#define DEFINE_INTEGER_OPS(T)                                                                    \
    T op_divide(T a, T b) { return b == 0 ? T(0) : b < 0 && b + 1 == 0 ? T(0) - a : a / b; }     \
    T op_fmod(T a, T b) { return b == 0 ? T(0) : a - b * op_divide(a, b); }                      \
    T op_minimum(T a, T b) { return a < b ? a : b; }                                             \
    T op_maximum(T a, T b) { return a > b ? a : b; }                                             \
    T op_shift_left(T a, T b) { return b < 0 || b >= T(8 * sizeof(T)) ? T(0) : a << int(b); }    \
    T op_shift_right(T a, T b)                                                                   \
    {                                                                                            \
        return b < 0 || b >= T(8 * sizeof(T)) ? (a < 0 ? ~T(0) : T(0)) : a >> int(b);            \
    }                                                                                            \
    T op_power(T x, T y)                                                                         \
    {                                                                                            \
        if (y < 0) return x * x == 1 ? ((y & 1) == 0 ? T(1) : x) : T(0);                         \
        T result = 1;                                                                            \
        for (; y != 0; y >>= 1, x *= x) result *= (y & 1) != 0 ? x : T(1);                       \
        return result;                                                                           \
    }

// Checking unused functions is much of a small kernel's compile time.
#if USES_INT
DEFINE_INTEGER_OPS(int)
#endif
#if USES_UINT
DEFINE_INTEGER_OPS(uint)
#endif
#if USES_INT64_T
DEFINE_INTEGER_OPS(int64_t)
#endif
#if USES_UINT64_T
DEFINE_INTEGER_OPS(uint64_t)
#endif

// Slang writes 64-bit literals as `long long`, and between two of those Metal has no `select`.
#if defined(ANYGPU_METAL) && !defined(ANYGPU_LONG_AS_WORDS) && USES_INT64_T
int64_t select(bool condition, int64_t yes, int64_t no) { return condition ? yes : no; }
#endif
#if defined(ANYGPU_METAL) && !defined(ANYGPU_LONG_AS_WORDS) && USES_UINT64_T
uint64_t select(bool condition, uint64_t yes, uint64_t no) { return condition ? yes : no; }
#endif

#if USES_DOUBLE
#include "codegen/math64.slang"
#endif
