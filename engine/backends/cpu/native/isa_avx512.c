// The kernels for x86-64 with AVX-512 and its byte dot product (Zen 4, Ice Lake and later).
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,prfchw"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,prfchw")
#endif

#define LANES 16
#define REGISTERS 32
#define FETCH_LEVEL 2  // On Zen 4, prefetching into L1 reads memory a fifth to a third more slowly.
#define KERNELS avx512_kernels
#include "vector.h"
#include "x86_denormals.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats widen(Halves f16) { return _mm512_cvtph_ps((__m256i)f16); }
INLINE Halves narrow(Floats x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words load_bytes(const uint8_t *source) {
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)source));
}
INLINE void store_bytes(int8_t *target, Ints x) {
    _mm_storeu_si128((__m128i *)target, _mm512_cvtepi32_epi8((__m512i)x));
}
INLINE Words gather(const uint16_t *table, int size, Words indices) {
    if (size > 512) {
        Words low = (Words)_mm512_i32gather_epi32((__m512i)(indices & (size - 1)), table, 2);
        return (low & 0xffff) | (Words)_mm512_i32gather_epi32((__m512i)(indices >> 16 & (size - 1)), table, 2) << 16;
    }
    // One permutation looks up 64 entries. For a small table, several of them take far less time than a gather.
    __m512i found[8];
    int parts = size / 64, bits = __builtin_ctz(parts);
    UNROLL for (int part = 0; part < parts; part++)
        found[part] = _mm512_permutex2var_epi16((__m512i)load_words(table + 64 * part), (__m512i)indices,
                                                (__m512i)load_words(table + 64 * part + 32));
    UNROLL for (int bit = 0; bit < bits; bit++) {
        __mmask32 is_set = _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(64 << bit));
        parts /= 2;
        UNROLL for (int part = 0; part < parts; part++)
            found[part] = _mm512_mask_blend_epi16(is_set, found[2 * part], found[2 * part + 1]);
    }
    return (Words)found[0];
}
INLINE Words look_up(Levels levels, Words codes) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)levels), (__m512i)codes);
}

INLINE int dot_words(int bits UNUSED) { return 1; }
INLINE Ints dot_begin(Ints start, int bits UNUSED) { return start; }
INLINE Ints dot_end(Ints running, Ints start UNUSED, int bits UNUSED) { return running; }
INLINE Ints dot(Ints running, const Words *weights, int word_step UNUSED, const int8_t *activations, int bits UNUSED) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)running, (__m512i)*weights, _mm512_set1_epi32(load_int(activations)));
}
INLINE Ints dot_wide(Ints running, Words weights, const int8_t *evens, const int8_t *odds, int bits UNUSED) {
    __m512i low = (__m512i)(weights & 0x00ff00ff), high = _mm512_srli_epi16((__m512i)weights, 8);
    __m512i sum = _mm512_dpwssd_epi32((__m512i)running, low, _mm512_set1_epi32(load_int(evens)));
    return (Ints)_mm512_dpwssd_epi32(sum, high, _mm512_set1_epi32(load_int(odds)));
}
#define DOT_CENTRES_BYTES false

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
