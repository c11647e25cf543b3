// 64-bit integers as pairs of words, for devices without them. They take the built-in types' names.

uint2 long_add(uint2 a, uint2 b) { return uint2(a.x + b.x, a.y + b.y + uint(a.x + b.x < a.x)); }
uint2 long_subtract(uint2 a, uint2 b) { return uint2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
uint2 long_negated_if(bool negate, uint2 a) { return negate ? long_subtract(uint2(0), a) : a; }
bool long_less(uint2 a, uint2 b) { return a.y < b.y || (a.y == b.y && a.x < b.x); }

uint2 long_multiply(uint2 a, uint2 b)
{
    uint a0 = a.x & 0xFFFF, a1 = a.x >> 16, b0 = b.x & 0xFFFF, b1 = b.x >> 16;
    uint middle = a1 * b0 + (a0 * b0 >> 16), other = a0 * b1 + (middle & 0xFFFF);
    return uint2(a.x * b.x, a1 * b1 + (middle >> 16) + (other >> 16) + a.x * b.y + a.y * b.x);
}

// A word is shifted in two steps, since a shift by all its 32 bits is undefined.
uint2 long_left(uint2 a, int count)
{
    int n = count & 31;
    uint2 within = uint2(a.x << n, a.y << n | a.x >> 1 >> (31 - n));
    return count < 32 ? within : uint2(0, within.x);
}

uint2 long_right(uint2 a, int count, uint fill)
{
    int n = count & 31;
    uint2 within = uint2(a.x >> n | a.y << 1 << (31 - n), a.y >> n | fill << 1 << (31 - n));
    return count < 32 ? within : uint2(within.y, fill);
}

uint2 long_divide(uint2 a, uint2 b)
{
    if ((a.y | b.y) == 0) return uint2(a.x / b.x, 0);
    uint2 rest = uint2(0);
    [loop] for (int step = 0; step < 64; step++)
    {
        rest = long_left(rest, 1) | uint2(a.y >> 31, 0);
        bool fits = !long_less(rest, b);
        rest = fits ? long_subtract(rest, b) : rest;
        a = long_left(a, 1) | uint2(uint(fits), 0);
    }
    return a;
}

// It rounds once: the bits that the leading word leaves out still decide a tie. It converts
// 31 bits, since some drivers round an unsigned word twice.
float long_to_float(uint2 a)
{
    int dropped = a.y == 0 ? 0 : int(firstbithigh(a.y)) + 1;
    uint leading = long_right(a, dropped, 0).x | uint(a.y != 0 && a.x << (32 - dropped) != 0);
    if (int(leading) >= 0) return float(int(leading));
    return float(int(leading >> 1 | leading & 1)) * asfloat((128 + dropped) << 23);
}

uint2 long_of_float(float x)
{
    float high = floor(abs(x) * (1.0 / 4294967296.0));
    return long_negated_if(x < 0, uint2(uint(abs(x) - high * 4294967296.0), uint(high)));
}

#define DEFINE_LONG(T, SIGNED)                                                                  \
    struct T                                                                                    \
    {                                                                                           \
        uint2 words;                                                                            \
        __init(uint2 given) { words = given; }                                                  \
        __implicit_conversion(900) __init(int x) { words = uint2(uint(x), uint(x >> 31)); }     \
        __init(uint x) { words = uint2(x, 0); }                                                 \
        __init(bool x) { words = uint2(uint(x), 0); }                                           \
        __init(float x) { words = long_of_float(x); }                                           \
        bool is_negative() { return SIGNED && int(words.y) < 0; }                               \
        uint2 magnitude() { return long_negated_if(is_negative(), words); }                     \
        uint2 rank() { return words ^ uint2(0, SIGNED ? 0x80000000u : 0u); }                    \
    };                                                                                          \
    extension int { __init(T x) { this = int(x.words.x); } }                                    \
    extension uint { __init(T x) { this = x.words.x; } }                                        \
    extension float                                                                             \
    {                                                                                           \
        __init(T x) { this = long_to_float(x.magnitude()) * (x.is_negative() ? -1.0 : 1.0); }   \
    }                                                                                           \
    T operator+(T a, T b) { return T(long_add(a.words, b.words)); }                             \
    T operator-(T a, T b) { return T(long_subtract(a.words, b.words)); }                        \
    T operator*(T a, T b) { return T(long_multiply(a.words, b.words)); }                        \
    T operator/(T a, T b)                                                                       \
    {                                                                                           \
        uint2 quotient = long_divide(a.magnitude(), b.magnitude());                             \
        return T(long_negated_if(a.is_negative() != b.is_negative(), quotient));                \
    }                                                                                           \
    T operator&(T a, T b) { return T(a.words & b.words); }                                      \
    T operator|(T a, T b) { return T(a.words | b.words); }                                      \
    T operator^(T a, T b) { return T(a.words ^ b.words); }                                      \
    T operator<<(T a, int count) { return T(long_left(a.words, count)); }                       \
    T operator>>(T a, int count)                                                                \
    {                                                                                           \
        return T(long_right(a.words, count, a.is_negative() ? ~0u : 0u));                       \
    }                                                                                           \
    __prefix T operator-(T a) { return T(long_negated_if(true, a.words)); }                     \
    __prefix T operator~(T a) { return T(~a.words); }                                           \
    void operator+=(inout T a, T b) { a = a + b; }                                              \
    void operator*=(inout T a, T b) { a = a * b; }                                              \
    void operator>>=(inout T a, int count) { a = a >> count; }                                  \
    bool operator==(T a, T b) { return a.words.x == b.words.x && a.words.y == b.words.y; }      \
    bool operator!=(T a, T b) { return !(a == b); }                                             \
    bool operator<(T a, T b) { return long_less(a.rank(), b.rank()); }                          \
    bool operator>(T a, T b) { return b < a; }                                                  \
    bool operator<=(T a, T b) { return !(b < a); }                                              \
    bool operator>=(T a, T b) { return !(a < b); }                                              \
    T abs(T a) { return T(a.magnitude()); }                                                     \
    T select(bool condition, T a, T b) { return T(condition ? a.words : b.words); }

DEFINE_LONG(Long, true)
DEFINE_LONG(UnsignedLong, false)
extension Long { __init(UnsignedLong x) { words = x.words; } }
extension UnsignedLong { __init(Long x) { words = x.words; } }

#define int64_t Long
#define uint64_t UnsignedLong
#define ANYGPU_LONG_AS_WORDS
