// DFlash 2's convolution and selector, and the map from a reduced vocabulary to the target's.
//   Shapes:  x and out [rows, width], base [2, taps, width], deltas [rows, 2, taps, width / head_dim]. Candidates are
//            [outputs, x_width], their embeddings [outputs, x_width, head_dim], and their pairs [outputs, x_width²].
//   Work:    an item is a row. A convolution reads the rows before its own, so it waits for all earlier work.
//   Limit:   nothing that matters: a draft's block has a few rows, and each is far cheaper than one matmul.
//   Checked: against ops.ConvolveBlock, MapTokens and ScorePairs in the oracle.
#pragma once

#include "rowwise.h"

static void convolve_block(const Op *op, const Step *step, int row) {
    int width = op->out_width, group_width = op->head_dim, groups = width / group_width, side = op->variant;
    const float *base = row_of(step, op->weight, op->taps * width, side);
    const float *deltas = row_of(step, op->other, op->taps * groups, 2 * row + side);
    float *out = row_of(step, op->out, width, row);
    if (!op->accumulate) memset(out, 0, width * sizeof *out);
    for (int tap = 0, source = row; tap < op->taps && source >= 0; tap++, source = step->rows[source].parent) {
        const float *x = row_of(step, op->x, width, source);
        for (int group = 0; group < groups; group++) {
            float delta = deltas[tap * groups + group];
            for (int at = group * group_width; at < (group + 1) * group_width; at++)
                out[at] += (base[tap * width + at] + delta) * x[at];
        }
    }
}

static void map_tokens(const Op *op, const Step *step, int output) {
    const float *table = resolve(step, op->weight);
    const Candidate *candidates = resolve(step, op->x);
    Candidate *out = resolve(step, op->out);
    for (int at = output * op->x_width; at < (output + 1) * op->x_width; at++)
        out[at] = (Candidate){table[candidates[at].token], candidates[at].probability};
}

INLINE float gated_product(const float *a, const float *gate, const float *b, int width) {
    Floats sums = {0};
    for (int at = 0; at < width; at += LANES) {
        Floats gated = load_some(a + at, width - at, 0) * load_some(gate + at, width - at, 0);
        sums = fused(gated, load_some(b + at, width - at, 0), sums);
    }
    return sum_of_lanes(sums);
}

static void score_pairs(const Op *op, const Step *step, int output) {
    int count = op->x_width, rank = op->head_dim, first = output * count;
    const Candidate *candidates = (const Candidate *)resolve(step, op->x) + first;
    const float *gate = row_of(step, op->other, rank, output);
    for (int before = first; before < first + count; before++) {
        const float *predecessor = row_of(step, op->third, rank, before);
        Candidate *out = (Candidate *)resolve(step, op->out) + before * count;  // `probability` first holds the score.
        float top_score = -INFINITY, exp_sum = 0;
        for (int at = 0; at < count; at++) {
            float product = gated_product(predecessor, gate, row_of(step, op->scales, rank, first + at), rank);
            out[at] = (Candidate){candidates[at].token, logf(candidates[at].probability) + product};
            top_score = fmaxf(top_score, out[at].probability);
        }
        for (int at = 0; at < count; at++) exp_sum += out[at].probability = expf(out[at].probability - top_score);
        for (int at = 0; at < count; at++) out[at].probability /= exp_sum;
    }
}
