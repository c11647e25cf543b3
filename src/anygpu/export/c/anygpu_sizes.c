// Evaluates the printed arithmetic on sizes. It saturates, so that a size that is far too large
// stays too large.

#include "anygpu_runtime.h"

static uint64_t magnitude(int64_t number) {
    return number < 0 ? 0 - (uint64_t)number : (uint64_t)number;
}

static int64_t add(int64_t a, int64_t b) {
    if (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b) return b > 0 ? INT64_MAX : INT64_MIN;
    return a + b;
}

int64_t agpu_multiply(int64_t a, int64_t b) {
    uint64_t x = magnitude(a), y = magnitude(b);
    if ((x | y) >> 31 && y && x > INT64_MAX / y) return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
    return a * b;
}

static int64_t apply(const anygpu_model *model, uint32_t operation, int64_t a, int64_t b) {
    int64_t power = 1;
    switch (operation) {
    case AGPU_ADD: return add(a, b);
    case AGPU_MULTIPLY: return agpu_multiply(a, b);
    case AGPU_WRAPPING_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case AGPU_WRAPPING_MULTIPLY: return (int64_t)((uint64_t)a * (uint64_t)b);
    case AGPU_QUOTIENT:
        return b == 0 || b == -1 ? agpu_multiply(a, b) : a / b - (a % b && (a < 0) != (b < 0));
    case AGPU_MIN: return MIN(a, b);
    case AGPU_MAX: return MAX(a, b);
    case AGPU_NEXT_POWER_OF_TWO:
        while (power < a) power = add(power, power);
        return power;
    case AGPU_EQUAL: return a == b;
    case AGPU_UNEQUAL: return a != b;
    case AGPU_AT_LEAST: return a >= b;
    default: return model->scalar_functions[operation - AGPU_OPERATIONS](a, b);
    }
}

// Fills the session's places from its symbols, and gives the number of tests that fail.
size_t agpu_evaluate(anygpu_session *session, const agpu_sizes *sizes, uint32_t symbols) {
    int64_t *places = session->places, *next = places;
    UP_TO(i, symbols) *next++ = session->symbols[i];
    EACH(i, sizes->numbers) *next++ = sizes->numbers.items[i];
    UP_TO(i, sizes->steps.count / 3) {
        const uint32_t *step = sizes->steps.items + 3 * i;
        *next++ = apply(session->model, step[0], places[step[1]], places[step[2]]);
    }
    size_t failures = 0;
    EACH(i, sizes->tests) failures += !places[sizes->tests.items[i]];
    return failures;
}

typedef union {
    double real;
    int64_t bits;
} either;

int64_t agpu_bits(double number) { return (either){.real = number}.bits; }
double agpu_real(int64_t bits) { return (either){.bits = bits}.real; }

int64_t agpu_truncate(double number) {
    return number > -0x1p63 && number < 0x1p63 ? (int64_t)number : INT64_MIN;
}

uint64_t agpu_power(int64_t base, int64_t exponent) {
    uint64_t result = exponent >= 0 || magnitude(base) == 1, square = (uint64_t)base;
    for (uint64_t left = magnitude(exponent); left; left /= 2, square *= square)
        if (left % 2) result *= square;
    return result;
}

// Without the math library, which a program would have to link.
double agpu_rint(double number) {
    if (!(number > -0x1p52 && number < 0x1p52)) return number;
    double shift = number < 0 ? -0x1p52 : 0x1p52;
    volatile double shifted = number + shift;
    return shifted - shift;
}
