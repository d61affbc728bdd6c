// Vectors of LANES values, in the compiler's vector extensions, so that each kernel is written only once. Each isa_*.c
// file defines the sizes, includes this file, defines the primitives declared here, and includes kernels.h.
#pragma once

#include <math.h>
#include <string.h>

#include "program.h"

enum { LANE_BITS = __builtin_ctz(LANES) };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Levels __attribute__((vector_size(16)));

INLINE Floats fused(Floats a, Floats b, Floats c);  // a * b + c
INLINE Floats larger(Floats a, Floats b);           // Returns b if either is NaN.
INLINE Floats smaller(Floats a, Floats b);          // Returns b if either is NaN.
INLINE Floats widen(Halves f16);
INLINE Halves narrow(Floats x);  // Rounds to the nearest f16. x must be within the range of f16.
INLINE Words look_up(Levels levels, Words codes);  // Replaces each byte, which must be under 16, with that level.
// Replaces each 16-bit half of a lane, modulo `size`, with that entry of the table. `size` is a power of two, from 64.
INLINE Words gather(const uint16_t *table, int size, Words indices);
enum { GATHER_PADDING = 1 };  // The entries that `gather` may read past the table's end.
INLINE Words load_bytes(const uint8_t *source);  // Loads one byte into each lane.
INLINE void store_bytes(int8_t *target, Ints x);  // Stores one byte from each lane.

// The first makes this thread treat denormals as zero, as a card does, and returns the mode for the second to restore.
INLINE unsigned flush_denormals(void);
INLINE void restore_denormals(unsigned mode);

// These compute an exact dot product of up to 8 words of weights with 4 activations for each word. The weights are
// unsigned bytes under 2^bits, except that 8-bit weights are signed if DOT_CENTRES_BYTES is set. The work is divided
// into calls so that a caller can interleave several dot products. The format of `running` is private to each
// instruction set.
INLINE int dot_words(int bits);  // The number of words that each call of `dot` takes: 1, 2 or 4.
INLINE Ints dot_begin(Ints start, int bits);
INLINE Ints dot(Ints running, const Words *weights, int word_step, const int8_t *activations, int bits);
INLINE Ints dot_end(Ints running, Ints start, int bits);

// Adds the dot product of one word of weights with four 16-bit activations. `evens` points to the first and third
// activations, and `odds` to the second and fourth.
INLINE Ints dot_wide(Ints running, Words weights, const int8_t *evens, const int8_t *odds, int bits);

#define TO(type, vector) __builtin_convertvector(vector, type)
#define DEFINE_LOAD(name, type)               \
    INLINE type name(const void *source) {    \
        type value;                           \
        memcpy(&value, source, sizeof value); \
        return value;                         \
    }
DEFINE_LOAD(load, Floats)
DEFINE_LOAD(load_words, Words)
DEFINE_LOAD(load_halves, Halves)
DEFINE_LOAD(load_int, int32_t)

// Does what `gather` does, for an instruction set that has no such instruction.
INLINE Words gather_by_loads(const uint16_t *table, int size, Words indices) {
    typedef uint16_t Entries __attribute__((vector_size(4 * LANES)));
    Entries entries = (Entries)indices & (uint16_t)(size - 1);
    UNROLL for (int at = 0; at < 2 * LANES; at++) entries[at] = table[entries[at]];
    return (Words)entries;
}

// Prefetches into the cache of level FETCH_LEVEL. The address does not have to be valid.
INLINE void fetch_soon(const void *base, intptr_t offset) {
    __builtin_prefetch((void *)((intptr_t)base + offset), 0, 4 - FETCH_LEVEL);
}

// Prefetches a line that will be read only once, so that it does not displace others from the outer caches.
INLINE void fetch_once(const void *base, intptr_t offset) {
    __builtin_prefetch((void *)((intptr_t)base + offset), 0, 0);
}

INLINE void store(float *target, Floats x) { memcpy(target, &x, sizeof x); }
INLINE Floats splat(float value) { return value - (Floats){0}; }

static __attribute__((cold)) OUT_OF_LINE Floats load_fewer(const float *source, int count, float filler) {
    Floats x = splat(filler);
    memcpy(&x, source, count * sizeof(float));
    return x;
}

static __attribute__((cold)) OUT_OF_LINE void store_fewer(void *target, int count, Floats x) {
    memcpy(target, &x, count * sizeof(float));
}

// Loads up to `count` values, for the end of a row. `count` may exceed LANES. The remaining lanes get `filler`.
INLINE Floats load_some(const float *source, int count, float filler) {
    return count >= LANES ? load(source) : load_fewer(source, count, filler);
}

INLINE void store_some(void *target, int count, Floats x) {
    count >= LANES ? store(target, x) : store_fewer(target, count, x);
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Words lane_numbers(void) {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_words(numbers);
}

// Each lane gets the value of the lane whose number differs from its own by `distance`, a power of two.
INLINE Floats exchange(Floats x, int distance) {
#if defined(__clang__)
    Floats exchanged;
    UNROLL for (int lane = 0; lane < LANES; lane++) exchanged[lane] = x[lane ^ distance];
    return exchanged;
#else
    return __builtin_shuffle(x, lane_numbers() ^ (uint32_t)distance);
#endif
}

INLINE float sum_of_lanes(Floats x) {
    UNROLL for (int bit = 0; bit < LANE_BITS; bit++) x += exchange(x, 1 << bit);
    return x[0];
}

INLINE float largest_lane(Floats x) {
    UNROLL for (int bit = 0; bit < LANE_BITS; bit++) x = larger(x, exchange(x, 1 << bit));
    return x[0];
}

// Rounds to the nearest integer, ties to even, for |x| < 2^22. The addition pushes the fraction out of the mantissa.
INLINE Floats nearest(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// Returns e^x with a relative error under 3e-7, as 2^n times a Taylor series in the remainder. The result is exactly 1
// at 0, and exactly 0 below -87. CpuExponential in cuda/kernels/expert_matmuls.cu must give the same bits.
INLINE Floats exponential(Floats x) {
    Floats bounded = smaller(larger(x, splat(-87)), splat(88));
    // Adding this rounds as in `nearest`, and leaves 2^n's exponent field in the low bits.
    float shift = 0x1.8p23f + 127;
    Floats shifted = fused(bounded, splat(1.44269504f), splat(shift)), n = shifted - shift;
    Floats rest = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), bounded));  // ln 2, in two parts
    static const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = splat(1 / 720.f);
    UNROLL for (int term = 0; term < 6; term++) series = fused(series, rest, splat(terms[term]));
    return (Floats)((Ints)(series * (Floats)((Words)shifted << 23)) & ~(x < -87.f));
}
