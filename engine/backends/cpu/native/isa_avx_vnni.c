// The kernels for x86-64 with the 256-bit byte dot product, AVX-VNNI, and no AVX-512 (Alder Lake and later).
#include "instruction_sets.h"

#if defined(BUILDS_AVX_VNNI)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,avxvnni,fma,f16c,prfchw"))), apply_to = function)
#else
#pragma GCC target("avx2,avxvnni,fma,f16c,prfchw")
#endif

#define KERNELS avx_vnni_kernels
#include "x86_256_bits.h"

INLINE int dot_words(int bits UNUSED) { return 1; }
INLINE Ints dot_begin(Ints start, int bits UNUSED) { return start; }
INLINE Ints dot_end(Ints running, Ints start UNUSED, int bits UNUSED) { return running; }
INLINE Ints dot(Ints running, const Words *weights, int word_step UNUSED, const int8_t *activations, int bits UNUSED) {
    __m256i values = _mm256_set1_epi32(load_int(activations));
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)running, (__m256i)*weights, values);
}
INLINE Ints dot_wide(Ints running, Words weights, const int8_t *evens, const int8_t *odds, int bits UNUSED) {
    __m256i low = (__m256i)(weights & 0x00ff00ff), high = _mm256_srli_epi16((__m256i)weights, 8);
    __m256i sum = _mm256_dpwssd_avx_epi32((__m256i)running, low, _mm256_set1_epi32(load_int(evens)));
    return (Ints)_mm256_dpwssd_avx_epi32(sum, high, _mm256_set1_epi32(load_int(odds)));
}
#define DOT_CENTRES_BYTES false

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
