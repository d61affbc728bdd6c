// Computes one tile of a matmul, with a function for each weight type. A tile is a few panels by some rows of x.
#pragma once

#include "dense.h"
#include "dot.h"
#include "grid_decoders.h"

enum {
    TILE_ROWS = 128,        // The sums of this many rows take 16 KiB, half of the L1 cache.
    DENSE_DEPTH = 128,      // This many columns of a float panel stay in the L1 cache for all the rows.
    LONG_BLOCK_BYTES = 64,  // Only the types with 256 weights to a block have blocks this long.
    // Whether 32 decoded weights of each of a panel's rows leave half of the registers free, as they do with AVX-512.
    PANEL_IN_REGISTERS = 8 * PANEL_VECTORS <= REGISTERS / 2,
    // How far prefetching runs ahead of the next block, whose fields are read in no order. On Zen 5, twice as far is
    // 3% slower, and fetching less than a whole block ahead takes up to twice as long.
    PAST_BLOCK_BYTES = PANEL_IN_REGISTERS ? 3072 : 0,
    MIN_AHEAD_BYTES = 1024,
    MAX_FETCHED_ROWS = 16,  // The most rows for which outputs are prefetched, and weights may bypass the caches.
};

typedef float PanelSums[PANEL_ROWS];

typedef struct {
    const uint8_t *weights;  // The start of the matrix. The type's function advances it to the tile.
    const void *x;           // The start of x, which is advanced in the same way.
    int x_rows, terms, columns;
    int first_row, rows;
    int first_panel, panels, panel_step;
    PanelSums *sums;  // [panels][rows]
    // For split-K, which only quantised weights can have: the columns are cut into 2^stretch_bits stretches of whole
    // blocks. After each but the last, `sums` are added to `totals` and start again from zero.
    int stretch_bits;
    PanelSums *totals;
} Tile;

typedef void DotRows(const Group *, const Words *, const ActivationBlock *, int rows, Floats *sums);

INLINE int groups_of(Format format) { return format.block_weights / BLOCK_VALUES; }

INLINE const ActivationBlock *blocks_of(Tile tile, int group) {
    return (const ActivationBlock *)tile.x + group * tile.x_rows * tile.terms;
}

// Prefetches one share of a later block of the panel. Calling it for each group and vector covers a whole block.
INLINE void fetch_share(Format format, const uint8_t *block, int share, bool is_non_temporal) {
    int share_bytes = format.block_bytes * LANES / groups_of(format);
    int ahead_bytes = max(format.block_bytes * PANEL_ROWS + PAST_BLOCK_BYTES, MIN_AHEAD_BYTES);
    int first = ahead_bytes + share * share_bytes;
    if (is_non_temporal) {
        UNROLL for (int at = 0; at < share_bytes; at += 64) fetch_once(block, first + at);
    } else {
        UNROLL for (int at = 0; at < share_bytes; at += 64) fetch_soon(block, first + at);
    }
}

// Prefetches one panel's outputs, for writing. Another core has often just read them, and no weights are fetched while
// a thread waits for them. With many rows that wait is short beside the arithmetic.
INLINE void fetch_outputs(const float *first, int width, int rows) {
    for (int row = 0; rows <= MAX_FETCHED_ROWS && row < rows; row++)
        UNROLL for (int at = 0; at < PANEL_ROWS; at += 16) __builtin_prefetch(first + (size_t)row * width + at, 1);
}

#define EACH_GROUP(index)                                                                  \
    NO_UNROLL for (int base = 0; base < groups_of(format); base += format.unrolled_groups) \
    UNROLL for (int index = base; index < base + format.unrolled_groups; index++)

