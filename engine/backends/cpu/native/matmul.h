// out = W x, for any number of rows and every weight type.
//   Shapes:  W [out_width, x_width] in panels; x as blocks of integers, or f32 for a float W; out f32. No scratch.
//   Work:    an item is one panel by up to 128 rows of x. With few rows and narrow vectors it is several panels
//            from far apart, so that each thread reads the matrix as several sequential streams. Each lane computes one
//            output and adds its blocks in column order, so a row's result does not depend on the number of rows.
//   Limit:   memory bandwidth for a few rows. Beyond that it is arithmetic, of which scaling takes up to a third.
//   Checked: against ops.MatMul in the oracle.
#pragma once

#include "tiles.h"

enum {
    FEW_ROWS = 4,          // With more rows than this, arithmetic is the limit, and not memory.
    MIN_THREAD_ITEMS = 4,  // With fewer, a fast core finds nothing to take from a slow one.
};

INLINE int items_per_row_tile(const Op *op, const Step *step) {
    int panels = ceil_div(op->out_width, PANEL_ROWS);
    int together = live_rows(op, step) <= FEW_ROWS ? tiles_by_type[op->type].max_panels : 1;
    together = max(1, min(together, panels / (MIN_THREAD_ITEMS * step->threads)));
    return min(panels, ceil_div(panels, together * step->threads) * step->threads);
}

static int matmul_items(const Op *op, const Step *step) {
    return items_per_row_tile(op, step) * ceil_div(live_rows(op, step), TILE_ROWS);
}

INLINE void write_panel(const Op *op, const Step *step, const Tile *tile, int index) {
    const float *bias = resolve(step, op->other);
    PanelSums *sums = tile->sums + index * tile->rows;
    int first = (tile->first_panel + index * tile->panel_step) * PANEL_ROWS;
    int count = min(PANEL_ROWS, op->out_width - first);
    for (int row = 0; row < tile->rows; row++) {
        float *out = row_of(step, op->out, op->out_width, tile->first_row + row) + first;
        for (int at = 0; at < count; at += LANES) {
            Floats y = load(sums[row] + at);
            if (bias) y += load_some(bias + first + at, count - at, 0);
            if (op->accumulate) y += load_some(out + at, count - at, 0);
            store_some(out + at, count - at, y);
        }
    }
}

static void matmul(const Op *op, const Step *step, int item) {
    _Alignas(64) PanelSums sums[TILE_ROWS];
    Tile tile = {resolve(step, op->weight), resolve(step, op->x), live_rows(op, step), op->terms, op->x_width,
                 .sums = sums};
    tile.panel_step = items_per_row_tile(op, step);
    tile.first_panel = item % tile.panel_step;
    tile.panels = ceil_div(ceil_div(op->out_width, PANEL_ROWS) - tile.first_panel, tile.panel_step);
    tile.first_row = item / tile.panel_step * TILE_ROWS;
    tile.rows = min(TILE_ROWS, tile.x_rows - tile.first_row);
    const float *out = row_of(step, op->out, op->out_width, tile.first_row);
    fetch_outputs(out + tile.first_panel * PANEL_ROWS, op->out_width, tile.rows);
    memset(sums, 0, tile.panels * tile.rows * sizeof *sums);
    tiles_by_type[op->type].accumulate(tile);
    for (int index = 0; index < tile.panels; index++) write_panel(op, step, &tile, index);
}
