// The sizes and primitives that AVX2 and AVX-VNNI share: all but the dot products. Those are exact, so the two
// instruction sets give the same bits.
#pragma once

#define LANES 8
#define REGISTERS 16
#define FETCH_LEVEL 1
#include "vector.h"
#include "x86_denormals.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats widen(Halves f16) { return _mm256_cvtph_ps((__m128i)f16); }
INLINE Halves narrow(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words load_bytes(const uint8_t *source) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(source)); }
INLINE void store_bytes(int8_t *target, Ints x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((__m128i *)target, _mm_packs_epi16(shorts, shorts));
}
INLINE Words gather(const uint16_t *table, int size, Words indices) {
    __m256i low = _mm256_i32gather_epi32((const int *)table, (__m256i)(indices & (size - 1)), 2);
    __m256i high = _mm256_i32gather_epi32((const int *)table, (__m256i)(indices >> 16 & (size - 1)), 2);
    return (Words)_mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xaa);
}
INLINE Words look_up(Levels levels, Words codes) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)levels), (__m256i)codes);
}
