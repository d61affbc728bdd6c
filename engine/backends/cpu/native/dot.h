// Dot products of decoded weights with quantised activations: the inner loop of every matmul on quantised weights. Each
// lane computes one output. Each block adds its exact integer sum times the two scales, and then the term for the
// weights' offset. So the way that rows and vectors are tiled over the registers never changes a result.
// A card's experts round in the same order: see CpuOrder in cuda/kernels/matmul.cuh.
#pragma once

#include "decoders.h"

enum {
    PANEL_VECTORS = PANEL_ROWS / LANES,
    CHAINS = 8,  // Independent sums in flight: enough to hide the latency of the multiply instructions.
};

// Stops the compiler from keeping loaded values for later, which would spill registers.
#define FORGET_LOADS __asm__ volatile("" ::: "memory")

// Converts 8-bit weights to signed bytes, if this instruction set's `dot` needs them so.
INLINE Group centred(Format format, Group group) {
    if (format.bits == 8 && DOT_CENTRES_BYTES)
        UNROLL for (int word = 0; word < 8; word++) group.q[word] ^= EACH_BYTE(128);
    return group;
}

// Returns the sum of the activations in one run. A run is the weights that share a scale: a block of 32, or half of it.
INLINE int sum_of_run(Format format, const ActivationBlock *x, int run) {
    return format.scale_per_half ? x->half_sums[run] : x->half_sums[0] + x->half_sums[1];
}

// Returns the term that removes the weights' zero point from an integer dot product.
INLINE Ints correction(Format format, const ActivationBlock *x, int run) {
    int zero = format.bits == 8 && DOT_CENTRES_BYTES ? 0 : format.zero;
    return (Ints){0} - zero * sum_of_run(format, x, run);
}

INLINE Floats add_run(Format format, const Group *group, const ActivationBlock *x, int run, Ints exact, Floats sum) {
    sum = fused(TO(Floats, exact), group->scale[run] * x->scale, sum);
    if (!format.has_offset) return sum;
    float scaled_sum = format.scale_per_half ? x->scale * sum_of_run(format, x, run) : x->scaled_sum;
    return fused(group->offset[run], splat(scaled_sum), sum);
}

// One centred group for each vector. Word w of vector v is read from q[w * word_step + v], and not from the group.
typedef struct {
    const Group *groups;
    const Words *q;
    int word_step, vectors;
} Decoded;

// Adds one block's dot products to `sums`, in which consecutive rows lie PANEL_VECTORS apart. The number of vectors
// times the number of rows must not exceed CHAINS.
INLINE void dot_block(Format format, Decoded weights, const ActivationBlock *x, int rows, int terms, Floats *sums) {
#define EACH_SUM UNROLL for (int v = 0; v < weights.vectors; v++) UNROLL for (int row = 0; row < rows; row++)
    int bits = format.bits, runs = format.scale_per_half ? 2 : 1, run_words = 8 / runs;
    bool wide = terms == 2;
    UNROLL for (int run = 0; run < runs; run++) {
        Ints running[CHAINS];
        EACH_SUM {
            Ints start = correction(format, x + row * terms, run);
            running[v * rows + row] = wide ? start : dot_begin(start, bits);
        }
        UNROLL for (int word = run * run_words; word < (run + 1) * run_words; word += wide ? 1 : dot_words(bits))
            EACH_SUM {
                const int8_t *values = (const int8_t *)&x[row * terms] + 4 * word;
                const Words *q = weights.q + word * weights.word_step + v;
                Ints *chain = &running[v * rows + row];
                *chain = wide ? dot_wide(*chain, *q, values, values + sizeof *x, bits)
                              : dot(*chain, q, weights.word_step, values, bits);
            }
        EACH_SUM {
            Ints exact = running[v * rows + row];
            if (!wide) exact = dot_end(exact, correction(format, x + row, run), bits);
            Floats *sum = &sums[row * PANEL_VECTORS + v];
            *sum = add_run(format, weights.groups + v, x + row * terms, run, exact, *sum);
        }
    }
#undef EACH_SUM
}

// Adds one block's dot products for a whole panel and any number of rows. Taking several rows at once shares the work
// on each weight, which helps only for 8-bit weights, for 16-bit activations, or with registers to spare.
INLINE void dot_rows(Format format, const Group *groups, const Words *q, const ActivationBlock *x, int rows, int terms,
                     Floats *sums) {
    int wide_rows = LANES > 4 ? CHAINS : 2;  // More would only slow the portable build.
    int max_rows = terms == 2 ? wide_rows : format.bits == 8 || REGISTERS == 32 ? 4 : max(CHAINS / PANEL_VECTORS, 1);
    UNROLL for (int bit = __builtin_ctz(max_rows); bit >= 0; bit--) {
        int count = 1 << bit, vectors = terms == 2 ? 1 : min(PANEL_VECTORS, CHAINS / count);
        for (; rows >= count; rows -= count, x += count * terms, sums += count * PANEL_VECTORS)
            NO_UNROLL for (int v = 0; v < PANEL_VECTORS; v += vectors) {
                FORGET_LOADS;
                dot_block(format, (Decoded){groups + v, q + v, PANEL_VECTORS, vectors}, x, count, terms, sums + v);
            }
    }
}
