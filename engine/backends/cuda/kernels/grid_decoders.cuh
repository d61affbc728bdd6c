// The decoders of IQ2 and IQ3. Their blocks hold signs, and indices into a grid: a table of runs of 8 or 4 magnitudes.
// modules.py puts the grid of the module's one type before this, as GRID, four magnitudes to a word. It is at most
// 8 KiB, and is read through the first-level cache.

// For each row, word `at` of the grid, with the signs in the lowest four bits of `signs`.
DEV Words from_grid(Words at, Words signs) {
    Words negative = bit_per_byte(signs & 15, 0);
    UNROLL for (int row = 0; row < 4; row++)  // No magnitude is zero, so no byte carries into the next.
        at.of_row[row] = (__ldg(GRID + at.of_row[row]) ^ negative.of_row[row] * 255) + negative.of_row[row];
    return at;
}

// The first or last four of eight signs, of which `bits` has seven. The eighth makes the number of negative ones even.
DEV Words four_signs(Words bits, int last) {
    Words seven = bits & 127;
    UNROLL for (int row = 0; row < 4; row++) seven.of_row[row] |= __popc(seven.of_row[row]) << 7;
    return seven >> 4 * last;
}

// Every block starts with an f16 factor, and has scales that are odd multiples of it.
DEV float odd_scale(Block block, int row, u32 nibble, float unit) {
    return block.half(0, row) * unit * to_float(2 * nibble + 1);
}

DEV Scales iq2_scales(Block block, int byte, int group, int row) {
    u32 pair = block.bits(byte, 8 * group, 8, row);
    return {{odd_scale(block, row, pair & 15, 0.125f), odd_scale(block, row, pair >> 4, 0.125f)}, 0};
}

// A group is a word of four entries, then a word of 28 signs and a scale.
struct IQ2_XXS : CostlyFormat<66, false> {
    static DEV Words weights(Block block, int group, int half, int t, int first_row) {
        int entry = 2 * half + t / 2;
        Words index = block.words(2 + 8 * group, first_row) >> 8 * entry & 255;
        return from_grid(index * 2 + t % 2, four_signs(block.words(6 + 8 * group, first_row) >> 7 * entry, t % 2));
    }
    static DEV Scales scales(Block block, int group, int row) {
        return {{odd_scale(block, row, block.word(6 + 8 * group, row) >> 28, 0.125f), 0}, 0};
    }
};

// 64 bytes in which each entry has 9 bits and its signs 7; then a nibble of scale for each 16 weights.
struct IQ2_XS : CostlyFormat<74, false, true> {
    static DEV Words weights(Block block, int group, int half, int t, int first_row) {
        Words both = block.words(2 + 8 * group + 4 * half, first_row) >> t / 2 * 16;
        return from_grid((both & 511) * 2 + t % 2, four_signs(both >> 9, t % 2));
    }
    static DEV Scales scales(Block block, int group, int row) { return iq2_scales(block, 66, group, row); }
};

// 32 bytes of entries, 32 of signs, 8 with the entries' top two bits, and a nibble of scale for each 16 weights.
struct IQ2_S : CostlyFormat<82, false, true> {
    static DEV Words weights(Block block, int group, int half, int t, int first_row) {
        int entry = 2 * half + t / 2;
        Words low = block.words(2 + 4 * group, first_row) >> 8 * entry & 255;
        Words top = block.words(66 + group / 4 * 4, first_row) >> (group % 4 * 8 + 2 * entry) & 3;
        return from_grid((low | top << 8) * 2 + t % 2, block.words(34 + 4 * group, first_row) >> (16 * half + 4 * t));
    }
    static DEV Scales scales(Block block, int group, int row) { return iq2_scales(block, 74, group, row); }
};

// 64 bytes of entries, then for each group a word of 28 signs and a scale.
struct IQ3_XXS : CostlyFormat<98, false> {
    static DEV Words weights(Block block, int group, int half, int t, int first_row) {
        Words signs = four_signs(block.words(66 + 4 * group, first_row) >> 7 * (2 * half + t / 2), t % 2);
        return from_grid(block.words(2 + 8 * group + 4 * half, first_row) >> 8 * t & 255, signs);
    }
    static DEV Scales scales(Block block, int group, int row) {
        return {{odd_scale(block, row, block.word(66 + 4 * group, row) >> 28, 0.25f), 0}, 0};
    }
};

// 64 bytes of entries, 8 with their top bits, 32 of signs, and a nibble of scale for each group.
struct IQ3_S : CostlyFormat<110, false> {
    static DEV Words weights(Block block, int group, int half, int t, int first_row) {
        Words low = block.words(2 + 8 * group + 4 * half, first_row) >> 8 * t & 255;
        Words top = block.words(66 + group / 4 * 4, first_row) >> (group % 4 * 8 + 4 * half + t) & 1;
        return from_grid(low | top << 8, block.words(74 + 4 * group, first_row) >> (16 * half + 4 * t));
    }
    static DEV Scales scales(Block block, int group, int row) {
        return {{odd_scale(block, row, block.bits(106, 4 * group, 4, row), 1), 0}, 0};
    }
};
