// The decoders of the IQ1, IQ2 and IQ3 types. Their blocks hold signs, and indices into a codebook (the grid) whose
// entries are 8 or 4 values. Looking entries up limits their speed, so each is packed into 16 bits, and a lane looks up
// two at once. An entry holds each value's rank among the type's few distinct values, and the rank and the sign
// together give the weight.
#pragma once

#include "decoders.h"

// abi.py fills a grid before it loads a matrix of that type. An entry's even ranks are in its low byte and the odd ones
// in its high byte, lowest bits first. The symbols are weak so that all the instruction sets share one copy.
#define GRID(name, entries) EXPORT __attribute__((weak, aligned(64))) uint16_t grid_##name[entries + GATHER_PADDING]
GRID(iq1_s, 2048);
GRID(iq1_m, 2048);
GRID(iq2_xxs, 256);
GRID(iq2_xs, 512);
GRID(iq2_s, 1024);
GRID(iq3_xxs, 256);
GRID(iq3_s, 512);

#define ENTRIES(grid, indices) gather(grid, sizeof grid / sizeof *grid - GATHER_PADDING, indices)
#define BOTH_SIGNS(a, b, c, d, e, f, g, h) ((Levels){a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h})

// Spreads the low or the high entry of a pair over a word, so that rank j is at the bottom of byte j. Any rank j + 4 is
// four bits above it. The other bits are left over.
INLINE Words ranks_of(Words pair, int half, int rank_bits) {
    Words even = pair >> 16 * half, odd = shift_bit(pair, 16 * half + rank_bits, 16);
    return even ^ ((even ^ odd) & 0xffff0000);
}

// Returns bytes 0 and 2 of a word, or bytes 1 and 3, as a pair of indices. `tops` has their higher bits, in place.
INLINE Words index_pair(Words bytes, int first, Words tops) { return (bytes >> 8 * first & 0x00ff00ff) | tops; }

INLINE Words swap_bits(Words x, uint32_t lower_bits, int distance) {
    Words differing = (x ^ x >> distance) & lower_bits;
    return x ^ differing ^ differing << distance;
}

// Transposes 32 signs, so that each nibble's four come to lie in the four bytes, as the weights that they belong to do.
INLINE Words spread_signs(Words signs) { return swap_bits(swap_bits(signs, 0x0000cccc, 14), 0x00aa00aa, 7); }

// Returns four weights. `signs` are from `spread_signs`, and these weights' were in nibble `nibble` before that.
INLINE Words signed_levels(Levels levels, Words ranks, Words signs, int nibble) {
    return look_up(levels, ranks | (shift_bit(signs, nibble / 2 + nibble % 2 * 4, 3) & EACH_BYTE(8)));
}

// Adds the eighth sign to the seven in each byte. It is the one that makes the number of negative signs even.
INLINE Words with_eighth_signs(Words signs) {
    Words parity = signs ^ signs << 4;
    parity ^= parity << 2;
    return signs | ((parity ^ parity << 1) & EACH_BYTE(128));
}

INLINE Words signs_from_28_bits(Words packed) {
    Words signs = {0};
    UNROLL for (int byte = 0; byte < 4; byte++) signs |= packed << byte & 127u << 8 * byte;
    return with_eighth_signs(signs);
}

// Returns a group's scale, which is an odd multiple of `unit` times the f16 factor at the start of the block.
INLINE Floats odd_scale(Block block, Words nibble, float unit) {
    return times(widen(half_at(block, 0)) * unit, 2 * nibble + 1);
}

// Decodes entries `first` and `first + 2` of an IQ1 group. A weight is -1, 0 or 1, plus an eighth or, if the entry's
// `minus` is 1, less an eighth. It is counted in eighths, so that the shift needs no term of its own.
INLINE void iq1_pair(Words pair, int first, const Words minus[2], Group *group) {
    UNROLL for (int half = 0; half < 2; half++) {
        Words ranks = ranks_of(pair, half, 2), lowest = EACH_BYTE(9) - (-minus[half] & EACH_BYTE(2));
        group->q[2 * first + 4 * half] = (ranks << 3 & EACH_BYTE(24)) + lowest;
        group->q[2 * first + 4 * half + 1] = (ranks >> 1 & EACH_BYTE(24)) + lowest;
    }
}

// 32 bytes of entries; then 16 bits for each group: its entries' top three bits, three of scale, and the shift's sign.
INLINE Group decode_iq1_s(Block block, int index) {
    Words rest = bits_at(block, 34, 16 * index, 16), minus[] = {rest >> 15, rest >> 15};
    Group group = {.scale = {odd_scale(block, rest >> 12 & 7, 0.125f)}};
    UNROLL for (int first = 0; first < 2; first++) {
        Words tops = (rest << (8 - 3 * first) & 0x700) | (rest << (18 - 3 * first) & 0x7000000);
        iq1_pair(ENTRIES(grid_iq1_s, index_pair(word_at(block, 2 + 4 * index), first, tops)), first, minus, &group);
    }
    return group;
}

// 32 bytes of entries; a nibble for each, with its top three bits and its shift's sign; then four 16-bit fields. Each
// of those has four 3-bit scales, for 16 weights each, and a nibble of the f16 factor.
INLINE Group decode_iq1_m(Block block, int index) {
    Words nibbles = (word_at(block, 48) >> 12 & 0x000f000f) | (word_at(block, 52) >> 4 & 0x0f000f00);
    Floats factor = widen(TO(Halves, nibbles | nibbles >> 12)) * 0.125f;
    Words scales = bits_at(block, 48, index / 2 * 16 + index % 2 * 6, 6), rest = bits_at(block, 32, 16 * index, 16);
    Group group = {.scale = {times(factor, 2 * (scales & 7) + 1), times(factor, 2 * (scales >> 3) + 1)}};
    UNROLL for (int first = 0; first < 2; first++, rest >>= 4) {
        Words tops = (rest << 8 & 0x700) | (rest << 16 & 0x7000000), minus[] = {rest >> 3 & 1, rest >> 11 & 1};
        iq1_pair(ENTRIES(grid_iq1_m, index_pair(word_at(block, 4 * index), first, tops)), first, minus, &group);
    }
    return group;
}

