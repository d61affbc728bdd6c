// Computes a draft's logits for the tokens that each row's mask allows, and -inf for the rest.
//   Shapes:  as in matmul.h, on the rows that need logits. A word of a mask covers one panel. No scratch.
//   Work:    an item is 32 consecutive panels by up to 32 rows. Each run of panels that some row allows is multiplied
//            as in matmul.h, with the same bits. The others are not read.
//   Limit:   memory bandwidth, for the panels that are allowed.
//   Checked: against ops.MaskedMatMul in the oracle.
#pragma once

#include "matmul.h"

enum { MASKED_ITEM_PANELS = 32, MASKED_ITEM_ROWS = 32 };

INLINE int masked_items_across(const Op *op) { return ceil_div(op->out_width, MASKED_ITEM_PANELS * PANEL_ROWS); }

static int masked_matmul_items(const Op *op, const Step *step) {
    return masked_items_across(op) * ceil_div(step->output_count, MASKED_ITEM_ROWS);
}

// Returns a bit for each token of the panel, which is set if the row allows the token.
INLINE uint32_t allowed_tokens(const Op *op, const Step *step, int row, int panel) {
    int mask = step->sampling_rows[row].mask;
    return mask < 0 ? ~0u : step->masks[(size_t)mask * ceil_div(op->out_width, PANEL_ROWS) + panel];
}

static bool is_panel_needed(const Op *op, const Step *step, const Tile *tile, int panel) {
    for (int row = tile->first_row; row < tile->first_row + tile->rows; row++)
        if (allowed_tokens(op, step, row, panel)) return true;
    return false;
}

// Multiplies `count` consecutive panels. With few rows they are read as several streams, which is faster.
static void multiply_panels(const Op *op, const Step *step, Tile tile, int first, int count) {
    tile.panel_step = ceil_div(count, tile.rows <= FEW_ROWS ? tiles_by_type[op->type].max_panels : 1);
    for (int at = 0; at < tile.panel_step; at++) {
        tile.first_panel = first + at, tile.panels = ceil_div(count - at, tile.panel_step);
        memset(tile.sums, 0, tile.panels * tile.rows * sizeof *tile.sums);
        tiles_by_type[op->type].accumulate(tile);
        for (int index = 0; index < tile.panels; index++) write_panel(op, step, &tile, index);
    }
}

static void hide_masked_tokens(const Op *op, const Step *step, int row, int panel) {
    uint32_t allowed = allowed_tokens(op, step, row, panel);
    float *out = row_of(step, op->out, op->out_width, row) + panel * PANEL_ROWS;
    int count = min(PANEL_ROWS, op->out_width - panel * PANEL_ROWS);
    for (int at = 0; allowed != ~0u && at < count; at += LANES) {
        Ints is_allowed = (Ints)(allowed >> at >> lane_numbers() & 1) != 0;
        Floats logits = allowed ? load_some(out + at, count - at, 0) : (Floats){0};
        store_some(out + at, count - at, choose(is_allowed, logits, splat(-INFINITY)));
    }
}

static void masked_matmul(const Op *op, const Step *step, int item) {
    _Alignas(64) PanelSums sums[TILE_ROWS];
    Tile tile = {resolve(step, op->weight), resolve(step, op->x), step->output_count, op->terms, op->x_width,
                 .sums = sums};
    tile.first_row = item / masked_items_across(op) * MASKED_ITEM_ROWS;
    tile.rows = min(MASKED_ITEM_ROWS, tile.x_rows - tile.first_row);
    int first = item % masked_items_across(op) * MASKED_ITEM_PANELS;
    int end = min(first + MASKED_ITEM_PANELS, ceil_div(op->out_width, PANEL_ROWS));
    for (int start = first, stop; start < end; start = stop + 1) {
        for (stop = start; stop < end && is_panel_needed(op, step, &tile, stop);) stop++;
        multiply_panels(op, step, tile, start, stop - start);
    }
    for (int row = tile.first_row; row < tile.first_row + tile.rows; row++)
        for (int panel = first; panel < end; panel++) hide_masked_tokens(op, step, row, panel);
}
