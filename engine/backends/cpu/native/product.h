// out = W x, for any number of rows and every weight type.
//   Shapes:  W [out_width, x_width] in panels; x as int8 blocks, or f32 if W is a float type; out f32. No scratch.
//   Work:    an item is some panels by a tile of rows. Each 32 x 32 weights are decoded into registers once, and meet
//            every row of the tile there. An output is one lane, and takes its blocks in column order: the exact
//            integer sum times the two scales, then the offset's term. One row and a thousand are the same code.
//   Limit:   memory bandwidth for a few rows; beyond that the multiplier, of which scaling takes up to a third.
//   Checked: against ops.Product in the oracle.
#pragma once

#include "dense.h"
#include "grid_decoders.h"

#define NO_UNROLL _Pragma("GCC unroll 1")

enum {
    TILE_ROWS = 128,              // Their sums take 16 KiB, half of the first-level cache.
    SPAN = REGISTERS / 16,        // Groups that fit in registers at once.
    ITEMS_PER_THREAD = 3,         // Enough to end level, and few enough that each is a long, straight read.
    PREFETCH_BYTES = 8192,        // Into the second-level cache, which can wait on more lines at once.
    DENSE_DEPTH = 128,            // Columns of a float panel that stay in the first-level cache while rows pass by.
};

typedef struct {
    const uint8_t *panel;
    const void *x;  // At the tile's first row.
    int x_rows, columns, rows;
    float (*sums)[PANEL_ROWS];
} Tile;

INLINE Floats add_group(Floats sum, Format format, const Group *group, const ActivationBlock *x) {
    int zero = format.bits == 8 && DOT_CENTRES_BYTES ? 0 : format.zero, runs = format.scale_per_half ? 2 : 1;
    UNROLL for (int run = 0; run < runs; run++) {
        int32_t total = format.scale_per_half ? x->half_sums[run] : x->half_sums[0] + x->half_sums[1];
        Ints exact = dot((Ints){0} - zero * total, group->q + 4 * run, x->values + 16 * run, 8 / runs, format.bits);
        sum = fused(TO(Floats, exact), group->scale[run] * x->scale, sum);
        if (format.has_offset)
            sum = fused(group->offset[run], splat(format.scale_per_half ? x->scale * total : x->scaled_sum), sum);
    }
    return sum;
}

INLINE void quantised_tile(Tile tile, Format format, Decoder decode) {
    int groups = format.block_weights / BLOCK_VALUES, group_bytes = format.block_bytes * PANEL_ROWS / groups;
    const ActivationBlock *x = tile.x;
    for (int column = 0; column < tile.columns; column += format.block_weights) {
        NO_UNROLL for (int base = 0; base < groups; base += format.unrolled_groups)
        UNROLL for (int index = base; index < base + format.unrolled_groups; index++, x += tile.x_rows) {
            UNROLL for (int at = 0; at < group_bytes; at += 64)
                __builtin_prefetch(tile.panel + index * group_bytes + at + PREFETCH_BYTES, 0, 2);
            for (int first = 0; first < PANEL_ROWS; first += SPAN * LANES) {
                __asm__ volatile("" ::: "memory");  // Or the compiler keeps earlier groups' loads, by spilling them.
                Group decoded[SPAN];
                UNROLL for (int v = 0; v < SPAN; v++)
                    decoded[v] = decode((Block){tile.panel, first + v * LANES}, index);
                for (int row = 0; row < tile.rows; row++) {
                    float *sums = tile.sums[row] + first;
                    Floats added[SPAN];
                    UNROLL for (int v = 0; v < SPAN; v++)
                        added[v] = add_group(load(sums + v * LANES), format, &decoded[v], x + row);
                    UNROLL for (int v = 0; v < SPAN; v++) store(sums + v * LANES, added[v]);
                }
            }
        }
        tile.panel += format.block_bytes * PANEL_ROWS;
    }
}