// Decodes an IQ2 group from two pairs of entries: 0 and 1 and then 2 and 3 if they are `adjacent`, or else 0 and 2 and
// then 1 and 3. In both cases, the signs of pair p are in bytes p and p + 2.
INLINE Group iq2_group(const Words pairs[2], bool adjacent, Words signs, Floats first_scale, Floats second_scale) {
    Group group = {.scale = {first_scale, second_scale}};
    Levels levels = BOTH_SIGNS(8, 25, 43, 0, 0, 0, 0, 0) + 64;
    signs = spread_signs(signs);
    UNROLL for (int word = 0; word < 8; word++) {
        int entry = word / 2, pair = adjacent ? entry / 2 : entry % 2, half = adjacent ? entry % 2 : entry / 2;
        Words ranks = ranks_of(pairs[pair], half, 2) >> word % 2 * 4 & EACH_BYTE(3);
        group.q[word] = signed_levels(levels, ranks, signs, 2 * pair + 4 * half + word % 2);
    }
    return group;
}

// A group is a word of four entries, then a word of 28 signs and a scale.
INLINE Group decode_iq2_xxs(Block block, int index) {
    Words bytes = word_at(block, 2 + 8 * index), rest = word_at(block, 6 + 8 * index);
    Words pairs[] = {ENTRIES(grid_iq2_xxs, bytes), ENTRIES(grid_iq2_xxs, bytes >> 8)};
    Floats scale = odd_scale(block, rest >> 28, 0.125f);
    return iq2_group(pairs, false, signs_from_28_bits(rest), scale, scale);
}

// 64 bytes in which each entry has 9 bits and its signs 7; then a nibble of scale for each 16 weights.
INLINE Group decode_iq2_xs(Block block, int index) {
    Words first = word_at(block, 2 + 8 * index), second = word_at(block, 6 + 8 * index);
    Words pairs[] = {ENTRIES(grid_iq2_xs, first), ENTRIES(grid_iq2_xs, second)};
    Words signs = with_eighth_signs((first >> 9 & 0x007f007f) | (second >> 1 & 0x7f007f00));
    Words scales = bits_at(block, 66, 8 * index, 8);
    return iq2_group(pairs, true, signs, odd_scale(block, scales & 15, 0.125f), odd_scale(block, scales >> 4, 0.125f));
}

// 32 bytes of entries, 32 of signs, 8 with the entries' top two bits, and a nibble of scale for each 16 weights.
INLINE Group decode_iq2_s(Block block, int index) {
    Words pairs[2], tops = bits_at(block, 66, 8 * index, 8), scales = bits_at(block, 74, 8 * index, 8);
    UNROLL for (int first = 0; first < 2; first++) {
        Words own_tops = (tops | tops << 12) << (8 - 2 * first) & 0x03000300;
        pairs[first] = ENTRIES(grid_iq2_s, index_pair(word_at(block, 2 + 4 * index), first, own_tops));
    }
    return iq2_group(pairs, false, word_at(block, 34 + 4 * index), odd_scale(block, scales & 15, 0.125f),
                     odd_scale(block, scales >> 4, 0.125f));
}

// Decodes words `word` and `word + 2` of an IQ3 group. `signs` are from `spread_signs`.
INLINE void iq3_pair(Words pair, int word, Levels levels, Words signs, Group *group) {
    UNROLL for (int half = 0; half < 2; half++, word += 2)
        group->q[word] = signed_levels(levels, ranks_of(pair, half, 4) & EACH_BYTE(7), signs, word);
}

// 64 bytes of entries, then for each group a word of 28 signs and a scale.
INLINE Group decode_iq3_xxs(Block block, int index) {
    Words rest = word_at(block, 66 + 4 * index), signs = spread_signs(signs_from_28_bits(rest));
    Group group = {.scale = {odd_scale(block, rest >> 28, 0.25f)}};
    UNROLL for (int pair = 0; pair < 4; pair++) {
        int word = pair / 2 * 4 + pair % 2;
        Words indices = word_at(block, 2 + 8 * index + pair / 2 * 4) >> pair % 2 * 8;
        iq3_pair(ENTRIES(grid_iq3_xxs, indices), word, BOTH_SIGNS(4, 12, 20, 28, 36, 44, 52, 62) + 64, signs, &group);
    }
    return group;
}

// 64 bytes of entries, 8 with their top bits, 32 of signs, and a nibble of scale for each group.
INLINE Group decode_iq3_s(Block block, int index) {
    Words tops = bits_at(block, 66, 8 * index, 8), signs = spread_signs(word_at(block, 74 + 4 * index));
    Group group = {.scale = {odd_scale(block, bits_at(block, 106, 4 * index, 4), 1)}};
    UNROLL for (int pair = 0; pair < 4; pair++) {
        int word = pair / 2 * 4 + pair % 2;
        Words own_tops = (tops | tops << 14) << (8 - word) & 0x01000100;
        Words indices = index_pair(word_at(block, 2 + 8 * index + pair / 2 * 4), pair % 2, own_tops);
        iq3_pair(ENTRIES(grid_iq3_s, indices), word, BOTH_SIGNS(1, 3, 5, 7, 9, 11, 13, 15) + 16, signs, &group);
    }
    return group;
}
