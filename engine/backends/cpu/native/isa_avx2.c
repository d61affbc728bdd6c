// The kernels for x86-64 with AVX2, FMA and F16C (Haswell, Zen and later).
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNELS avx2_kernels
#include "x86_256_bits.h"

// maddubs gives 16-bit sums of two products. The sums stay in 16 bits for as long as they cannot overflow, which for
// weights of up to 4 bits is the whole block.
INLINE __m256i add_pairs(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
INLINE int dot_words(int bits) { return bits == 5 ? 4 : bits == 6 ? 2 : 1; }
INLINE Ints dot_begin(Ints start, int bits) { return bits <= 4 ? (Ints){0} : start; }
INLINE Ints dot_end(Ints running, Ints start, int bits) {
    return bits <= 4 ? start + (Ints)add_pairs((__m256i)running) : running;
}

INLINE Ints dot(Ints running, const Words *weights, int word_step, const int8_t *activations, int bits) {
    typedef uint16_t Pairs __attribute__((vector_size(32)));
    Pairs pairs = bits <= 4 ? (Pairs)running : (Pairs){0};
    UNROLL for (int word = 0; word < dot_words(bits); word++) {
        __m256i q = (__m256i)weights[word * word_step], values = _mm256_set1_epi32(load_int(activations + 4 * word));
        if (bits == 8) {  // Even one pair could overflow, so move the weights' signs to the activations.
            values = _mm256_sign_epi8(values, q);
            q = _mm256_abs_epi8(q);
        }
        pairs += (Pairs)_mm256_maddubs_epi16(q, values);
    }
    running = bits <= 4 ? (Ints)pairs : running + (Ints)add_pairs((__m256i)pairs);
    __asm__ volatile("" : "+x"(running));  // Stops the compiler from adding the sums as a tree, which spills.
    return running;
}

INLINE Ints dot_wide(Ints running, Words weights, const int8_t *evens, const int8_t *odds, int bits) {
    __m256i q = (__m256i)weights, high = _mm256_srai_epi16(q, 8);
    __m256i low = bits == 8 ? _mm256_srai_epi16(_mm256_slli_epi16(q, 8), 8) : (__m256i)(weights & 0x00ff00ff);
    running += (Ints)_mm256_madd_epi16(low, _mm256_set1_epi32(load_int(evens))) +
               (Ints)_mm256_madd_epi16(high, _mm256_set1_epi32(load_int(odds)));
    __asm__ volatile("" : "+x"(running));
    return running;
}
#define DOT_CENTRES_BYTES true

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
