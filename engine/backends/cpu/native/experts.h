// A mixture of experts: choosing them, sorting the rows by expert, their products, and the sum of their answers.
//   Shapes:  between dispatch and mix, there is a row for each choice, sorted by expert. One expert's rows are cut into
//            tiles, and each tile lies as the x of a small product would. An expert's matrix is whole panels.
//   Work:    a product's item is some panels by a tile, done by the code of product.h. So prefill reads an expert once
//            for each 128 rows that chose it, and a row's sums do not depend on the others. Mix adds in order of rank.
//   Limit:   memory bandwidth when decoding, the multiplier in prefill.
//   Checked: against ops.Route, ops.Dispatch, ops.ExpertProduct and ops.Mix in the oracle.
#pragma once

#include "product.h"
#include "rowwise.h"

// An insertion sort, which gives distinct experts even when the scores are not numbers.
static void route(const Op *op, const Step *step, int item) {
    int used = op->out_width;
    EACH_ROW_OF_RUN(row) {
        const float *scores = row_of(step, op->x, op->x_width, row);
        Choice *best = (Choice *)resolve(step, op->out) + (size_t)row * used;
        for (int expert = 0; expert < op->x_width; expert++) {
            int rank = least(expert, used);
            for (; rank > 0 && scores[expert] > best[rank - 1].weight; rank--)
                if (rank < used) best[rank] = best[rank - 1];
            if (rank < used) best[rank] = (Choice){expert, scores[expert]};
        }
        float top_score = best[0].weight, total = 0;
        for (int rank = 0; rank < used; rank++) total += best[rank].weight = expf(best[rank].weight - top_score);
        for (int rank = 0; rank < used; rank++) best[rank].weight /= total;
    }
}

INLINE int choice_count(const Op *op, const Step *step) { return step->row_count * op->experts_used; }

INLINE int most_tiles(const Op *op, const Step *step) {
    return least(choice_count(op, step), choice_count(op, step) / TILE_ROWS + op->experts);
}

static void list_tiles(const Op *op, const Step *step, const int *starts) {
    Plan *plan = resolve(step, op->third);
    int tile = 0;
    for (int expert = 0; expert < op->experts; expert++)
        for (int first = starts[expert]; first < starts[expert + 1]; first += TILE_ROWS)
            plan[tile++].tile = (ExpertTile){expert, first, least(TILE_ROWS, starts[expert + 1] - first)};
    while (tile < most_tiles(op, step)) plan[tile++].tile = (ExpertTile){0};
}

// Every item counts all the choices for itself, which costs less than waiting for one to do it.
static void dispatch(const Op *op, const Step *step, int item) {
    const Choice *choices = resolve(step, op->other);
    int used = op->experts_used, starts[MAX_EXPERTS + 1] = {0}, taken[MAX_EXPERTS] = {0};
    for (int index = 0; index < choice_count(op, step); index++) {
        starts[choices[index].expert + 1]++;
        taken[choices[index].expert] += index < item * run_rows(op, step) * used;
    }
    for (int expert = 0; expert < op->experts; expert++) starts[expert + 1] += starts[expert];
    if (item == 0) list_tiles(op, step, starts);

    Plan *plan = resolve(step, op->third);
    ActivationBlock *blocks = resolve(step, op->blocks);
    int width = op->x_width, row_blocks = width / BLOCK_VALUES;
    EACH_ROW_OF_RUN(row)
        for (int index = row * used; index < (row + 1) * used; index++) {
            int expert = choices[index].expert, in_tile = taken[expert] % TILE_ROWS;
            int place = plan[index].place = starts[expert] + taken[expert]++;
            if (!blocks) {
                memcpy(row_of(step, op->out, width, place), row_of(step, op->x, width, row), width * sizeof(float));
                continue;
            }
            int first = place - in_tile, tile_rows = least(TILE_ROWS, starts[expert + 1] - first);
            const ActivationBlock *x = (const ActivationBlock *)resolve(step, op->x) + row;
            ActivationBlock *target = blocks + (size_t)first * row_blocks + in_tile;
            for (int block = 0; block < row_blocks; block++) target[block * tile_rows] = x[block * step->row_count];
        }
}

// Fewer for each tile, the more tiles there are.
INLINE int runs_per_tile(const Op *op, const Step *step) {
    return least(op->out_width / PANEL_ROWS, ceil_div(2 * ITEMS_PER_THREAD * step->threads, most_tiles(op, step)));
}

static int expert_product_items(const Op *op, const Step *step) {
    return step->row_count ? most_tiles(op, step) * runs_per_tile(op, step) : 0;
}

static void expert_product(const Op *op, const Step *step, int item) {
    int panels = op->out_width / PANEL_ROWS, runs = runs_per_tile(op, step), run = item % runs;
    ExpertTile rows = ((const Plan *)resolve(step, op->third))[item / runs].tile;
    if (!rows.count) return;
    size_t x_row_bytes = op->terms ? op->x_width / BLOCK_VALUES * sizeof(ActivationBlock) : op->x_width * sizeof(float);
    const uint8_t *x = (const uint8_t *)resolve(step, op->x) + rows.first * x_row_bytes;
    _Alignas(64) float sums[TILE_ROWS][PANEL_ROWS];
    Tile tile = {resolve(step, op->weight), x, rows.count, op->x_width, rows.count, sums};
    ActivationBlock *blocks = resolve(step, op->blocks);

    for (int panel = panels * run / runs; panel < panels * (run + 1) / runs; panel++) {
        memset(sums, 0, rows.count * sizeof *sums);
        tile_for_type[op->type](tile, rows.expert * (op->expert_rows / PANEL_ROWS) + panel, 0);
        for (int row = 0; row < rows.count; row++) {
            if (op->other.lease >= 0) {
                const float *gate = row_of(step, op->other, op->out_width, rows.first + row) + panel * PANEL_ROWS;
                for (int at = 0; at < PANEL_ROWS; at += LANES)
                    store(sums[row] + at, silu(load(gate + at)) * load(sums[row] + at));
            }
            if (blocks)  // A panel's outputs are just one block.
                quantise_block(sums[row], blocks + (size_t)rows.first * panels + panel * rows.count + row);
            else
                memcpy(row_of(step, op->out, op->out_width, rows.first + row) + panel * PANEL_ROWS, sums[row],
                       sizeof *sums);
        }
    }
}

static void mix(const Op *op, const Step *step, int item) {
    int width = op->out_width, used = op->experts_used;
    const Choice *choices = resolve(step, op->other);
    const Plan *plan = resolve(step, op->third);
    EACH_ROW_OF_RUN(row) {
        float *out = row_of(step, op->out, width, row);
        for (int index = row * used; index < (row + 1) * used; index++) {
            const float *answer = row_of(step, op->x, width, plan[index].place);
            Floats weight = splat(choices[index].weight);
            for (int at = 0; at < width; at += LANES) store(out + at, fused(weight, load(answer + at), load(out + at)));
        }
    }
}
