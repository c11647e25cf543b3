// Stands in for matrix/fragments.slang: the same layout, computed through shared memory.

typealias Left = uint4;
typealias Right = uint2;
typealias Sums = float4;

Left make_left(uint4 words) { return words; }
Right make_right(uint2 words) { return words; }
Sums make_sums(float4 values) { return values; }
float4 values_of(Sums sums) { return sums; }

groupshared uint4 lefts[THREADS];
groupshared uint2 rights[THREADS];

// Only the entry point knows which thread it is.
static int this_thread;
#define thread_number(local) (this_thread = thread_number(local))

float2 pair(uint word) { return float2(unpack_float16(word, 0), unpack_float16(word, 1)); }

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
        float upper = dot(pair(left.x), pair(right.x)) + dot(pair(left.z), pair(right.y));
        float lower = dot(pair(left.y), pair(right.x)) + dot(pair(left.w), pair(right.y));
        c += n % 2 == 0 ? float4(upper, 0, lower, 0) : float4(0, upper, 0, lower);
    }
    return c;
}

#define ACROSS_AT(memory, unit, pitch, line) \
    unpack_float16(memory[unit + (2 * (thread % 4) + line) * pitch][thread % 32 / 8], \
                   thread / 4 % 2)
#define LOAD_RIGHT_ACROSS(memory, unit, pitch)                                             \
    uint2(pack_float16(ACROSS_AT(memory, unit, pitch, 0), ACROSS_AT(memory, unit, pitch, 1)), \
          pack_float16(ACROSS_AT(memory, unit, pitch, 8), ACROSS_AT(memory, unit, pitch, 9)))
