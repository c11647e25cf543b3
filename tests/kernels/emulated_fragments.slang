// Stands in for matrix/fragments.slang: the same layout, computed through shared memory.

typealias Left = uint4;
typealias Right = uint2;
typealias Values = vector<ACCUMULATOR, 4>;
typealias Sums = Values;

Left make_left(uint4 words) { return words; }
Right make_right(uint2 words) { return words; }
Sums make_sums(Values values) { return values; }
Values values_of(Sums sums) { return sums; }

groupshared uint4 lefts[THREADS];
groupshared uint2 rights[THREADS];

// Only the entry point knows which thread it is.
static int this_thread;
#define thread_number(local) (this_thread = thread_number(local))

#define JOINED(a, b) a##b
#define ELEMENTS(operand) JOINED(elements_, operand)
float4 elements_half(uint x) { return float4(unpack_float16(x, 0), unpack_float16(x, 1), 0, 0); }
float4 elements_BFloat16(uint x) { return float4(asfloat(uint2(x << 16, x & 0xFFFF0000)), 0, 0); }
int4 elements_int8_t(uint x) { return int4(x << uint4(24, 16, 8, 0)) >> 24; }

ACCUMULATOR word_product(uint a, uint b) { return dot(ELEMENTS(OPERAND)(a), ELEMENTS(OPERAND)(b)); }

Sums multiply_add(Left a, Right b, Sums c)
{
    int thread = this_thread;
    GroupMemoryBarrierWithGroupSync();
    lefts[thread] = a;
    rights[thread] = b;
    GroupMemoryBarrierWithGroupSync();
    [loop] for (int n = 0; n < 8; n++)
    {
        int t = n / 2, column = 2 * (thread % 4) + n % 2;
        uint4 left = lefts[thread / 4 * 4 + t];
        uint2 right = rights[thread / 32 * 32 + column * 4 + t];
        ACCUMULATOR upper = word_product(left.x, right.x) + word_product(left.z, right.y);
        ACCUMULATOR lower = word_product(left.y, right.x) + word_product(left.w, right.y);
        c += n % 2 == 0 ? Values(upper, 0, lower, 0) : Values(0, upper, 0, lower);
    }
    return c;
}
