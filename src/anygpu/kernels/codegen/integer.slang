// The pointwise primitives of the integer type T. As in NumPy, division by zero gives zero, and a
// shift by the whole width shifts everything out.

T op_divide(T a, T b) { return b == 0 ? T(0) : b < 0 && b + 1 == 0 ? T(0) - a : a / b; }
T op_fmod(T a, T b) { return b == 0 ? T(0) : a - b * op_divide(a, b); }
T op_minimum(T a, T b) { return a < b ? a : b; }
T op_maximum(T a, T b) { return a > b ? a : b; }
T op_shift_left(T a, T b) { return b < 0 || b >= T(8 * sizeof(T)) ? T(0) : a << int(b); }

T op_shift_right(T a, T b)
{
    return b < 0 || b >= T(8 * sizeof(T)) ? (a < 0 ? ~T(0) : T(0)) : a >> int(b);
}

T op_power(T x, T y)
{
    if (y < 0) return x * x == 1 ? ((y & 1) == 0 ? T(1) : x) : T(0);
    T result = 1;
    for (; y != 0; y >>= 1, x *= x) result *= (y & 1) != 0 ? x : T(1);
    return result;
}

#undef T
