// Quantises weights of F32, F16 or BF16 to Q8_0, in the layout of a GGUF file: an f16 scale, then 32 signed bytes.
//   Shapes:  whole blocks of 32 weights. No scratch.
//   Work:    one thread, one block at a time, in loops that the compiler vectorises.
//   Limit:   arithmetic, at about a nanosecond for each weight.
//   Checked: against the gguf package's quantiser.
#include <string.h>

#include "program.h"

INLINE float from_bits(uint32_t bits) {
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    return memcpy(&bits, &value, sizeof bits), bits;
}

// An f16's exponent is biased by 112 less than an f32's. Multiplying corrects that, for subnormals too.
INLINE float from_f16(uint16_t half) { return from_bits((half & 0x8000u) << 16 | (half & 0x7fffu) << 13) * 0x1p112f; }

// Rounds a scale, which is not negative, to the nearest f16, or to the largest if it is beyond that.
INLINE uint16_t to_f16(float scale) {
    uint32_t bits = to_bits(scale * 0x1p-112f), half = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    return half < 0x7bff ? half : 0x7bff;
}

enum { F32_ID = 0, BF16_ID = 30 };  // The GGUF ids of the types.

// Reads a block of weights into `values`, and returns their largest magnitude, which in each type has the largest bits.
INLINE float read_block(const void *source, int type, size_t block, float *values) {
    if (type == F32_ID) {
        int32_t largest = 0;
        memcpy(values, (const float *)source + block * BLOCK_VALUES, BLOCK_VALUES * sizeof *values);
        for (int at = 0; at < BLOCK_VALUES; at++) largest = max(largest, to_bits(values[at]) & 0x7fffffff);
        return from_bits(largest);
    }
    const uint16_t *halves = (const uint16_t *)source + block * BLOCK_VALUES;
    int16_t largest = 0;
    for (int at = 0; at < BLOCK_VALUES; at++) {
        int16_t magnitude = halves[at] & 0x7fff;
        largest = magnitude > largest ? magnitude : largest;
    }
    if (type == BF16_ID)
        for (int at = 0; at < BLOCK_VALUES; at++) values[at] = from_bits((uint32_t)halves[at] << 16);
    else
        for (int at = 0; at < BLOCK_VALUES; at++) values[at] = from_f16(halves[at]);
    return type == BF16_ID ? from_bits((uint32_t)largest << 16) : from_f16(largest);
}

EXPORT void quantise_q8_0(const void *source, int type, uint8_t *target, int blocks) {
    for (int block = 0; block < blocks; block++, target += 2 + BLOCK_VALUES) {
        float values[BLOCK_VALUES];
        float scale = read_block(source, type, block, values) / 127;
        float inverse = scale > 1e-30f ? 1 / scale : 0;
        int8_t codes[BLOCK_VALUES];
        // The addition leaves the nearest integer in the low bits.
        for (int at = 0; at < BLOCK_VALUES; at++) codes[at] = to_bits(values[at] * inverse + 0x1.8p23f);
        uint16_t half = to_f16(scale);
        memcpy(target, &half, sizeof half);
        memcpy(target + sizeof half, codes, sizeof codes);
    }
}