INLINE void float_tile(Tile tile, Format format, FloatDecoder decode) {
    int column_bytes = format.block_bytes * PANEL_ROWS;
    for (int column = 0; column < tile.columns; column += DENSE_DEPTH)
        for (int row = 0; row < tile.rows; row += DENSE_ROWS) {
            Dense dense = {tile.sums[row], PANEL_ROWS,
                           (const float *)tile.x + (size_t)row * tile.columns + column, tile.columns,
                           tile.panel + (size_t)column * column_bytes, column_bytes,
                           least(DENSE_DEPTH, tile.columns - column)};
            add_dense(dense, decode, least(DENSE_ROWS, tile.rows - row), PANEL_ROWS, PANEL_ROWS);
        }
}

// Each takes the matrix and the whole of x, and finds its own panel and rows.
#define DEFINE_QUANTISED(name, id, ...)                                                   \
    static void tile_##name(Tile tile, int panel, int first_row) {                        \
        tile.panel += panel * panel_bytes((Format){__VA_ARGS__}, tile.columns);           \
        tile.x = (const ActivationBlock *)tile.x + first_row;                             \
        quantised_tile(tile, (Format){__VA_ARGS__}, decode_##name);                       \
    }
#define DEFINE_FLOAT(name, id, ...)                                                       \
    static void tile_##name(Tile tile, int panel, int first_row) {                        \
        tile.panel += panel * panel_bytes((Format){__VA_ARGS__}, tile.columns);           \
        tile.x = (const float *)tile.x + (size_t)first_row * tile.columns;                \
        float_tile(tile, (Format){__VA_ARGS__}, decode_##name);                           \
    }
QUANTISED_TYPES(DEFINE_QUANTISED)
FLOAT_TYPES(DEFINE_FLOAT)

#define TILE_ENTRY(name, id, ...) [id] = tile_##name,
static void (*const tile_for_type[])(Tile, int, int) = {FLOAT_TYPES(TILE_ENTRY) QUANTISED_TYPES(TILE_ENTRY)};

INLINE int panel_runs(const Op *op, const Step *step) {
    return least(ceil_div(op->out_width, PANEL_ROWS), ITEMS_PER_THREAD * step->threads);
}

static int product_items(const Op *op, const Step *step) {
    return panel_runs(op, step) * ceil_div(live_rows(op, step) * op->terms, TILE_ROWS);
}

static void product(const Op *op, const Step *step, int item) {
    int panels = ceil_div(op->out_width, PANEL_ROWS), runs = panel_runs(op, step), run = item % runs;
    int x_rows = live_rows(op, step) * op->terms;  // Until the end, each term is a row of its own.
    int first_row = item / runs * TILE_ROWS, rows = least(TILE_ROWS, x_rows - first_row);
    const float *bias = resolve(step, op->other);
    _Alignas(64) float sums[TILE_ROWS][PANEL_ROWS];
    Tile tile = {resolve(step, op->weight), resolve(step, op->x), x_rows, op->x_width, rows, sums};

    for (int panel = (int64_t)panels * run / runs; panel < (int64_t)panels * (run + 1) / runs; panel++) {
        memset(sums, 0, rows * sizeof *sums);
        tile_for_type[op->type](tile, panel, first_row);
        int first = panel * PANEL_ROWS, count = least(PANEL_ROWS, op->out_width - first);
        for (int row = 0; row < rows; row += op->terms) {
            float *out = row_of(step, op->out, op->out_width, (first_row + row) / op->terms) + first;
            for (int at = 0; at < count; at += LANES) {
                Floats y = load(sums[row] + at);
                if (op->terms == 2) y += load(sums[row + 1] + at);
                if (bias) y += load_some(bias + first + at, count - at, 0);
                if (op->accumulate) y += load_some(out + at, count - at, 0);
                store_some(out + at, count - at, y);
            }
        }
    }
}
