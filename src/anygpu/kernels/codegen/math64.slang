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

DEFINE_ROUND_EVEN(double)
DEFINE_STRICT(double, strict_sum, OpFAdd, a + b)
DEFINE_STRICT(double, strict_product, OpFMul, fma(a, b, 0.0l))
double op_divide(double a, double b) { return a / b; }
double op_minimum(double a, double b) { return a < b || isnan(a) ? a : b; }
double op_maximum(double a, double b) { return a > b || isnan(a) ? a : b; }
double op_rint(double x) { return round_even(x); }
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
