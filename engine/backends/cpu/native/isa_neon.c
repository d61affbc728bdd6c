// The kernels for 64-bit ARM with NEON's byte dot product (Apple's M1, Cortex-A76, Neoverse N1 and later).
#include "instruction_sets.h"

#if defined(BUILDS_NEON)
#if !defined(__ARM_FEATURE_DOTPROD) && !defined(__clang__)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

// Scheduling before registers are allocated makes the widest loops spill. Before GCC 12, this would reset other flags.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")
#endif

#include <arm_neon.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#endif

#define LANES 4
#define REGISTERS 32
#define FETCH_LEVEL 1
#define KERNELS neon_kernels
#include "vector.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// NEON's own maximum and minimum treat NaN and the two zeros differently from x86's.
INLINE Floats larger(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE Floats widen(Halves f16) { return vcvt_f32_f16((float16x4_t)f16); }
INLINE Halves narrow(Floats x) { return (Halves)vcvt_f16_f32(x); }
INLINE Words look_up(Levels levels, Words codes) { return (Words)vqtbl1q_u8(levels, (uint8x16_t)codes); }
INLINE Words gather(const uint16_t *table, int size, Words indices) { return gather_by_loads(table, size, indices); }
INLINE Words load_bytes(const uint8_t *source) {
    return vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_s32(load_int(source)))));
}
INLINE void store_bytes(int8_t *target, Ints x) {
    Words packed = look_up((Levels)x, (Words){0x0c080400});
    memcpy(target, &packed, LANES);
}

enum { FLUSH_TO_ZERO = 1 << 24 };  // A bit of the FPCR register. It applies to operands and to results.

// The compiler does not know that arithmetic depends on the mode, so the clobber keeps loads and stores on their side.
INLINE void restore_denormals(unsigned mode) { __asm__ volatile("msr fpcr, %0" ::"r"((uint64_t)mode) : "memory"); }

INLINE unsigned flush_denormals(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    restore_denormals(mode | FLUSH_TO_ZERO);
    return mode;
}

// sdot multiplies signed bytes, which weights of under 8 bits already are. It can take its four activations from any
// lane of a register, so one load serves four words.
INLINE int dot_words(int bits UNUSED) { return 4; }
INLINE Ints dot_begin(Ints start, int bits UNUSED) { return start; }
INLINE Ints dot_end(Ints running, Ints start UNUSED, int bits UNUSED) { return running; }
INLINE Ints dot(Ints running, const Words *weights, int word_step, const int8_t *activations, int bits UNUSED) {
    int8x16_t values = (int8x16_t)load_words(activations);
    running = vdotq_laneq_s32(running, (int8x16_t)weights[0], values, 0);
    running = vdotq_laneq_s32(running, (int8x16_t)weights[word_step], values, 1);
    running = vdotq_laneq_s32(running, (int8x16_t)weights[2 * word_step], values, 2);
    return vdotq_laneq_s32(running, (int8x16_t)weights[3 * word_step], values, 3);
}

// NEON has no dot product of 16-bit values. So this transposes the bytes, to have each of the four weights of every
// lane side by side, and multiplies those by one activation at a time.
INLINE Ints dot_wide(Ints running, Words weights, const int8_t *evens, const int8_t *odds, int bits UNUSED) {
    Levels order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    int8x16_t bytes = (int8x16_t)vqtbl1q_u8((uint8x16_t)weights, order);
    int16x8_t first = vmovl_s8(vget_low_s8(bytes)), last = vmovl_high_s8(bytes);
    int16x4_t even = (int16x4_t)(int32x2_t){load_int(evens)}, odd = (int16x4_t)(int32x2_t){load_int(odds)};
    running = vmlal_high_lane_s16(vmlal_lane_s16(running, vget_low_s16(first), even, 0), first, odd, 0);
    return vmlal_high_lane_s16(vmlal_lane_s16(running, vget_low_s16(last), even, 1), last, odd, 1);
}
#define DOT_CENTRES_BYTES true

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
