// How a matrix lies in memory.
//
// Rows are interleaved in panels of 32. A panel holds its blocks in column order, and within a block each field of
// the file's layout (a 4-byte word, or a 2-byte float) is repeated for the 32 rows. So the field at byte `n` of a
// block is found at byte `32 n` of the panel's block, one vector load fetches it for many rows, and each lane of a
// vector owns one output: no sum ever crosses lanes. The size is the file's, apart from the last panel's padding.
#pragma once

#include "program.h"

typedef struct {
    int block_weights, block_bytes;
    int halves_from, halves_to;  // The bytes of a block that are 2-byte fields. The rest are words.
    int bits;                    // A weight is scale * (q - zero) + offset, with q an unsigned integer of these bits.
    int zero;
    bool has_offset;
    bool scale_per_half;  // A scale for each 16 weights, not each 32.
} Format;

// name, GGUF id, then the Format.
#define FLOAT_TYPES(X)                         \
    X(f32, 0, 1, 4, 0, 0, 32, 0, false, false) \
    X(f16, 1, 1, 2, 0, 2, 16, 0, false, false) \
    X(bf16, 30, 1, 2, 0, 2, 16, 0, false, false)

#define QUANTISED_TYPES(X)                         \
    X(q4_0, 2, 32, 18, 0, 2, 4, 8, false, false)   \
    X(q4_1, 3, 32, 20, 0, 4, 4, 0, true, false)    \
    X(q5_0, 6, 32, 22, 0, 2, 5, 16, false, false)  \
    X(q5_1, 7, 32, 24, 0, 4, 5, 0, true, false)    \
    X(q8_0, 8, 32, 34, 0, 2, 8, 128, false, false) \
    X(q4_k, 12, 256, 144, 0, 4, 4, 0, true, false) \
    X(q5_k, 13, 256, 176, 0, 4, 5, 0, true, false) \
    X(q6_k, 14, 256, 210, 208, 210, 6, 32, false, true)

INLINE size_t panel_bytes(Format format, int columns) {
    return (size_t)(columns / format.block_weights) * format.block_bytes * PANEL_ROWS;
}