// Multiplies one block by one or two rows, straight from the decoder's registers. It switches between the tile's panels
// after about a kilobyte of each.
INLINE void block_by_few_rows(Tile tile, Format format, Decoder decode, size_t step_bytes, int rows, int terms) {
    int pass_vectors = format.block_bytes < LONG_BLOCK_BYTES ? PANEL_VECTORS : 1;
    NO_UNROLL for (int first = 0; first < PANEL_VECTORS; first += pass_vectors)
    NO_UNROLL for (int panel = 0; panel < tile.panels; panel++)
    NO_UNROLL for (int v = first; v < first + pass_vectors; v++) {
        const uint8_t *block = tile.weights + panel * step_bytes;
        Floats sums[2 * PANEL_VECTORS], *totals = (Floats *)tile.sums[panel * rows] + v;
        UNROLL for (int row = 0; row < rows; row++) sums[row * PANEL_VECTORS] = totals[row * PANEL_VECTORS];
        EACH_GROUP(index) {
            if (index % 2 == 0 || format.unrolled_groups == 1) FORGET_LOADS;
            fetch_share(format, block, v * groups_of(format) + index, false);
            Group group = centred(format, decode((Block){block, v * LANES}, index));
            dot_block(format, (Decoded){&group, group.q, 1, 1}, blocks_of(tile, index), rows, terms, sums);
        }
        UNROLL for (int row = 0; row < rows; row++) totals[row * PANEL_VECTORS] = sums[row * PANEL_VECTORS];
    }
}

// Multiplies one block by many rows. The weights are decoded once, into the L1 cache, which leaves the registers free
// for the sums. If `dot` takes signed bytes, Q8_0 weights are read in place.
INLINE void block_by_rows(Tile tile, Format format, Decoder decode, size_t step_bytes, DotRows dot_of_type) {
    bool in_place = DOT_CENTRES_BYTES && decode == decode_q8_0;
    EACH_GROUP(index)
    NO_UNROLL for (int panel = 0; panel < tile.panels; panel++) {
        const uint8_t *block = tile.weights + panel * step_bytes;
        Group decoded[PANEL_VECTORS];
        Words q[8 * PANEL_VECTORS];
        NO_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            fetch_share(format, block, index * PANEL_VECTORS + v, false);
            Group group = centred(format, decode((Block){block, v * LANES}, index));
            if (!in_place) UNROLL for (int word = 0; word < 8; word++) q[word * PANEL_VECTORS + v] = group.q[word];
            UNROLL for (int run = 0; run <= format.scale_per_half; run++) {
                decoded[v].scale[run] = group.scale[run];
                if (format.has_offset) decoded[v].offset[run] = group.offset[run];
            }
        }
        const Words *words = in_place ? (const Words *)(block + format.halves_to * PANEL_ROWS) : q;
        dot_of_type(decoded, words, blocks_of(tile, index), tile.rows, (Floats *)tile.sums[panel * tile.rows]);
    }
}

// Multiplies one block by any number of rows, with the whole panel's weights in registers. It takes two rows at a time:
// more are no faster, since the processor overlaps successive pairs.
INLINE void block_in_registers(Tile tile, Format format, Decoder decode, int rows, int terms) {
    // A decode step reads each weight once. If the weights pass the caches by, the host's code and data stay there.
    bool is_non_temporal = prefers_non_temporal && tile.x_rows <= MAX_FETCHED_ROWS;
    EACH_GROUP(index) {
        FORGET_LOADS;
        Group groups[PANEL_VECTORS];
        Words q[8 * PANEL_VECTORS];
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            fetch_share(format, tile.weights, index * PANEL_VECTORS + v, is_non_temporal);
            groups[v] = centred(format, decode((Block){tile.weights, v * LANES}, index));
            UNROLL for (int word = 0; word < 8; word++) q[word * PANEL_VECTORS + v] = groups[v].q[word];
        }
        Decoded weights = {groups, q, PANEL_VECTORS, PANEL_VECTORS};
        const ActivationBlock *x = blocks_of(tile, index);
        if (rows % 2) dot_block(format, weights, x, 1, terms, (Floats *)tile.sums);
        NO_UNROLL for (int row = rows % 2; row < rows; row += 2)
            dot_block(format, weights, x + row * terms, 2, terms, (Floats *)tile.sums[row]);
    }
}
#undef EACH_GROUP

INLINE void end_stretch(Tile tile) {
    NO_UNROLL for (int row = 0; row < tile.panels * tile.rows; row++)
        UNROLL for (int at = 0; at < PANEL_ROWS; at += LANES) {
            store(tile.totals[row] + at, load(tile.totals[row] + at) + load(tile.sums[row] + at));
            store(tile.sums[row] + at, (Floats){0});
        }
}

