// Reads bytes: DEFLATE as in RFC 1951, checksums, words and elements.

#include "anygpu_runtime.h"

enum { LONGEST_CODE = 15, END_OF_BLOCK = 256, LITERALS = 288, DISTANCES = 32 };

// It reads only what the exporter has compiled into the program, and so checks nothing.
typedef struct {
    const uint32_t *words;
    size_t position; // in bits
    uint8_t *end;    // of the output
} inflater;

typedef struct {
    uint16_t counts[LONGEST_CODE + 1], symbols[LITERALS]; // in the order of their codes
} huffman;

static uint32_t take_bits(inflater *in, uint32_t count) {
    uint32_t bits = 0;
    UP_TO(i, count) {
        bits |= (in->words[in->position / 32] >> in->position % 32 & 1) << i;
        in->position++;
    }
    return bits;
}

static huffman huffman_of(const uint8_t *lengths, size_t count) {
    huffman code = {{0}, {0}};
    size_t listed = 0;
    for (int length = 1; length <= LONGEST_CODE; length++)
        UP_TO(symbol, count) {
            if (lengths[symbol] != length) continue;
            code.counts[length]++;
            code.symbols[listed++] = (uint16_t)symbol;
        }
    return code;
}

static uint32_t take_symbol(inflater *in, const huffman *code) {
    uint32_t rank = 0, shorter = 0; // among the codes of this length, and the count before those
    for (int length = 1; length <= LONGEST_CODE; length++) {
        rank = 2 * rank + take_bits(in, 1);
        if (rank < code->counts[length]) break;
        rank -= code->counts[length];
        shorter += code->counts[length];
    }
    return code->symbols[shorter + rank];
}

// Lengths and distances both come in groups of symbols, each with one more extra bit.
static uint32_t take_number(inflater *in, uint32_t symbol, uint32_t group) {
    if (symbol < 2 * group) return symbol;
    uint32_t extra = symbol / group - 1;
    return ((group + symbol % group) << extra) + take_bits(in, extra);
}

// Gives the number of literals' lengths, which those of the distances follow.
static size_t take_lengths(inflater *in, uint8_t *lengths) {
    static const uint8_t order[] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                    11, 4,  12, 3, 13, 2, 14, 1, 15};
    size_t literals = 257 + take_bits(in, 5), all = literals + 1 + take_bits(in, 5);
    uint8_t own[COUNT(order)] = {0};
    for (size_t i = 0, count = 4 + take_bits(in, 4); i < count; i++)
        own[order[i]] = (uint8_t)take_bits(in, 3);
    huffman code = huffman_of(own, COUNT(own));
    for (size_t at = 0, run; at < all; at += run) {
        uint32_t symbol = take_symbol(in, &code);
        run = symbol < 16   ? 1
              : symbol < 18 ? 3 + take_bits(in, symbol - 14)
                            : 11 + take_bits(in, 7);
        memset(lengths + at, symbol < 16 ? (int)symbol : symbol == 16 ? lengths[at - 1] : 0, run);
    }
    return literals;
}

static void take_coded_block(inflater *in, bool is_fixed) {
    uint8_t lengths[LITERALS + DISTANCES] = {0};
    UP_TO(i, is_fixed * sizeof lengths)
        lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < LITERALS ? 8 : 5;
    size_t count = is_fixed ? LITERALS : take_lengths(in, lengths);
    huffman literals = huffman_of(lengths, count),
            distances = huffman_of(lengths + count, DISTANCES);
    for (uint32_t symbol; (symbol = take_symbol(in, &literals)) != END_OF_BLOCK;) {
        if (symbol < END_OF_BLOCK) {
            *in->end++ = (uint8_t)symbol;
            continue;
        }
        uint32_t length = symbol == 285 ? 258 : 3 + take_number(in, symbol - 257, 4);
        const uint8_t *source = in->end - 1 - take_number(in, take_symbol(in, &distances), 2);
        UP_TO(i, length) *in->end++ = source[i];
    }
}

anygpu_status agpu_inflate(const agpu_blob *blob, void **bytes) {
    inflater in = {.words = blob->words.items};
    TRY(NEW(in.end, blob->size));
    *bytes = in.end;
    for (bool is_last = false; !is_last;) {
        is_last = take_bits(&in, 1);
        uint32_t kind = take_bits(&in, 2);
        if (kind) {
            take_coded_block(&in, kind == 1);
            continue;
        }
        in.position = ROUND_UP(in.position, 8);
        uint32_t stored = take_bits(&in, 32) & UINT16_MAX;
        UP_TO(i, stored) *in.end++ = (uint8_t)take_bits(&in, 8);
    }
    return ANYGPU_OK;
}

// Fletcher's, over 32-bit words. Only the last part of some data may end within a word.
void agpu_checksum(uint64_t sums[2], const void *data, size_t size) {
    const uint8_t *bytes = data;
    uint64_t plain = sums[0], weighted = sums[1];
    uint32_t word;
    UP_TO(i, size / 4) memcpy(&word, bytes + 4 * i, 4), weighted += plain += word;
    if (size % 4)
        word = 0, memcpy(&word, bytes + size / 4 * 4, size % 4), weighted += plain += word;
    sums[0] = plain, sums[1] = weighted;
}

// FNV-1a.
uint64_t agpu_hash(uint64_t hash, const void *data, size_t size) {
    UP_TO(i, size) hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001B3u;
    return hash;
}

bool agpu_has_word(const char *words, const char *word) {
    for (size_t length; words && *words; words += MAX(length, 1))
        if ((length = strcspn(words, ", \t\r\n")) == strlen(word) && !memcmp(words, word, length))
            return true;
    return false;
}

// The bits of an element of any type, as a signed integer.
int64_t agpu_element(const void *data, uint32_t item_size, size_t index) {
    uint64_t bits = 0, sign = (uint64_t)1 << (8 * item_size - 1);
    memcpy(&bits, (const uint8_t *)data + index * item_size, item_size);
    return (int64_t)((bits ^ sign) - sign);
}
