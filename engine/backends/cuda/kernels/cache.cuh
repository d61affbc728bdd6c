// How keys and values lie in a page, for each cache type, and the store for pages that are not all f16.
// modules.py puts KEY_BITS, VALUE_BITS and WINDOWED before this.
//   Shapes:  each KV head has a sheet of keys, then one of values. An f16 sheet is [token][dimension]. A quantised one
//            has its codes in that order, in pieces of 8, and then an f16 scale for each 32. No scratch.
//   Work:    a thread stores one key and one value, so a warp rotates and encodes a block. A thread decodes a piece.
//   Limit:   the latency of a launch for the store. Decoding takes two or three instructions for each value.
//   Checked: against oracle/cache.py, which explains the types. Codes and scales match bit for bit.
constexpr int F16_BITS = 16, PIECE_VALUES = 8;
constexpr double INVERSE_ROOT_32 = 0.17677669529663687;
constexpr u32 TQ3_LOW = 0x7358390e, TQ3_HIGH = 0xf2c7a88d;  // 128 + the levels: ±13, ±40, ±71 and ±114.

// The orthonormal Hadamard transform across a warp, if the type has it. It is its own inverse.
template <int BITS> DEV float rotated(float x) {
    if (BITS == F16_BITS) return x;
    UNROLL for (int distance = 1; distance < WARP; distance *= 2)
        x = __shfl_xor_sync(ALL_LANES, x, distance) + (lane_id() & distance ? -x : x);
    return x * (float)INVERSE_ROOT_32;
}

struct Encoded {
    float scale;
    u32 code;
};

template <int BITS> DEV Encoded encode_by_extreme(float x) {
    float top = across_lanes(x, Largest()), depth = across_lanes(-x, Largest()), extreme = top >= depth ? top : -depth;
    float scale = BITS == 8 ? fabsf(extreme) / 127 : extreme / -8, inverse = fabsf(scale) > 1e-30f ? 1 / scale : 0;
    return {scale, (u32)min((int)rintf(x * inverse) + (1 << (BITS - 1)), (1 << BITS) - 1)};
}

DEV float tq3_level(int code) { return (int)((code < 4 ? TQ3_LOW : TQ3_HIGH) >> code % 4 * 8 & 255) - 128; }
DEV float length_of(float x) { return sqrtf(across_lanes(x * x, Sum())); }

DEV Encoded encode_by_length(float x) {
    float length = length_of(x), unit = length * (float)(INVERSE_ROOT_32 / 53);
    u32 code = 0;
    UNROLL for (int below = 0; below < 7; below++) code += x > unit * ((tq3_level(below) + tq3_level(below + 1)) / 2);
    return {length / length_of(tq3_level(code)), code};
}

// Eight values of one token. Their bits are placed so that decoding is a few masks and byte permutations.
template <int BITS> struct Piece {
    uint2 codes;
    u32 scale;

    // What the code of value j adds to a piece.
    DEV static u64 placed(u64 code, int j) {
        if (BITS == 8) return code << 8 * j;
        if (BITS == 4) return code << (j / 2 * 4 + j % 2 * 16);
        return (code & 3) << (j % 4 * 4 + j / 4 * 2) | code >> 2 << (16 + j % 2 * 4 + (j & 2) + j / 4);
    }

    // Values 2 pair and 2 pair + 1, as unsigned integers, in the halves of a word.
    DEV u32 integers(int pair) const {
        if (BITS == 4) return codes.x >> 4 * pair & 0x000f000f;
        u32 bytes = pair < 2 ? codes.x : codes.y;
        if (BITS == 3) {
            u32 low = codes.x >> pair / 2 * 2 & 0x3333, high = (codes.y | codes.y << 6) << (2 - pair / 2) & 0x4444;
            bytes = __byte_perm(TQ3_LOW, TQ3_HIGH, low | high);
        }
        return __byte_perm(bytes, 0, pair % 2 ? 0x4342 : 0x4140);
    }

    // An integer under 1024, put in the mantissa of the f16 1024, is added to it.
    DEV uint4 as_f16() const {
        constexpr u32 BOTH = 0x00010001, OF_1024 = 0x6400 * BOTH, ZERO = OF_1024 | (BITS == 4 ? 8 : 128) * BOTH;
        auto pair = [&](int index) { return scaled_pair(integers(index) | OF_1024, ZERO, scale * BOTH); };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};

// A value's index is token * dim + its dimension.
template <int BITS> struct Sheet {
    static constexpr int BYTES_PER_DIM = PAGE_TOKENS * BITS / 8 + (BITS < F16_BITS) * 2 * PAGE_TOKENS / BLOCK_VALUES;
    u8* bytes;
    int dim;

    DEV u8* piece_at(u32 index) const { return bytes + index / PIECE_VALUES * BITS; }
    DEV u16* scale_at(u32 index) const { return (u16*)(bytes + PAGE_TOKENS * BITS / 8 * dim) + index / BLOCK_VALUES; }

    DEV Piece<BITS> load(int index) const {
        const u8* at = piece_at(index);
        u32 scale = __ldg(scale_at(index));
        if (BITS == 8) return {__ldg((const uint2*)at), scale};
        if (BITS == 4) return {{__ldg((const u32*)at)}, scale};
        return {{__ldg(at) | (u32)__ldg(at + 1) << 8, __ldg(at + 2)}, scale};
    }

    // By a whole warp, with 32 consecutive values.
    DEV void store(int index, float value) const {
        if constexpr (BITS == F16_BITS) {
            ((u16*)bytes)[index] = saturated(value);
        } else {
            value = fminf(fmaxf(rotated<BITS>(value), -8192.f), 8192.f);
            Encoded encoded = BITS == 3 ? encode_by_length(value) : encode_by_extreme<BITS>(value);
            int j = index % PIECE_VALUES;
            u64 piece = across_lanes<PIECE_VALUES>(Piece<BITS>::placed(encoded.code, j), Sum());
            if (j < BITS) piece_at(index)[j] = piece >> 8 * j;
            if (lane_id() == 0) *scale_at(index) = f2h(encoded.scale);
        }
    }
};

template <bool VALUES> constexpr int BITS_OF = VALUES ? VALUE_BITS : KEY_BITS;

// `layer` is where the layer's part of a page starts.
template <bool VALUES> DEV Sheet<BITS_OF<VALUES>> sheet_in(u8* layer, int kv_head, int dim) {
    constexpr int KEY_BYTES = Sheet<KEY_BITS>::BYTES_PER_DIM, VALUE_BYTES = Sheet<VALUE_BITS>::BYTES_PER_DIM;
    return {layer + (kv_head * (KEY_BYTES + VALUE_BYTES) + VALUES * KEY_BYTES) * dim, dim};
}

KERNEL(256) encode_and_store(Op op, const Step* step) {
    int column = column_id();
    if ((int)blockIdx.x >= step->row_count || column >= op.x_width) return;
    const Row& row = step->rows[blockIdx.x];
    u8* layer = step->pages[row.first_page + row.slot / PAGE_TOKENS] + op.kv_offset;
    int dim = op.head_dim, head = column / dim, index = row.slot % PAGE_TOKENS * dim + column % dim;
    float key = row_of(step, op.x, op.x_width, blockIdx.x)[column];
    float value = row_of(step, op.other, op.x_width, blockIdx.x)[column];
    sheet_in<false>(layer, head, dim).store(index, key);
    sheet_in<true>(layer, head, dim).store(index, value);
}
