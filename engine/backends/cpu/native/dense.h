// sums[r][c] += a[r][0] b[0][c] + a[r][1] b[1][c] + ..., in that order, for a few rows of f32 and a float matrix b.
// The inner loop of attention, and of products on float weights. A lane owns a column, so sums stay in registers.
#pragma once

#include "decoders.h"

enum { DENSE_ROWS = 4 };

typedef struct {
    float *sums;
    int sums_stride;
    const float *a;
    int a_stride;
    const uint8_t *b;
    int b_stride_bytes;
    int depth;
} Dense;

INLINE void dense_tile(Dense dense, FloatDecoder decode, int rows, int columns, int column_step) {
    int vectors = least(least(column_step / LANES, 4), REGISTERS / 2 / rows / 2 * 2);
    for (int first = 0; first < columns; first += vectors * LANES) {
        Floats sums[DENSE_ROWS][4];
        UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < vectors; v++)
            sums[row][v] = load(dense.sums + row * dense.sums_stride + first + v * LANES);
        for (int k = 0; k < dense.depth; k++) {
            Floats b[4];
            UNROLL for (int v = 0; v < vectors; v++)
                b[v] = decode((Block){dense.b + (size_t)k * dense.b_stride_bytes, first + v * LANES});
            UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < vectors; v++)
                sums[row][v] = fused(splat(dense.a[(size_t)row * dense.a_stride + k]), b[v], sums[row][v]);
        }
        UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < vectors; v++)
            store(dense.sums + row * dense.sums_stride + first + v * LANES, sums[row][v]);
    }
}

// `rows` is at most DENSE_ROWS. Columns are read and written up to the next multiple of `column_step`, 32 or 64.
INLINE void add_dense(Dense dense, FloatDecoder decode, int rows, int columns, int column_step) {
    switch (rows) {
    case 1: dense_tile(dense, decode, 1, columns, column_step); break;
    case 2: dense_tile(dense, decode, 2, columns, column_step); break;
    case 3: dense_tile(dense, decode, 3, columns, column_step); break;
    default: dense_tile(dense, decode, 4, columns, column_step);
    }
}
