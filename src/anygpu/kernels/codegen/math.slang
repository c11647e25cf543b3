// The pointwise primitives that are more than an operator, each as `op_` and its name.
//
// Vulkan promises little of its own functions (sine to 2^-11, and only within ±pi; nothing about
// NaN in min and max), so most are written out here.

static const float INFINITY = asfloat(0x7F800000u);
static const float NOT_A_NUMBER = asfloat(0x7FC00000u);
static const float PI = 3.14159265358979;

bool has_sign(float x) { return asint(x) < 0; }

float copy_sign(float magnitude, float sign)
{
    return asfloat((asuint(magnitude) & 0x7FFFFFFF) | (asuint(sign) & 0x80000000));
}

#define REAL float
#define REAL_PI PI
#define REAL_TERMS 9 // of a series in powers of 0.17, for all of a number's digits
#include "codegen/real.slang"

int floor_quotient(int a, int b)
{
    return a >= 0 ? int(uint(a) / uint(b)) : ~int(uint(~a) / uint(b));
}

// The first 12 bits of the significand. The product of two such numbers is exact.
float upper_half(float x) { return asfloat(asuint(x) & 0xFFFFF000); }

// GPUs multiply by a reciprocal, so that 49 / 49 is below 1. One Newton step repairs that. Its
// residual is taken in halves, since Vulkan lets `fma` round its product.
float op_divide(float a, float b)
{
    float scale = abs(b) > 1e37 ? 0.125 : 1.0; // or the reciprocal would be flushed to zero
    a *= scale;
    b *= scale;
    float quotient = a / b, q = upper_half(quotient), d = upper_half(b);
    float residual = strict_sum(a, -q * d) - (q * strict_sum(b, -d) + strict_sum(quotient, -q) * b);
    float better = strict_sum(quotient, residual * (1.0 / b));
    bool halves_are_normal = min(min(abs(a), abs(b)), abs(quotient)) > 1e-29;
    return abs(better) < INFINITY && halves_are_normal ? better : quotient;
}

bool op_minimum(bool a, bool b) { return a && b; }
bool op_maximum(bool a, bool b) { return a || b; }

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

// What `exp` and `log` make of NaN is up to the driver.
float op_exp(float x) { return isnan(x) ? x : exp(x); }

float op_expm1(float x)
{
    float series = 1.0 / 720 + x * (1.0 / 5040);
    series = x + x * x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * series))));
    return abs(x) >= 0.35 ? exp(x) - 1 : series;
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
    if (!(x > 0)) return x == 0 ? -INFINITY : NOT_A_NUMBER;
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

// The upper word of a product whose first factor has 24 bits.
uint upper_word(uint a, uint b)
{
    uint middle = (a & 0xFFFF) * (b >> 16) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16);
    uint carried = (middle & 0xFFFF) + (a >> 16) * (b & 0xFFFF);
    return (a >> 16) * (b >> 16) + (middle >> 16) + (carried >> 16);
}

// x less the nearest multiple of pi/2, for x from 2^13 up (Payne and Hanek). Only 96 of the bits
// of 2/pi matter: those before them give whole turns.
float reduced_from_afar(float x, out int quadrant)
{
    uint significand = asuint(x) & 0x7FFFFF | 0x800000, first = (asuint(x) >> 23 & 0xFF) - 120;
    uint4 words = uint4(0, 0xA2F9836E, 0x4E441529, 0xFC2757D1);
    uint4 later = uint4(0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB);
    [ForceUnroll] for (int i = 0; i < 4; i++)
        words = select(bool4(first / 32 > i), uint4(words.yzw, later[i]), words);
    first %= 32;
    uint3 bits = words.xyz << first | words.yzw >> 1 >> (31 - first);
    uint carried = upper_word(significand, bits.z), low = significand * bits.y + carried;
    uint high = significand * bits.x + upper_word(significand, bits.y) + uint(low < carried);
    quadrant = int((high + 0x20000000) >> 30);
    float rest = (float(int(high << 2) >> 2) + float(low) / 4294967296.0) * (PI / 2147483648.0);
    if (x < 0) quadrant = -quadrant;
    return abs(x) < INFINITY ? (x < 0 ? -rest : rest) : NOT_A_NUMBER;
}

// sin(x + quarters * pi/2). The parts of pi/2 are short, so that their multiples are exact.
float sine(float x, int quarters)
{
    float turns = floor(x * (2 / PI) + 0.5);
    float r = strict_sum(x, turns * -1.5703125);
    r = strict_sum(r, turns * -4.837512969970703125e-4);
    r = strict_sum(r, turns * -7.54978995489188216e-8);
    int quadrant = int(turns);
    if (abs(x) >= 8192) r = reduced_from_afar(x, quadrant);
    quadrant += quarters;
    float z = r * r;
    float odd = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
    float even = 1 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320))));
    float result = (quadrant & 1) == 0 ? odd : even;
    return (quadrant & 2) == 0 ? result : -result;
}

float op_sin(float x) { return sine(x, 0); }
float op_cos(float x) { return sine(x, 1); }

#if USES_INT
#define T int
#include "codegen/integer.slang"
#endif
#if USES_UINT
#define T uint
#include "codegen/integer.slang"
#endif
#if USES_INT64_T
#define T int64_t
#include "codegen/integer.slang"
#endif
#if USES_UINT64_T
#define T uint64_t
#include "codegen/integer.slang"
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
