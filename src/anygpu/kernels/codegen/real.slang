// The functions that are spelled alike in float32 and float64. REAL is the type.

// Arithmetic that is done and rounded where it stands. Vulkan lets a driver reorder and fuse all
// other, also where Slang has been told `precise`. The other APIs only fuse, which `fma` prevents.
#define DEFINE_STRICT(name, instruction, otherwise)   \
    REAL name(REAL a, REAL b)                         \
    {                                                 \
        __target_switch                               \
        {                                             \
        case spirv:                                   \
            return spirv_asm {                        \
                %rounded:$$REAL = instruction $a $b;  \
                OpDecorate %rounded NoContraction;    \
                result:$$REAL = OpCopyObject %rounded \
            };                                        \
        default: return otherwise;                    \
        }                                             \
    }
DEFINE_STRICT(strict_sum, OpFAdd, a + b)
DEFINE_STRICT(strict_product, OpFMul, fma(a, b, REAL(0)))

// Of two numbers, one of which is zero.
REAL zero_product(REAL a, REAL b)
{
    REAL zero_or_nan = strict_sum(a, -a) + strict_sum(b, -b);
    return copy_sign(zero_or_nan, has_sign(a) != has_sign(b) ? REAL(-1) : REAL(1));
}

REAL zero_quotient(REAL zero, REAL b)
{
    return zero_product(zero, b == 0 ? REAL(INFINITY) : isinf(b) ? copy_sign(REAL(1), b) : b);
}

// HLSL's `round` leaves halves to the driver, and lavapipe's RoundEven gives 1 for a double of 1.5.
REAL op_rint(REAL x)
{
    __target_switch
    {
    case spirv:
        if (sizeof(REAL) == 4) return spirv_asm { result:$$REAL = OpExtInst glsl450 RoundEven $x };
        break;
    default: break;
    }
    REAL low = floor(x);
    bool odd = low != 2 * floor(low * REAL(0.5));
    return copy_sign(x - low > REAL(0.5) || (x - low == REAL(0.5) && odd) ? low + 1 : low, x);
}

REAL op_minimum(REAL a, REAL b) { return a < b || isnan(a) ? a : b; }
REAL op_maximum(REAL a, REAL b) { return a > b || isnan(a) ? a : b; }

REAL op_atan2(REAL y, REAL x)
{
    REAL small = min(abs(x), abs(y)), large = max(abs(x), abs(y));
    REAL t = large == 0 ? REAL(0) : small == large ? REAL(1) : op_divide(small, large);
    bool shifted = t > 0.41421356;
    t = shifted ? (t - 1) / (t + 1) : t;
    REAL series = 0;
    [unroll] for (int n = 2 * REAL_TERMS - 1; n > 0; n -= 2) series = REAL(1) / n - t * t * series;
    REAL angle = t * series + (shifted ? REAL_PI / 4 : REAL(0));
    angle = abs(y) > abs(x) ? REAL_PI / 2 - angle : angle;
    angle = has_sign(x) ? REAL_PI - angle : angle;
    return isnan(x) || isnan(y) ? REAL(NOT_A_NUMBER) : copy_sign(angle, y);
}

REAL op_power(REAL x, REAL y)
{
    bool whole = y == floor(y);
    if (whole && abs(y) <= 32) // by squaring, so that small powers of integers are exact
    {
        REAL result = 1;
        for (uint n = uint(abs(y)); n != 0; n >>= 1, x *= x) result *= (n & 1) != 0 ? x : REAL(1);
        return y < 0 ? op_divide(REAL(1), result) : result;
    }
    if (x < 0 && x > -INFINITY && !whole) return NOT_A_NUMBER;
    REAL magnitude = abs(x) == 1 ? REAL(1) : op_exp(y * op_log(abs(x)));
    return whole && y != 2 * floor(y * REAL(0.5)) ? copy_sign(magnitude, x) : magnitude;
}

#undef DEFINE_STRICT
#undef REAL
#undef REAL_PI
#undef REAL_TERMS
