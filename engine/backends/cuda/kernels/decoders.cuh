// One decoder for each weight type, which is all that a new type needs.
//
// Matrices lie in the panels of engine/backends/cpu/native/layout.h: a block's field at byte n is at byte 32 n of the
// panel's block, repeated for 32 rows. So one 16-byte load gives a lane the same word of four neighbouring rows.
// Weights are taken in groups of 32, which are 8 words of 4. A weight is scale * q + offset, with q a signed byte.

// One word of each of four rows.
struct Words {
    u32 of_row[4];
};

#define WORDWISE(operation)                                                               \
    DEV Words operator operation(Words words, u32 operand) {                              \
        UNROLL for (int row = 0; row < 4; row++) words.of_row[row] operation## = operand; \
        return words;                                                                     \
    }
WORDWISE(>>) WORDWISE(<<) WORDWISE(&) WORDWISE(^) WORDWISE(+) WORDWISE(*)

DEV Words operator|(Words words, Words others) {
    UNROLL for (int row = 0; row < 4; row++) words.of_row[row] |= others.of_row[row];
    return words;
}

struct Scales {
    float scale[2];  // The second is only for types with a scale for each 16 weights.
    float offset;
};

struct Block {
    const u8* bytes;

    DEV Words words(int byte, int first_row) const {
        uint4 loaded = __ldg((const uint4*)(bytes + byte * PANEL_ROWS + 4 * first_row));
        return {{loaded.x, loaded.y, loaded.z, loaded.w}};
    }
    DEV u32 word(int byte, int row) const { return __ldg((const u32*)(bytes + byte * PANEL_ROWS) + row); }
    DEV float half(int byte, int row) const { return h2f(__ldg((const u16*)(bytes + byte * PANEL_ROWS) + row)); }
};

constexpr u32 EACH_BYTE = 0x01010101;

DEV Words centred(Words q, u32 zero) { return (q + (128 - zero) * EACH_BYTE) ^ 128 * EACH_BYTE; }
DEV Words shift_bit(Words words, int from, int to) { return from > to ? words >> (from - to) : words << (to - from); }

// Exact for |value| < 2^22. An addition is four times as fast as the conversion instruction on consumer cards.
constexpr int FLOAT_BIAS = 0x4b400000;
DEV float unbiased(int value_plus_bias) { return __int_as_float(value_plus_bias) - __int_as_float(FLOAT_BIAS); }
DEV float to_float(int value) { return unbiased(value + FLOAT_BIAS); }

template <int WEIGHTS, int BYTES, bool OFFSET, bool HALVES = false> struct Format {
    static constexpr int GROUPS = WEIGHTS / BLOCK_VALUES, PANEL_BYTES = BYTES * PANEL_ROWS;
    static constexpr bool HAS_OFFSET = OFFSET, SCALE_PER_HALF = HALVES;
};

// `weights` gives word 4 * half + t of a group, for four rows. `half` and `group` are known when compiling.

// An f16 scale, perhaps an f16 offset, perhaps a word of fifth bits, then 16 bytes: low nibbles first, then high.
template <bool OFFSET, bool FIFTH_BITS> struct Nibbles : Format<32, 18 + 2 * OFFSET + 4 * FIFTH_BITS, OFFSET> {
    static DEV Words weights(Block block, int, int half, int t, int first_row) {
        constexpr int fifth_bits_at = 2 + 2 * OFFSET, nibbles_at = fifth_bits_at + 4 * FIFTH_BITS;
        Words q = block.words(nibbles_at + 4 * t, first_row) >> 4 * half & 15 * EACH_BYTE;
        if (FIFTH_BITS)  // The multiplication sends each of four neighbouring bits to a byte of its own.
            q = q | ((block.words(fifth_bits_at, first_row) >> (16 * half + 4 * t) & 15) * 0x02040810 & 16 * EACH_BYTE);
        return OFFSET ? q : centred(q, FIFTH_BITS ? 16 : 8);
    }
    static DEV Scales scales(Block block, int, int row) {
        return {{block.half(0, row), 0}, OFFSET ? block.half(2, row) : 0};
    }
};

struct Q4_0 : Nibbles<false, false> {};
struct Q4_1 : Nibbles<true, false> {};
struct Q5_0 : Nibbles<false, true> {};
struct Q5_1 : Nibbles<true, true> {};

