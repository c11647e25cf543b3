// Elements as bits of 32-bit words. `unpack` takes a word and which of its elements is meant.

// Rounds to nearest even in integers: the built-in conversions may round towards zero, and
// drivers may drop one that is followed by its inverse.
uint float16_bits(float x)
{
    uint sign = (asuint(x) >> 16) & 0x8000;
    uint magnitude = asuint(x) & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return sign | 0x7E00;
    if (magnitude >= 0x477FF000) return sign | 0x7C00;
    if (magnitude < 0x38800000) return sign | uint(op_rint(asfloat(magnitude) * 16777216.0));
    return sign | ((magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13);
}

uint bfloat16_bits(float x)
{
    uint bits = asuint(x);
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

#ifdef ANYGPU_CUDA
// Slang's `half` needs a header of the CUDA toolkit, which does not come with NVRTC.
float from_half(uint bits)
{
    __requirePrelude(R"(
        __device__ inline float anygpu_from_half(unsigned short bits)
        {
            float x;
            asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
            return x;
        }
    )");
    __intrinsic_asm "anygpu_from_half($0)";
}

uint to_half(float x)
{
    __requirePrelude(R"(
        __device__ inline unsigned anygpu_to_half(float x)
        {
            unsigned short bits;
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
            return bits;
        }
    )");
    __intrinsic_asm "anygpu_to_half($0)";
}

float unpack_float16(uint word, int part) { return from_half(word >> (part * 16)); }
uint pack_float16(float a, float b) { return to_half(a) | to_half(b) << 16; }
#elif HAS_FLOAT16
float unpack_float16(uint word, int part) { return float(bit_cast<half2>(word)[part]); }
uint pack_float16(float a, float b) { return bit_cast<uint>(half2(float2(a, b))); }
#else
// The built-in conversion may take a subnormal number for zero.
float unpack_float16(uint word, int part)
{
    uint bits = word >> (part * 16);
    float subnormal = copy_sign(float(bits & 0x3FF) / 16777216.0, asfloat(bits << 16));
    return (bits & 0x7C00) == 0 ? subnormal : unpackHalf2x16ToFloat(word)[part];
}

uint pack_float16(float a, float b) { return float16_bits(a) | float16_bits(b) << 16; }
#endif

float unpack_bfloat16(uint word, int part) { return asfloat(word >> (part * 16) << 16); }
int unpack_int16(uint word, int part) { return int(word << (16 - part * 16)) >> 16; }
uint unpack_uint16(uint word, int part) { return (word >> (part * 16)) & 0xFFFF; }
int unpack_int8(uint word, int part) { return int(word << (24 - part * 8)) >> 24; }
uint unpack_uint8(uint word, int part) { return (word >> (part * 8)) & 0xFF; }
bool unpack_bool(uint word, int part) { return unpack_uint8(word, part) != 0; }

uint pack_bfloat16(float a, float b) { return bfloat16_bits(a) | bfloat16_bits(b) << 16; }
uint pack_16(uint a, uint b) { return (a & 0xFFFF) | b << 16; }
uint pack_8(uint a, uint b, uint c, uint d)
{
    return (a & 0xFF) | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24;
}

static float peak_stored = 0; // of this thread, for overflow.py

// As precision.py defines it.
float op_narrow(float x)
{
    return abs(x) >= 65520 && abs(x) < 1e30 ? x : unpack_float16(float16_bits(x), 0);
}

// float(word >> shift & mask). The bits become part of a mantissa where they lie, since
// shifts and conversions run at half the rate of other arithmetic, or less.
float bit_field(uint word, uint shift, uint mask)
{
    uint exponent = (127 + 23 - (shift & 15)) << 23;
    uint field = select(shift < 32, word >> (shift & 16), 0u) & (mask << (shift & 15));
    return asfloat(field | exponent) - asfloat(exponent);
}
