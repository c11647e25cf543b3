// The pointwise primitives in float64, for which devices have only arithmetic and square roots.

double two_to_the(int n) { return bit_cast<double>(uint64_t(n + 1023) << 52); }

#ifdef ANYGPU_D3D12
// HLSL has these only in float32, to which DXC would round the argument.
double trunc(double x)
{
    uint64_t bits = bit_cast<uint64_t>(x);
    int exponent = int(bits >> 52 & 0x7FF) - 1023;
    int fraction = exponent < 0 ? 63 : max(52 - exponent, 0);
    return bit_cast<double>(bits >> fraction << fraction);
}

double floor(double x) { return trunc(x) > x ? trunc(x) - 1 : trunc(x); }

double sqrt(double x)
{
    if (!(x > 0 && x < double(INFINITY))) return x;
    int lift = x < 1 ? 27 : 0; // so that no number is subnormal
    uint64_t bits = bit_cast<uint64_t>(x * two_to_the(2 * lift));
    int turns = (int(bits >> 52) - 1023) >> 1;
    double rest = bit_cast<double>(bits - (uint64_t(2 * turns) << 52)); // from 1 to 4
    double root = double(sqrt(float(rest)));
    [unroll] for (int i = 0; i < 3; i++) root += fma(-root, root, rest) / (2 * root);
    return root * two_to_the(turns - lift);
}
#endif

bool has_sign(double x) { return bit_cast<uint64_t>(x) >> 63 != 0; }

double copy_sign(double magnitude, double sign)
{
    return has_sign(sign) ? -abs(magnitude) : abs(magnitude);
}

static const double PI64 = 3.14159265358979323846l;
#define REAL double
#define REAL_PI PI64
#define REAL_TERMS 22
#include "codegen/real.slang"

double op_divide(double a, double b) { return a / b; }
double op_sqrt(double x) { return x < 0 ? double(NOT_A_NUMBER) : sqrt(x); }

// The first part of log(2) is short, so that its multiples are exact.
static const double LN2_HIGH = 6.93147180369123816490e-01l, LN2_LOW = 1.90821492927058770002e-10l;

// exp(x) - 1, for |x| up to 0.35.
double exp_series(double x)
{
    double sum = 1;
    [unroll] for (int n = 14; n > 1; n--) sum = 1 + sum * x * (1.0l / n);
    return sum * x;
}

double op_exp(double x)
{
    if (!(abs(x) < 750)) return x < 0 ? 0.0l : x * double(INFINITY);
    int turns = int(floor(x / LN2_HIGH + 0.5l));
    double rest = strict_sum(strict_sum(x, -turns * LN2_HIGH), -turns * LN2_LOW);
    // In two steps, since the whole power may be out of range where the result is not.
    double result = strict_product(1 + exp_series(rest), two_to_the(turns / 2));
    return strict_product(result, two_to_the(turns - turns / 2));
}

double op_expm1(double x) { return abs(x) < 0.35l ? exp_series(x) : op_exp(x) - 1; }

// log((1 + s) / (1 - s)), for |s| up to 0.2.
double log_ratio(double s)
{
    double sum = 0;
    [unroll] for (int n = 23; n > 0; n -= 2) sum = 1.0l / n + sum * s * s;
    return 2 * s * sum;
}

double op_log(double x)
{
    if (x <= 0) return double(x == 0 ? -INFINITY : NOT_A_NUMBER);
    if (!(x < double(INFINITY))) return x;
    int lift = x < two_to_the(-1022) ? 54 : 0;
    uint64_t bits = bit_cast<uint64_t>(x * two_to_the(lift));
    int turns = int(bits >> 52) - 1023 - lift;
    double rest = bit_cast<double>(bits << 12 >> 12 | uint64_t(1023) << 52);
    if (rest > 1.41421356l)
    {
        rest /= 2;
        turns++;
    }
    return turns * LN2_HIGH + (turns * LN2_LOW + log_ratio((rest - 1) / (rest + 1)));
}

double op_log1p(double x) { return abs(x) < 0.3l ? log_ratio(x / (2 + x)) : op_log(1 + x); }

double op_tanh(double x)
{
    if (x == 0 || isnan(x)) return x;
    double grown = op_expm1(2 * min(abs(x), 20.0l));
    return (x < 0 ? -grown : grown) / (grown + 2);
}

