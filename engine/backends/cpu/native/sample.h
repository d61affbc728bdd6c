// One token for each row of logits.
//   Shapes:  logits and work [draws, vocabulary]; out one i32 for each draw. The logits are left as they are.
//   Work:    an item is a draw. Odds are integers, 2^30 for the likeliest token, so their sums are exact in any order.
//            Each filter is a floor on the odds, found by bisection: nothing is sorted, and ties stand or fall
//            together. One random number then picks a token, counting in vocabulary order.
//   Limit:   30 passes over the row for each of top_k and top_p.
//   Checked: against `sample` in the oracle.
#pragma once

#include <float.h>

#include "vector.h"

enum { CERTAIN_ODDS = 1 << 30 };

typedef int32_t Odds __attribute__((may_alias));

// Output number `position` of a SplitMix64 generator, in [0, 1).
INLINE double uniform(uint64_t seed, int position) {
    uint64_t state = seed + (uint64_t)(position + 1) * 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return ((state ^ state >> 31) >> 11) * 0x1p-53;
}

// The first of the largest, passing over values that are not numbers.
static int likeliest(const float *logits, int size) {
    Floats top = splat(-INFINITY);
    for (int at = 0; at < size; at += LANES) top = larger(load_some(logits + at, size - at, -INFINITY), top);
    float top_logit = largest_lane(top);
    for (int token = 0; token < size; token++)
        if (logits[token] == top_logit) return token;
    return 0;
}

static int64_t count_from(const Odds *odds, int size, int floor) {
    int count = 0;
    for (int token = 0; token < size; token++) count += odds[token] >= floor;
    return count;
}

static int64_t mass_from(const Odds *odds, int size, int floor) {
    uint64_t mass = 0;
    for (int token = 0; token < size; token++) mass += (uint32_t)(odds[token] >= floor ? odds[token] : 0);
    return mass;
}

// The highest floor, from `floor` up, that still keeps `wanted` by this measure.
static int raise_floor(const Odds *odds, int size, int floor, int64_t measure(const Odds *, int, int), double wanted) {
    for (int ceiling = CERTAIN_ODDS; floor < ceiling;) {
        int middle = floor + (ceiling - floor + 1) / 2;
        if (measure(odds, size, middle) >= wanted)
            floor = middle;
        else
            ceiling = middle - 1;
    }
    return floor;
}

static int draw_token(const Draw *draw, int position, float *logits, int size) {
    int best = likeliest(logits, size);
    if (draw->temperature == 0) return best;
    float top_logit = logits[best];
    for (int at = 0; at < size; at += LANES) {
        Floats share = exponential((load_some(logits + at, size - at, 0) - top_logit) / draw->temperature);
        store_some(logits + at, size - at, (Floats)TO(Ints, share * (float)CERTAIN_ODDS));
    }

    const Odds *odds = (const Odds *)logits;
    int floor = 1;
    if (draw->top_k > 0) floor = raise_floor(odds, size, floor, count_from, draw->top_k);
    if (draw->top_p < 1)
        floor = raise_floor(odds, size, floor, mass_from, (double)draw->top_p * mass_from(odds, size, floor));
    floor = greatest(floor, draw->min_p * (float)CERTAIN_ODDS);

    int64_t left = uniform(draw->seed, position) * mass_from(odds, size, floor);
    for (int token = 0; token < size; token++)
        if (odds[token] >= floor && (left -= odds[token]) < 0) return token;
    return best;  // Only if the logits are not numbers.
}

// An allowed token stays above all the others, even if its logit is not a finite number.
static void apply_mask(const uint32_t *mask, float *logits, int size) {
    for (int token = 0; token < size; token++) {
        float kept = logits[token] > -FLT_MAX ? logits[token] : -FLT_MAX;
        logits[token] = mask[token / 32] >> token % 32 & 1 ? kept : -INFINITY;
    }
}

static void sample(const Op *op, const Step *step, int output) {
    const Draw *draw = &step->draws[output];
    int size = op->x_width;
    float *logits = row_of(step, op->other, size, output);
    memcpy(logits, row_of(step, op->x, size, output), size * sizeof(float));
    for (int index = 0; index < draw->adjustment_count; index++) {
        Adjustment adjustment = step->adjustments[draw->first_adjustment + index];
        float logit = logits[adjustment.token];
        float penalised = logit > 0 ? logit / adjustment.penalty : logit * adjustment.penalty;
        logits[adjustment.token] = penalised + adjustment.shift;
    }
    if (draw->mask >= 0) apply_mask(step->masks + (size_t)draw->mask * ceil_div(size, 32), logits, size);
    int32_t *picks = resolve(step, op->out);
    picks[output] = draw_token(draw, step->rows[draw->row].position, logits, size);
}
