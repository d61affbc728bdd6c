// Finds the few most likely tokens in each row of logits, for a draft model to propose.
//   Shapes:  logits [outputs, vocabulary]; out [outputs, out_width] of a token and its probability. No scratch.
//   Work:    an item is a row, which is read once, in chunks. A chunk's largest logit says whether any of its tokens
//            can join the best, and whether its exponentials can add to the softmax's sum. Masked chunks do neither.
//   Limit:   the exponentials.
//   Checked: against ops.TopK in the oracle.
#pragma once

#include "vector.h"

enum { RANKED_CHUNK_TOKENS = 128 };
enum { NEGLIGIBLE_LOGIT_GAP = 30 };  // A million tokens this far below the best add 1e-7 to the sum.

// Inserts a token into `best`, which is in order, if it beats the last. `probability` holds the logit so far.
INLINE void offer_token(Candidate *best, int last, int token, float logit) {
    if (!(logit > best[last].probability)) return;
    int place = last;
    for (; place > 0 && logit > best[place - 1].probability; place--) best[place] = best[place - 1];
    best[place] = (Candidate){token, logit};
}

static void top_k(const Op *op, const Step *step, int output) {
    int size = op->x_width, last = op->out_width - 1;
    const float *logits = row_of(step, op->x, size, output);
    Candidate *best = (Candidate *)resolve(step, op->out) + output * op->out_width;
    for (int place = 0; place <= last; place++) best[place] = (Candidate){0, -INFINITY};

    float top_logit = -INFINITY;
    Floats exp_sums = {0};  // Of the logits so far, less `top_logit`.
    for (int first = 0; first < size; first += RANKED_CHUNK_TOKENS) {
        int end = min(first + RANKED_CHUNK_TOKENS, size);
        Floats tops = splat(-INFINITY), part = {0};
        for (int at = first; at < end; at += LANES) tops = larger(load_some(logits + at, end - at, -INFINITY), tops);
        float chunk_top = largest_lane(tops);
        if (chunk_top > best[last].probability)
            for (int token = first; token < end; token++) offer_token(best, last, token, logits[token]);
        if (chunk_top > top_logit) exp_sums *= expf(top_logit - chunk_top), top_logit = chunk_top;
        if (!(chunk_top - top_logit > -NEGLIGIBLE_LOGIT_GAP)) continue;
        for (int at = first; at < end; at += LANES)
            part += exponential(load_some(logits + at, end - at, -INFINITY) - top_logit);
        exp_sums += part;
    }

    float exp_sum = sum_of_lanes(exp_sums);
    for (int place = 0; place <= last; place++)
        best[place].probability = expf(best[place].probability - top_logit) / exp_sum;
}
