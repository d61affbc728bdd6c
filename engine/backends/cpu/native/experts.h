// A mixture of experts: routing, sorting the rows by expert, the experts' matmuls, and the weighted sum of the results.
//   Shapes:  between dispatch and mix there is a row for each (token, chosen expert), sorted by expert. An expert's
//            rows are cut into tiles, each laid out like the x of a small matmul. An expert's matrix is a whole number
//            of panels.
//   Work:    an item of expert_product is some panels by one tile, computed by tiles.h. So prefill reads an expert once
//            for each 128 rows that chose it, and a row's sums do not depend on the other rows. Mix adds a row's
//            experts best first.
//   Order:   beside a card, that of cuda/kernels/expert_matmuls.cu, with its stretches and with denormals as zero.
//            Quantised experts then give the same bits on both, except in the portable build, which has no FMA.
//   Limit:   memory bandwidth when decoding, and arithmetic in prefill.
//   Checked: against ops.Route, ops.RouteBySoftplus, ops.Dispatch, ops.ExpertProduct and ops.Mix in the oracle, and
//            against the card's kernels.
#pragma once

#include "elementwise.h"
#include "tiles.h"

// Lists the best experts and their scores with an insertion sort, which gives distinct ones even if the scores are NaN.
INLINE void rank_experts(const float *scores, int experts, int used, Choice *best) {
    for (int expert = 0; expert < experts; expert++) {
        int rank = min(expert, used);
        for (; rank > 0 && scores[expert] > best[rank - 1].weight; rank--)
            if (rank < used) best[rank] = best[rank - 1];
        if (rank < used) best[rank] = (Choice){expert, scores[expert]};
    }
}

static void route(const Op *op, const Step *step, int item) {
    int used = op->out_width;
    EACH_ROW_OF_RUN(row) {
        const float *scores = row_of(step, op->x, op->x_width, row);
        Choice *best = (Choice *)resolve(step, op->out) + (size_t)row * used;
        rank_experts(scores, op->x_width, used, best);
        float top_score = best[0].weight, total = 0;
        for (int rank = 0; rank < used; rank++) total += best[rank].weight = expf(best[rank].weight - top_score);
        for (int rank = 0; rank < used; rank++) best[rank].weight /= total;
    }
}

INLINE float root_of_softplus(float x) { return sqrtf(x > 20 ? x : log1pf(expf(x))); }

// Returns the first rank at which `expert` is listed, or `used` if it is not.
INLINE int rank_in(const Choice *choices, int used, int expert) {
    int rank = 0;
    while (rank < used && choices[rank].expert != expert) rank++;
    return rank;
}

static void route_by_softplus(const Op *op, const Step *step, int item) {
    int used = op->out_width;
    const float *table = resolve(step, op->weight), *bias = resolve(step, op->bias);
    EACH_ROW_OF_RUN(row) {
        const float *scores = row_of(step, op->x, op->x_width, row);
        Choice *best = (Choice *)resolve(step, op->out) + (size_t)row * used;
        float biased[MAX_EXPERTS], total = 1e-20f;
        if (table) {
            for (int rank = 0; rank < used; rank++) best[rank].expert = table[step->rows[row].token * used + rank];
        } else {
            for (int expert = 0; expert < op->x_width; expert++)
                biased[expert] = root_of_softplus(scores[expert]) + (bias ? bias[expert] : 0);
            rank_experts(biased, op->x_width, used, best);
        }
        for (int rank = 0; rank < used; rank++) total += best[rank].weight = root_of_softplus(scores[best[rank].expert]);
        for (int rank = 0; rank < used; rank++) {
            best[rank].weight *= op->scalar / total;
            int first = rank_in(best, used, best[rank].expert), spare = 0;
            if (first == rank) continue;
            while (rank_in(best, used, spare) < used) spare++;
            best[first].weight += best[rank].weight, best[rank] = (Choice){spare, 0};
        }
    }
}

INLINE int choice_count(const Op *op, const Step *step) { return step->row_count * op->experts_used; }

INLINE int max_tiles(const Op *op, const Step *step) {
    return min(choice_count(op, step), choice_count(op, step) / TILE_ROWS + op->experts);
}

