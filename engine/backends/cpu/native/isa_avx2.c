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

#define LANES 8
#define REGISTERS 16
#define KERNELS avx2_kernels
#include "vector.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves f16) { return _mm256_cvtph_ps((__m128i)f16); }
INLINE Halves narrow(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words load_bytes(const uint8_t *source) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(source)); }
INLINE Words gather(const uint32_t *table, Words indices) {
    return (Words)_mm256_i32gather_epi32((const int *)table, (__m256i)indices, 4);
}
INLINE Words look_up(Levels levels, Words codes) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)levels), (__m256i)codes);
}

// The byte multiply gives sums of two products in 16 bits. They stay there for as long as they cannot overflow.
INLINE Ints dot(Ints sum, const Words *weights, const int8_t *activations, int count, int bits) {
    int words_that_fit = bits == 8 ? 1 : least(count, 1 << (7 - bits));
    UNROLL for (int first = 0; first < count; first += words_that_fit) {
        __m256i pairs = _mm256_setzero_si256();
        UNROLL for (int word = first; word < first + words_that_fit; word++) {
            __m256i q = (__m256i)weights[word], values = _mm256_set1_epi32(load_int(activations + 4 * word));
            if (bits == 8) {  // Even one pair could overflow. So centre the weights, and move their signs across.
                q = (__m256i)(weights[word] ^ 0x80808080);
                values = _mm256_sign_epi8(values, q);
                q = _mm256_abs_epi8(q);
            }
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(q, values));
            __asm__("" : "+x"(pairs));  // Or the compiler adds them as a tree, and spills the weights to do so.
        }
        sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    return sum;
}
#define DOT_CENTRES_BYTES true

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
