// Says which of the newer instruction sets this compiler can build. A processor whose set is left out gets the next one.
#pragma once

// AVX-VNNI takes GCC 11 or clang 12. It also takes binutils 2.36, which only setup.py can check for.
#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>) && !defined(ASSEMBLER_LACKS_AVX_VNNI)
#define BUILDS_AVX_VNNI
#endif

// Before version 16, clang declares the dot product only if the whole build targets it, as on Apple's processors.
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define BUILDS_NEON
#endif