struct Q8_0 : Format<32, 34, false> {
    static DEV Words weights(Block block, int, int half, int t, int first_row) {
        return block.words(2 + 16 * half + 4 * t, first_row);
    }
    static DEV Scales scales(Block block, int, int row) { return {{block.half(0, row), 0}, 0}; }
};

// Two f16 factors; 12 bytes with a 6-bit scale and minimum for each of 8 groups; perhaps 32 of fifth bits; nibbles.
template <bool FIFTH_BITS> struct KNibbles : Format<256, 144 + 32 * FIFTH_BITS, true> {
    static DEV Words weights(Block block, int group, int half, int t, int first_row) {
        int at = 16 + 16 * half + 4 * t;
        Words q = block.words(at + 32 * FIFTH_BITS + group / 2 * 32, first_row) >> group % 2 * 4 & 15 * EACH_BYTE;
        return FIFTH_BITS ? q | (shift_bit(block.words(at, first_row), group, 4) & 16 * EACH_BYTE) : q;
    }
    // Groups 0 to 3 have a byte each. Groups 4 to 7 have a nibble, and the two spare bits of those bytes.
    static DEV float factor(Block block, int group, int row, int which) {
        u32 own = block.word(4 + 4 * which, row), nibbles = block.word(12, row) >> 4 * which;
        u32 bytes = group < 4 ? own : (nibbles & 15 * EACH_BYTE) | (own >> 2 & 48 * EACH_BYTE);
        return block.half(2 * which, row) * to_float(bytes >> group % 4 * 8 & 63);
    }
    static DEV Scales scales(Block block, int group, int row) {
        return {{factor(block, group, row, 0), 0}, -factor(block, group, row, 1)};
    }
};

struct Q4_K : KNibbles<false> {};
struct Q5_K : KNibbles<true> {};

// 128 bytes of nibbles, 64 of the top two bits, a signed byte of scale for each 16 weights, and an f16 factor.
struct Q6_K : Format<256, 210, false, true> {
    static DEV Words weights(Block block, int group, int half, int t, int first_row) {
        int at = 16 * half + 4 * t, quarter = group % 4;
        Words low = block.words(group / 4 * 64 + quarter % 2 * 32 + at, first_row) >> quarter / 2 * 4;
        Words high = shift_bit(block.words(128 + group / 4 * 32 + at, first_row), 2 * quarter, 4);
        return centred((low & 15 * EACH_BYTE) | (high & 48 * EACH_BYTE), 32);
    }
    static DEV Scales scales(Block block, int group, int row) {
        u32 pair = block.word(192 + group / 2 * 4, row) >> group % 2 * 16;
        float factor = block.half(208, row);
        return {{factor * to_float((signed char)pair), factor * to_float((signed char)(pair >> 8))}, 0};
    }
};

// A float type's block is one column. `values` gives it for four rows.
struct F32 {
    static constexpr int GROUPS = 0, PANEL_BYTES = 4 * PANEL_ROWS;
    static DEV void values(Block block, int first_row, float (&values)[4]) {
        Words words = block.words(0, first_row);
        UNROLL for (int row = 0; row < 4; row++) values[row] = __uint_as_float(words.of_row[row]);
    }
};

template <bool IEEE> struct Halves {
    static constexpr int GROUPS = 0, PANEL_BYTES = 2 * PANEL_ROWS;
    static DEV void values(Block block, int first_row, float (&values)[4]) {
        uint2 pairs = __ldg((const uint2*)(block.bytes + 2 * first_row));
        UNROLL for (int row = 0; row < 4; row++) {
            u32 bits = (row < 2 ? pairs.x : pairs.y) >> row % 2 * 16;
            values[row] = IEEE ? h2f(bits) : __uint_as_float(bits << 16);
        }
    }
};

struct F16 : Halves<true> {};
struct BF16 : Halves<false> {};

template <class Type> DEV int blocks_in(int columns) {
    return Type::GROUPS ? columns / (Type::GROUPS * BLOCK_VALUES + !Type::GROUPS) : columns;
}

template <class Type> DEV Block block_of(const u8* matrix, int columns, int panel, int block) {
    return {matrix + ((i64)panel * blocks_in<Type>(columns) + block) * Type::PANEL_BYTES};
}

// Without indexing by a variable, which would move the array out of registers.
template <class T> DEV T one_of(const T (&four)[4], int index) {
    return index < 2 ? (index == 0 ? four[0] : four[1]) : (index == 2 ? four[2] : four[3]);
}