static void list_tiles(const Op *op, const Step *step, const int *starts) {
    Plan *plan = resolve(step, op->third);
    int tile = 0;
    for (int expert = 0; expert < op->experts; expert++) {
        if (op->weight.lease >= 0 && step->leases[op->weight.lease + expert]) continue;  // A card has it cached.
        for (int first = starts[expert]; first < starts[expert + 1]; first += TILE_ROWS)
            plan[tile++].tile = (ExpertTile){expert, first, min(TILE_ROWS, starts[expert + 1] - first)};
    }
    while (tile < max_tiles(op, step)) plan[tile++].tile = (ExpertTile){0};
}

INLINE int dispatch_rows(const Step *step) { return max(1, ceil_div(step->row_count, step->threads)); }
static int dispatch_items(const Op *op, const Step *step) { return ceil_div(live_rows(op, step), dispatch_rows(step)); }

// Copies some rows to their sorted places. Every item counts all the choices itself, which is faster than waiting for
// one item to do it.
static void dispatch(const Op *op, const Step *step, int item) {
    const Choice *choices = resolve(step, op->other);
    int used = op->experts_used, starts[MAX_EXPERTS + 1] = {0}, taken[MAX_EXPERTS] = {0};
    int first_row = item * dispatch_rows(step), end_row = min(first_row + dispatch_rows(step), step->row_count);
    for (int index = 0; index < choice_count(op, step); index++) {
        starts[choices[index].expert + 1]++;
        taken[choices[index].expert] += index < first_row * used;
    }
    for (int expert = 0; expert < op->experts; expert++) starts[expert + 1] += starts[expert];
    if (item == 0) list_tiles(op, step, starts);

    Plan *plan = resolve(step, op->third);
    ActivationBlock *blocks = resolve(step, op->blocks);
    int width = op->x_width, row_blocks = width / BLOCK_VALUES;
    for (int row = first_row; row < end_row; row++)
        for (int index = row * used; index < (row + 1) * used; index++) {
            int expert = choices[index].expert, in_tile = taken[expert] % TILE_ROWS;
            int place = plan[index].place = starts[expert] + taken[expert]++;
            if (!blocks) {
                memcpy(row_of(step, op->out, width, place), row_of(step, op->x, width, row), width * sizeof(float));
                continue;
            }
            int first = place - in_tile, tile_rows = min(TILE_ROWS, starts[expert + 1] - first);
            const ActivationBlock *x = (const ActivationBlock *)resolve(step, op->x) + row;
            ActivationBlock *target = blocks + (size_t)first * row_blocks + in_tile;
            for (int block = 0; block < row_blocks; block++) target[block * tile_rows] = x[block * step->row_count];
        }
}

// An item takes several panels, as in `matmul`, if their sums fit. Such a step has few rows for each expert.
INLINE int items_per_expert_tile(const Op *op, const Step *step) {
    int together = tiles_by_type[op->type].max_panels;
    return ceil_div(op->out_width / PANEL_ROWS, step->row_count * together <= TILE_ROWS ? together : 1);
}

// Tiles go to the threads' shares round-robin, since the last share would otherwise get all the empty ones.
INLINE int tiles_per_share(const Op *op, const Step *step) { return ceil_div(max_tiles(op, step), step->threads); }

static int expert_product_items(const Op *op, const Step *step) {
    return tiles_per_share(op, step) * step->threads * items_per_expert_tile(op, step);
}

// Returns log2 of the number of stretches that a card cuts a row of an expert's matrix into.
INLINE int card_stretch_bits(int columns) { return columns >= 2048 ? 3 : columns >= 1024 ? 2 : columns >= 512; }