INLINE void quantised_tile(Tile tile, Format format, Decoder decode, DotRows dot_of_type) {
    size_t step_bytes = tile.panel_step * panel_bytes(format, tile.columns);
    tile.weights += tile.first_panel * panel_bytes(format, tile.columns);
    tile.x = (const ActivationBlock *)tile.x + tile.first_row * tile.terms;
    int blocks = tile.columns / format.block_weights;
    for (int stretch = 1, block = 0;; stretch++) {
        for (int end = blocks * stretch >> tile.stretch_bits; block < end; block++) {
            if (PANEL_IN_REGISTERS && tile.terms == 1)
                block_in_registers(tile, format, decode, tile.rows, 1);
            else if (PANEL_IN_REGISTERS && tile.rows == 1)
                block_in_registers(tile, format, decode, 1, 2);
            else if (tile.rows == 1 && tile.terms == 1)
                block_by_few_rows(tile, format, decode, step_bytes, 1, 1);
            else if (tile.rows == 2 && tile.terms == 1)
                block_by_few_rows(tile, format, decode, step_bytes, 2, 1);
            else if (tile.rows == 1)
                block_by_few_rows(tile, format, decode, step_bytes, 1, 2);
            else
                block_by_rows(tile, format, decode, step_bytes, dot_of_type);
            tile.weights += format.block_bytes * PANEL_ROWS;
            tile.x = blocks_of(tile, groups_of(format));
        }
        if (block == blocks) return;
        end_stretch(tile);
    }
}

// Computes a tile of float weights, which always has a single panel.
INLINE void float_tile(Tile tile, Format format, FloatDecoder decode) {
    const uint8_t *panel = tile.weights + tile.first_panel * panel_bytes(format, tile.columns);
    const float *x = (const float *)tile.x + (size_t)tile.first_row * tile.columns;
    int column_bytes = format.block_bytes * PANEL_ROWS;
    for (int column = 0; column < tile.columns; column += DENSE_DEPTH)
        for (int row = 0; row < tile.rows; row += DENSE_ROWS) {
            Dense dense = {tile.sums[row], PANEL_ROWS,
                           x + (size_t)row * tile.columns + column, tile.columns,
                           panel + (size_t)column * column_bytes, column_bytes,
                           min(DENSE_DEPTH, tile.columns - column), row ? 0 : DENSE_DEPTH * column_bytes};
            add_dense(dense, decode, format.block_bytes, min(DENSE_ROWS, tile.rows - row), PANEL_ROWS, PANEL_ROWS);
        }
}

#define DEFINE_DOT(name, terms, ...)                                                                      \
    static OUT_OF_LINE void name(const Group *groups, const Words *q, const ActivationBlock *x, int rows, \
                                 Floats *sums) {                                                          \
        dot_rows((Format){__VA_ARGS__}, groups, q, x, rows, terms, sums);                                 \
    }
#define DEFINE_QUANTISED(name, id, ...)                                          \
    DEFINE_DOT(dot_##name, 1, __VA_ARGS__)                                       \
    DEFINE_DOT(dot_wide_##name, 2, __VA_ARGS__)                                  \
    static void tile_##name(Tile tile) {                                         \
        bool is_wide = PANEL_IN_REGISTERS || tile.terms == 2;                    \
        DotRows *dot_of_type = is_wide ? dot_wide_##name : dot_##name;           \
        quantised_tile(tile, (Format){__VA_ARGS__}, decode_##name, dot_of_type); \
    }
#define DEFINE_FLOAT(name, id, ...) \
    static void tile_##name(Tile tile) { float_tile(tile, (Format){__VA_ARGS__}, decode_##name); }
QUANTISED_TYPES(DEFINE_QUANTISED)
FLOAT_TYPES(DEFINE_FLOAT)

// With narrow vectors, memory is faster when it is read as several streams, so with few rows a tile has up to
// `max_panels` panels. Their current and prefetched blocks must leave room in the L1 cache.
#define QUANTISED_ENTRY(name, id, weights, bytes, ...) \
    [id] = {tile_##name, PANEL_IN_REGISTERS ? 1 : bytes < LONG_BLOCK_BYTES ? 4 : 2},
#define FLOAT_ENTRY(name, id, ...) [id] = {tile_##name, 1},
static const struct {
    void (*accumulate)(Tile);
    int max_panels;
} tiles_by_type[] = {FLOAT_TYPES(FLOAT_ENTRY) QUANTISED_TYPES(QUANTISED_ENTRY)};
