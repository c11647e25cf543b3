// Adds the updates with atomics on integers, whose sum is the same in any order.
//
// Floats are added in 64-bit fixed point. A first pass finds the PEAK of each element's updates,
// and all are scaled so that it has as many bits as their sum leaves room for. Each element has
// COPIES sums, so that many updates of few elements do not queue.

#define WORD(slot, index) UNIT(uint, slot, index)

static const uint MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000;

int exponent(uint bits) { return max(int(bits >> 23 & 0xFF), 1); }

// Below the peak's 24, of the 63 that must also hold the number of updates.
int spare_bits() { return min(39 - (exponent(asuint(float(UPDATES))) - 126), 31); }

uint2 negated(uint2 a) { return uint2(0 - a.x, ~a.y + uint(a.x == 0)); }

// Beside an infinity, the words count those of each sign.
uint2 to_fixed(uint bits, uint peak)
{
    if (peak >= INFINITE) return uint2(uint(bits == INFINITE), uint(bits == (INFINITE | 1u << 31)));
    uint digits = (bits & 0x7FFFFF) | ((bits & INFINITE) == 0 ? 0 : 0x800000);
    int shift = spare_bits() + exponent(bits) - exponent(peak);
    uint2 words = uint2((digits >> min(max(-shift - 1, 0), 31)) + 1 >> 1, 0);
    if (shift >= 0) words = uint2(digits << shift, digits >> 1 >> (31 - shift));
    return bits > MAGNITUDE ? negated(words) : words;
}

float from_fixed(uint2 words, uint peak)
{
    if (peak > INFINITE || (peak == INFINITE && words.x != 0 && words.y != 0))
        return asfloat(MAGNITUDE);
    if (peak == INFINITE) return words.x != 0 ? INFINITY : -INFINITY;
    uint2 size = words.y > MAGNITUDE ? negated(words) : words;
    float whole = float(size.y) * 4294967296.0 + float(size.x);
    // Its exponent is changed in place, since the factor itself may be too small for a float.
    int change = exponent(peak) - 150 - spare_bits(), scaled = exponent(asuint(whole)) + change;
    uint bits = scaled >= 0xFF ? INFINITE : asuint(whole) + (uint(change) << 23);
    if (scaled <= 0) bits = ((asuint(whole) & 0x7FFFFF) | 0x800000) >> min(1 - scaled, 31);
    return whole == 0 ? 0.0 : asfloat(bits | (words.y & 1u << 31));
}

void compute(int item)
{
    int row = item / COLUMNS, column = item % COLUMNS;
#if defined(CLEAR)
    store_words(0, item, 0);
#elif defined(WRITE)
    uint2 words = 0;
    for (int copy = 0; copy < COPIES; copy++)
    {
        int at = ELEMENTS * (FLOATS + copy) + item;
        uint low = load_words(0, at), high = 0;
        if (FLOATS != 0) high = load_words(0, at + ELEMENTS * COPIES);
        words += uint2(low, high + uint(words.x + low < low));
    }
    NUMBER base = load_base(row, column);
#if FLOATS
    uint peak = load_words(0, item);
    store_result(row, column, peak == 0 ? base : base + from_fixed(words, peak));
#else
    store_result(row, column, base + NUMBER(words.x));
#endif
#else
    int index = load_index(0, row), element = index * COLUMNS + column;
    uint bits = bit_cast<uint>(load_update(row, column));
    if (bits << FLOATS == 0 || index >= ROWS) return; // an empty base has no valid index
#if defined(PEAK)
    if (WORD(WORDS, element) < (bits & MAGNITUDE))
        InterlockedMax(WORD(WORDS, element), bits & MAGNITUDE);
#else
    int at = ELEMENTS * (FLOATS + row % COPIES) + element;
    uint2 words = FLOATS != 0 ? to_fixed(bits, WORD(WORDS, element)) : uint2(bits, 0);
    uint before;
    InterlockedAdd(WORD(WORDS, at), words.x, before);
    words.y += uint(before + words.x < before);
    if (FLOATS != 0 && words.y != 0)
        InterlockedAdd(WORD(WORDS, at + ELEMENTS * COPIES), words.y);
#endif
#endif
}

#include "elementwise/elementwise.slang"
