// The kernels for any little-endian processor, in whatever 128-bit vectors the compiler can find for it.
#define LANES 4
#define REGISTERS 16
#define FETCH_LEVEL 1
#define KERNELS portable_kernels
#include "vector.h"

// This is not really fused: on a processor without FMA, the library's fmaf is a hundred times slower.
INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }

// Without FMA this build cannot match a card anyway, and `widen` needs denormals.
INLINE unsigned flush_denormals(void) { return 0; }
INLINE void restore_denormals(unsigned mode UNUSED) {}

// An f16's bits, shifted up into an f32, give the right value times 2^-112. That holds for subnormals too.
INLINE Floats widen(Halves f16) {
    Words bits = TO(Words, f16), moved = (bits & 0x7fff) << 13;
    Words not_finite = (Words)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
    return (Floats)((Words)((Floats)moved * 0x1p112f) | not_finite | (bits & 0x8000) << 16);
}

INLINE Halves narrow(Floats x) {
    Words bits = (Words)magnitude(x);
    Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    Words subnormal = (Words)TO(Ints, nearest(smaller(magnitude(x), splat(1)) * 0x1p24f));
    Words rounded = (Words)choose(magnitude(x) < 0x1p-14f, (Floats)subnormal, (Floats)normal);
    return TO(Halves, rounded | ((Words)x >> 16 & 0x8000));
}

INLINE Words load_bytes(const uint8_t *source) { return (Words){source[0], source[1], source[2], source[3]}; }
INLINE void store_bytes(int8_t *target, Ints x) {
    UNROLL for (int lane = 0; lane < LANES; lane++) target[lane] = x[lane];
}

INLINE Words gather(const uint16_t *table, int size, Words indices) { return gather_by_loads(table, size, indices); }

// look_up is one instruction on ARM. Elsewhere it is sixteen loads, which are kept out of line to keep the code small.
#if defined(__aarch64__)
#include <arm_neon.h>
INLINE Words look_up(Levels levels, Words codes) { return (Words)vqtbl1q_u8((uint8x16_t)levels, (uint8x16_t)codes); }
#else
static OUT_OF_LINE Levels each_level(Levels levels, Levels codes) {
    for (int at = 0; at < 16; at++) codes[at] = levels[codes[at]];
    return codes;
}
INLINE Words look_up(Levels levels, Words codes) { return (Words)each_level(levels, (Levels)codes); }
#endif

INLINE int dot_words(int bits UNUSED) { return 4; }
INLINE Ints dot_begin(Ints start, int bits UNUSED) { return start; }
INLINE Ints dot_end(Ints running, Ints start UNUSED, int bits UNUSED) { return running; }

// Multiplies in 16 bits, which every vector unit can: first the even bytes of each word, then the odd.
INLINE Ints dot(Ints sum, const Words *weights, int word_step, const int8_t *activations, int bits) {
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));
    int count = dot_words(bits), products_that_fit = min(2 * count, 1 << (8 - bits));
    UNROLL for (int first = 0; first < 2 * count; first += products_that_fit) {
        Shorts pairs = {0};
        UNROLL for (int product = first; product < first + products_that_fit; product++) {
            int word = product / 2, odd = product % 2;
            UnsignedShorts values = (UnsignedShorts)((Ints){0} + load_int(activations + 4 * word));
            Shorts q = (Shorts)(weights[word * word_step] >> 8 * odd & 0x00ff00ff);
            pairs += q * ((Shorts)(odd ? values : values << 8) >> 8);
        }
        sum += ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
    }
    return sum;
}

INLINE Ints dot_wide(Ints sum, Words weights, const int8_t *evens, const int8_t *odds, int bits UNUSED) {
    UNROLL for (int byte = 0; byte < 4; byte++) {
        int16_t value;
        memcpy(&value, (byte % 2 ? odds : evens) + byte / 2 * sizeof value, sizeof value);
        sum += (Ints)(weights >> 8 * byte & 0xff) * value;
    }
    return sum;
}
#define DOT_CENTRES_BYTES false

#include "kernels.h"
