// One decoder for each weight type. That is all a new type needs, beside its line in layout.h.
// A decoder reads like the scalar description of its block, because each lane is another row of the panel.
#pragma once

#include "layout.h"
#include "vector.h"

// One block of LANES rows.
typedef struct {
    const uint8_t *panel_block;
    int first_row;
} Block;

// 32 consecutive weights of each row, one to a byte.
typedef struct {
    Words q[8];
    Floats scale[2];  // The second is only for types with a scale per half.
    Floats offset;
} Group;

typedef Group Decoder(Block block, int group);
typedef Floats FloatDecoder(Block block);

#define EACH_BYTE(value) ((value) * 0x01010101u)

INLINE Words word_at(Block block, int byte) {
    return load_words(block.panel_block + byte * PANEL_ROWS + 4 * block.first_row);
}

INLINE Halves half_at(Block block, int byte) {
    return load_halves(block.panel_block + byte * PANEL_ROWS + 2 * block.first_row);
}

INLINE Floats decode_f32(Block block) { return (Floats)word_at(block, 0); }
INLINE Floats decode_f16(Block block) { return widen(half_at(block, 0)); }
INLINE Floats decode_bf16(Block block) { return (Floats)(TO(Words, half_at(block, 0)) << 16); }

// An f16 scale, perhaps an f16 offset, perhaps a word of fifth bits, then 16 bytes: low nibbles first, then high.
INLINE Group decode_nibbles(Block block, bool has_offset, bool has_fifth_bits) {
    Group group = {.scale = {widen(half_at(block, 0))}};
    if (has_offset) group.offset = widen(half_at(block, 2));
    int fifth_bits_at = has_offset ? 4 : 2, nibbles_at = fifth_bits_at + (has_fifth_bits ? 4 : 0);
    UNROLL for (int word = 0; word < 8; word++) {
        group.q[word] = word_at(block, nibbles_at + word % 4 * 4) >> word / 4 * 4 & EACH_BYTE(15);
        if (has_fifth_bits)  // The multiplication sends each of four neighbouring bits to a byte of its own.
            group.q[word] |= (word_at(block, fifth_bits_at) >> 4 * word & 15) * 0x02040810 & EACH_BYTE(16);
    }
    return group;
}

#define ONLY_GROUP int only_group __attribute__((unused))
INLINE Group decode_q4_0(Block block, ONLY_GROUP) { return decode_nibbles(block, false, false); }
INLINE Group decode_q4_1(Block block, ONLY_GROUP) { return decode_nibbles(block, true, false); }
INLINE Group decode_q5_0(Block block, ONLY_GROUP) { return decode_nibbles(block, false, true); }
INLINE Group decode_q5_1(Block block, ONLY_GROUP) { return decode_nibbles(block, true, true); }

INLINE Group decode_q8_0(Block block, ONLY_GROUP) {
    Group group = {.scale = {widen(half_at(block, 0))}};
    UNROLL for (int word = 0; word < 8; word++) group.q[word] = word_at(block, 2 + 4 * word) ^ EACH_BYTE(128);
    return group;
}

// Q4_K and Q5_K begin alike: two f16 factors, then 12 bytes with a 6-bit scale and minimum for each of 8 groups.
// Groups 0 to 3 have a byte each. Groups 4 to 7 have a nibble, and the two spare bits of those bytes.
INLINE Floats six_bit_factor(Block block, int index, int which) {
    Words own = word_at(block, 4 + 4 * which), nibbles = word_at(block, 12) >> 4 * which;
    Words bytes = index < 4 ? own : (nibbles & EACH_BYTE(15)) | (own >> 2 & EACH_BYTE(48));
    return widen(half_at(block, 2 * which)) * TO(Floats, (Ints)(bytes >> index % 4 * 8 & 63));
}

INLINE Group decode_k_nibbles(Block block, int index, int nibbles_at) {
    Group group = {.scale = {six_bit_factor(block, index, 0)}, .offset = -six_bit_factor(block, index, 1)};
    UNROLL for (int word = 0; word < 8; word++)
        group.q[word] = word_at(block, nibbles_at + index / 2 * 32 + 4 * word) >> index % 2 * 4 & EACH_BYTE(15);
    return group;
}

INLINE Group decode_q4_k(Block block, int index) { return decode_k_nibbles(block, index, 16); }

INLINE Words shift_bit(Words words, int from, int to) { return from > to ? words >> (from - to) : words << (to - from); }

INLINE Group decode_q5_k(Block block, int index) {
    Group group = decode_k_nibbles(block, index, 48);
    UNROLL for (int word = 0; word < 8; word++)
        group.q[word] |= shift_bit(word_at(block, 16 + 4 * word), index, 4) & EACH_BYTE(16);
    return group;
}

// 128 bytes of nibbles, 64 of the top two bits, a signed byte of scale for each 16 weights, and an f16 factor.
INLINE Group decode_q6_k(Block block, int index) {
    Group group = {0};
    int half = index / 4, quarter = index % 4;
    UNROLL for (int word = 0; word < 8; word++) {
        Words low = word_at(block, 64 * half + quarter % 2 * 32 + 4 * word) >> quarter / 2 * 4;
        Words high = shift_bit(word_at(block, 128 + 32 * half + 4 * word), 2 * quarter, 4);
        group.q[word] = (low & EACH_BYTE(15)) | (high & EACH_BYTE(48));
    }
    UNROLL for (int run = 0; run < 2; run++) {
        int byte = 2 * index + run;
        Ints scale = (Ints)(word_at(block, 192 + byte / 4 * 4) << (24 - byte % 4 * 8)) >> 24;
        group.scale[run] = widen(half_at(block, 208)) * TO(Floats, scale);
    }
    return group;
}