INLINE void write_expert_panel(const Op *op, const Step *step, ExpertTile rows, int panel, PanelSums *sums) {
    ActivationBlock *blocks = resolve(step, op->blocks);
    int width = op->out_width, panels = width / PANEL_ROWS, first = panel * PANEL_ROWS;
    const float *biases = resolve(step, op->bias), *scales = resolve(step, op->scales);
    const float *gates = resolve(step, op->other);
    float *out = resolve(step, op->out);
    // Without a scale or a bias, these are the values that change no bit.
    Floats scale = splat(scales ? scales[rows.expert] : 1), bias[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
        bias[v] = biases ? load(biases + rows.expert * width + first + v * LANES) : splat(-0.f);
    for (int row = 0; row < rows.count; row++) {
        size_t start = (size_t)(rows.first + row) * width + first;
        float *target = blocks ? sums[row] : out + start;
        UNROLL for (int at = 0; at < PANEL_ROWS; at += LANES) {
            Floats y = fused(load(sums[row] + at), scale, bias[at / LANES]);
            store(target + at, gates ? activate(op, load(gates + start + at), y) : y);
        }
        // A panel's 32 outputs make exactly one block.
        if (blocks) quantise_block(target, blocks + (size_t)rows.first * panels + panel * rows.count + row);
    }
}

// Prefetches what write_expert_panel reads and writes.
INLINE void fetch_expert_outputs(const Op *op, const Step *step, ExpertTile rows, int panel) {
    int width = op->out_width;
    size_t start = (size_t)rows.first * width + panel * PANEL_ROWS;
    const float *gates = resolve(step, op->other);
    const ActivationBlock *blocks = resolve(step, op->blocks);
    if (gates) fetch_outputs(gates + start, width, rows.count);
    if (blocks) __builtin_prefetch(blocks + (size_t)rows.first * (width / PANEL_ROWS) + panel * rows.count, 1);
    else fetch_outputs((const float *)resolve(step, op->out) + start, width, rows.count);
}

static void expert_product(const Op *op, const Step *step, int item) {
    int items = items_per_expert_tile(op, step), panel = item % items;
    int place = item / items, share_tiles = tiles_per_share(op, step);
    int number = place % share_tiles * step->threads + place / share_tiles;
    if (number >= max_tiles(op, step)) return;
    ExpertTile rows = ((const Plan *)resolve(step, op->third))[number].tile;
    if (!rows.count) return;
    size_t x_row_bytes = op->terms ? op->x_width / BLOCK_VALUES * sizeof(ActivationBlock) : op->x_width * sizeof(float);
    _Alignas(64) PanelSums sums[2 * TILE_ROWS];  // Any totals follow the sums, so that both are cleared at once.
    Tile tile = {
        .weights = resolve(step, op->weight),
        .x = (const uint8_t *)resolve(step, op->x) + rows.first * x_row_bytes,
        .x_rows = rows.count,
        .terms = 1,
        .columns = op->x_width,
        .rows = rows.count,
        .first_panel = rows.expert * (op->expert_rows / PANEL_ROWS) + panel,
        .panels = ceil_div(op->out_width / PANEL_ROWS - panel, items),
        .panel_step = items,
        .sums = sums,
        .stretch_bits = step->beside_card && op->terms ? card_stretch_bits(op->x_width) : 0,
    };
    tile.totals = tile.stretch_bits ? sums + tile.panels * tile.rows : sums;
    memset(sums, 0, (tile.totals - sums + tile.panels * tile.rows) * sizeof *sums);
    fetch_expert_outputs(op, step, rows, panel);
    unsigned mode = step->beside_card ? flush_denormals() : 0;
    tiles_by_type[op->type].accumulate(tile);
    if (tile.stretch_bits) end_stretch(tile);
    for (int index = 0; index < tile.panels; index++)
        write_expert_panel(op, step, rows, panel + index * items, tile.totals + index * rows.count);
    if (step->beside_card) restore_denormals(mode);
}

static void mix(const Op *op, const Step *step, int item) {
    int width = op->out_width, used = op->experts_used;
    const Choice *choices = resolve(step, op->other);
    const Plan *plan = resolve(step, op->third);
    unsigned mode = step->beside_card ? flush_denormals() : 0;
    EACH_ROW_OF_RUN(row) {
        float *out = row_of(step, op->out, width, row);
        if (!op->accumulate) memset(out, 0, width * sizeof *out);
        for (int index = row * used; index < (row + 1) * used; index++) {
            const float *result = row_of(step, op->x, width, plan[index].place);
            Floats weight = splat(choices[index].weight);
            for (int at = 0; at < width; at += LANES) store(out + at, fused(weight, load(result + at), load(out + at)));
        }
    }
    if (step->beside_card) restore_denormals(mode);
}