// Long division, in which every subtraction is exact.
double op_fmod(double a, double b)
{
    double rest = abs(a), divisor = abs(b);
    if (!(rest < double(INFINITY) && divisor >= two_to_the(-1022))) return double(NOT_A_NUMBER);
    while (rest >= divisor)
    {
        uint64_t exponent = bit_cast<uint64_t>(rest) >> 52 << 52;
        uint64_t scaled = exponent | bit_cast<uint64_t>(divisor) << 12 >> 12;
        rest -= bit_cast<double>(scaled - (uint64_t(bit_cast<double>(scaled) > rest) << 52));
    }
    return copy_sign(rest, a);
}

// Its bits, after two words of zeros for those before the point.
static const uint TWO_OVER_PI[39] = {
    0, 0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041,
    0xFE5163AB, 0xDEBBC561, 0xB7246E3A, 0x424DD2E0, 0x06492EEA, 0x09D1921C, 0xFE1DEB1C, 0xB129A73E,
    0xE88235F5, 0x2EBB4484, 0xE99C7026, 0xB45F7E41, 0x3991D639, 0x835339F4, 0x9C845F8B, 0xBDF9283B,
    0x1FF897FF, 0xDE05980F, 0xEF2F118B, 0x5A0A6D1F, 0x6D367ECF, 0x27CB09B7, 0x4F463F66, 0x9E5FEA2D,
    0x7527BAC7, 0xEBE5F17B, 0x3D0739F7, 0x8A5292EA, 0x6BFB5FB1, 0x1F8D5D08, 0x56033046,
};

// x less the nearest multiple of pi/2, for x from 1/2 up. As in float32, with 192 bits of 2/pi.
double reduced_from_afar(double x, out int quadrant)
{
    uint64_t bits = bit_cast<uint64_t>(x), low = uint(bits), high = bits >> 32 & 0xFFFFF | 0x100000;
    uint first = min(uint(bits >> 52) - 1013, 1033);
    uint64_t low_carry = 0, high_carry = 0, carry = 0;
    uint words[6];
    [unroll] for (int i = 5; i >= 0; i--)
    {
        uint at = first / 32 + i;
        uint64_t word = (uint64_t(TWO_OVER_PI[at]) << 32 | TWO_OVER_PI[at + 1]) << first % 32 >> 32;
        low_carry += low * word;
        carry += uint64_t(uint(low_carry)) + uint(high_carry);
        words[i] = uint(carry);
        low_carry >>= 32;
        high_carry = (high_carry >> 32) + high * word;
        carry >>= 32;
    }
    quadrant = int((words[0] + 0x20000000) >> 30);
    double rest = double(int(words[0] << 2) >> 2);
    [unroll] for (int i = 1; i < 4; i++) rest = strict_sum(rest, words[i] * two_to_the(-32 * i));
    return rest * (PI64 * two_to_the(-31));
}

double sine(double x, int quarters)
{
    if (!(abs(x) < double(INFINITY))) return double(NOT_A_NUMBER);
    int quadrant = 0;
    double r = abs(x) < 0.5l ? abs(x) : reduced_from_afar(abs(x), quadrant);
    quadrant += quarters;
    int odd = 1 - (quadrant & 1);
    double sum = 1;
    [unroll] for (int n = 18; n > 0; n -= 2) sum = 1 - sum * r * r / ((n + odd) * (n + odd - 1));
    sum = odd != 0 ? sum * r : sum;
    return (quadrant & 2) == 0 ? sum : -sum;
}

double op_sin(double x) { return has_sign(x) ? -sine(x, 0) : sine(x, 0); }
double op_cos(double x) { return sine(x, 1); }

static const double ROOT_OF_PI = 1.77245385090551602730l;

// For |x| up to 2. Every term of this series is positive.
double erf_series(double x)
{
    double sum = 1;
    [loop] for (int n = 71; n > 1; n -= 2) sum = 1 + sum * 2 * x * x / n;
    return 2 * x * sum * op_exp(-x * x) / ROOT_OF_PI;
}

// 1 - erf(x), for x from 2 up, by its continued fraction.
double erf_tail(double x)
{
    double fraction = x;
    [loop] for (int n = 70; n > 0; n--) fraction = x + n * 0.5l / fraction;
    return op_exp(-x * x) / ROOT_OF_PI / fraction;
}

double op_erf(double x) { return abs(x) > 2 ? copy_sign(1 - erf_tail(abs(x)), x) : erf_series(x); }

double op_normal_cdf(double x)
{
    double z = x * 0.70710678118654752440l;
    return (z < -2 ? erf_tail(-z) : 1 + op_erf(z)) / 2;
}
