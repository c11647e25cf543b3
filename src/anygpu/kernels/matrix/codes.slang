// Turns quantised weights into fragments. The generated `use_codes` gives a thread's run of eight
// depths in four neighbouring columns, as BITS / 4 words for each.
//
// A code is written into the mantissa of a float16 where it lies, so two take one instruction.
// Those two are not neighbours, and the other operand's run is permuted to match.

static const int WORDS = BITS / 4;

uint4 permuted(uint4 run)
{
    if (BITS == 4) return uint4(transposed(run.x, run.z), transposed(run.y, run.w));
    return uint4(transposed(run.x, run.y), transposed(run.z, run.w));
}

// The last bit of a mantissa counts 1 at 1024, and its fifth does at 64.
uint decoded_pair(uint word, bool is_fifth, half2 zeros, half2 scales)
{
    uint mask = ((1u << BITS) - 1) * 0x10001u << (is_fifth ? 4 : 0);
    half2 shifted = bit_cast<half2>(word & mask | (is_fifth ? 0x54005400u : 0x64006400u));
    return bit_cast<uint>((shifted - zeros) * scales);
}

uint4 decoded_run(uint words[WORDS][4], int column, float zero, float scale)
{
    half2 scales = half2(half(scale)), low = half2(half(zero + 1024)), high = half2(half(zero + 64));
    uint4 run;
    [ForceUnroll] for (int i = 0; i < 4; i++)
    {
        uint word = words[i / 2 % WORDS][column] >> 8 * (BITS == 4 ? i / 2 : i % 2);
        bool is_fifth = BITS == 4 && i % 2 == 1;
        run[i] = decoded_pair(word, is_fifth, is_fifth ? high : low, scales);
    }
    return run;
}

// By half of the block, and half of the group of columns.
void decode(uint words[WORDS][4], float zero[4], float scale[4], out Left left[2][2])
{
    [ForceUnroll] for (int k = 0; k < 2; k++)
    {
        uint4 upper = decoded_run(words, 2 * k, zero[2 * k], scale[2 * k]);
        uint4 lower = decoded_run(words, 2 * k + 1, zero[2 * k + 1], scale[2 * k + 1]);
        left[0][k] = make_left(upper.xy, lower.xy);
        left[1][k] = make_left(upper.zw, lower.zw);
    }
}

struct Decoded
{
    Left left[PRODUCTS][2][2];

    __init(LoadedCodes loaded, int matrix, int run, int part)
    {
        uint words[PRODUCTS][WORDS][4];
        float zero[PRODUCTS][4], scale[PRODUCTS][4];
        use_codes(loaded, matrix, run, part, words, zero, scale);
        [ForceUnroll] for (int p = 0; p < PRODUCTS; p++) decode(words[p], zero[p], scale[p], left[p]);
    }
};
