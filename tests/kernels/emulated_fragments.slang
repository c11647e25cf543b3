// Stands in for matrix/fragments.slang: the same layout, computed through shared memory.

typealias Left = uint4;
typealias Right = uint4;
struct Sums { float4 lines[2]; };

Left make_left(uint2 upper, uint2 lower) { return uint4(upper, lower); }
Right make_right(uint2 upper, uint2 lower) { return uint4(upper, lower); }
Sums make_sums(float4 upper, float4 lower) { return { { upper, lower } }; }
float4 line_of(Sums sums, int line) { return sums.lines[line]; }
float sum_of(Sums sums, int i) { return sums.lines[i / 4][i % 4]; }
uint as_operands(float a, float b) { return PACK_OPERANDS(a, b); }
uint2 transposed(uint a, uint b) { return uint2(a & 0xFFFF | b << 16, a >> 16 | b & 0xFFFF0000); }

groupshared uint4 lefts[THREADS];
groupshared uint4 rights[THREADS];

// Only the entry point knows which thread it is.
static int this_thread;
#define thread_number(local) (this_thread = thread_number(local))

#define JOINED(a, b) a##b
#define UNPACK(operand) JOINED(unpack_, operand)
float unpack_half(uint word, int part) { return unpack_float16(word, part); }
float unpack_BFloat16(uint word, int part) { return unpack_bfloat16(word, part); }

float4 elements(uint4 words, int line)
{
    uint2 own = line == 0 ? words.xy : words.zw;
    float2 even = float2(UNPACK(OPERAND)(own.x, 0), UNPACK(OPERAND)(own.y, 0));
    return float4(even, UNPACK(OPERAND)(own.x, 1), UNPACK(OPERAND)(own.y, 1));
}

Sums multiply_add(Left a, Right b, Sums c)
{
    int thread = this_thread;
    GroupMemoryBarrierWithGroupSync();
    lefts[thread] = a;
    rights[thread] = b;
    GroupMemoryBarrierWithGroupSync();
    [loop] for (int n = 0; n < 16; n++)
    {
        int t = n / 4, i = n % 4, column = 2 * (thread % 4) + i % 2;
        uint4 left = lefts[thread / 4 * 4 + t];
        float4 right = elements(rights[thread / 32 * 32 + column * 4 + t], i / 2);
        bool4 is_own = int4(0, 1, 2, 3) == i;
        c.lines[0] += select(is_own, float4(dot(elements(left, 0), right)), float4(0));
        c.lines[1] += select(is_own, float4(dot(elements(left, 1), right)), float4(0));
    }
    return c;
}
