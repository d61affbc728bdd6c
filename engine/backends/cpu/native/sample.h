// Samples one token from each row of logits.
//   Shapes:  logits and work [outputs, vocabulary]; out a SampledToken for each row. The logits are not changed.
//   Work:    an item is a row. Each token gets an integer weight, 2^30 for the most likely one, so sums are exact in
//            any order. Each filter (top-k, top-p, min-p) becomes a floor on the weights, the first two by bisection.
//            Nothing is sorted, and tied tokens are kept or dropped together. The remaining tokens then race, as
//            engine/backends/draws.py explains.
//   Limit:   a few passes over the row, after which bisection continues in a shortlist. A nearly uniform row takes over
//            30 passes. Penalties take two more, and one over the answer so far.
//   Checked: against `sample` in the oracle.
#pragma once

#include <float.h>

#include "vector.h"

enum { TOP_WEIGHT = 1 << 30, SHORTLIST_TOKENS = 4096, CHUNK_TOKENS = 64 };

// A token's tally counts its uses in the repeat penalty's window in the low bits, and in the output above those.
enum { REPEAT_WINDOW_TOKENS = 64, WINDOW_BITS = 7, IN_OUTPUT = 1 << WINDOW_BITS };

typedef int32_t Weight __attribute__((may_alias));
typedef int32_t Tally __attribute__((may_alias));

// Returns output number `position` of a SplitMix64 generator, which is the key of that position's random draws.
INLINE uint64_t key_of(uint64_t seed, int position) {
    uint64_t state = seed + (uint64_t)(position + 1) * 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
}

INLINE uint32_t random_bits(uint64_t key, uint32_t token) {
    uint32_t bits = (token + (uint32_t)key) * 0x9E3779B1u;
    bits = ((bits ^ bits >> 16) + (uint32_t)(key >> 32)) * 0x21F0AAADu;
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    return bits ^ bits >> 15;
}

// Returns the first token with the largest logit, ignoring NaNs.
static int argmax(const float *logits, int size) {
    int best = 0;
    float top_logit = -INFINITY;
    for (int first = 0; first < size; first += CHUNK_TOKENS) {
        Floats top = splat(top_logit);
        UNROLL for (int at = first; at < first + CHUNK_TOKENS; at += LANES)
            if (at < size) top = larger(load_some(logits + at, size - at, -INFINITY), top);
        if (largest_lane(top) > top_logit) best = first, top_logit = largest_lane(top);
    }
    for (int token = best; token < size; token++)
        if (logits[token] == top_logit) return token;
    return 0;
}

static int64_t count_from(const Weight *weights, int size, int floor) {
    int count = 0;
    for (int token = 0; token < size; token++) count += weights[token] >= floor;
    return count;
}

static int64_t mass_from(const Weight *weights, int size, int floor) {
    uint64_t mass = 0;
    for (int token = 0; token < size; token++) mass += (uint32_t)(weights[token] >= floor ? weights[token] : 0);
    return mass;
}

static int list_from(const Weight *weights, int size, int floor, Weight *list) {
    int count = 0;
    for (int first = 0; first < size; first += CHUNK_TOKENS) {
        int end = min(first + CHUNK_TOKENS, size);
        if (count_from(weights + first, end - first, floor))
            for (int token = first; token < end; token++)
                if (weights[token] >= floor) list[count++] = weights[token];
    }
    return count;
}

// Returns the highest floor, from `floor` up, for which the tokens that remain still measure at least `wanted`.
static int raise_floor(const Weight *weights, int size, int floor, int64_t measure(const Weight *, int, int),
                       double wanted) {
    Weight shortlist[SHORTLIST_TOKENS];
    for (int ceiling = TOP_WEIGHT; floor < ceiling;) {
        // Bisect on a logarithmic scale, since weights span many orders of magnitude.
        int middle = max(floor + 1, sqrt((double)floor * ceiling));
        if (measure(weights, size, middle) < wanted) {
            ceiling = middle - 1;
            continue;
        }
        floor = middle;
        if (size > SHORTLIST_TOKENS && count_from(weights, size, floor) <= SHORTLIST_TOKENS)
            size = list_from(weights, size, floor, shortlist), weights = shortlist;
    }
    return floor;
}

// Returns when a token finishes the race: an exponential random number, divided by the token's weight.
static double finish_time(uint64_t key, int token, int weight) {
    return -log1p((random_bits(key, token) + 0.5) * -0x1p-32) / weight;
}

// Returns false only if a token cannot finish by `time`. It needs no logarithm, because -log(1 - u) is at least u.
INLINE int may_finish_by(uint64_t key, int token, int weight, float time) {
    return (int)(random_bits(key, token) >> 1) <= time * 0x1.001p31f * weight;  // The factor leaves room for rounding.
}

// Returns the token that finishes first, of `favourite`, which has the top weight, and those from `floor` up.
static int race(uint64_t key, const Weight *weights, int size, int floor, int favourite) {
    int winner = favourite;
    double best_time = finish_time(key, favourite, TOP_WEIGHT);
    for (int first = 0; first < size; first += CHUNK_TOKENS) {
        int end = min(first + CHUNK_TOKENS, size), contenders = 0;
        if (!count_from(weights + first, end - first, floor)) continue;
        for (int token = first; token < end; token++)
            contenders += may_finish_by(key, token, weights[token], best_time);
        for (int token = first; contenders && token < end; token++) {
            if (weights[token] < floor || !may_finish_by(key, token, weights[token], best_time)) continue;
            double time = finish_time(key, token, weights[token]);
            if (time < best_time) best_time = time, winner = token;
        }
    }
    return winner;
}

// Samples a token from logits that are already adjusted and masked. `work` may be the logits themselves.
static int sample_token(const SamplingRow *sampling, int position, const float *logits, float *work, int size) {
    int best = argmax(logits, size);
    if (sampling->temperature == 0) return best;
    float top_logit = logits[best];
    for (int at = 0; at < size; at += LANES) {
        Floats share = exponential((load_some(logits + at, size - at, 0) - top_logit) / sampling->temperature);
        store_some(work + at, size - at, (Floats)TO(Ints, share * (float)TOP_WEIGHT));
    }

    const Weight *weights = (const Weight *)work;
    int floor = 1;
    if (sampling->top_k > 0) floor = raise_floor(weights, size, floor, count_from, sampling->top_k);
    if (sampling->top_p < 1)
        floor = raise_floor(weights, size, floor, mass_from, (double)sampling->top_p * mass_from(weights, size, floor));
    floor = max(floor, sampling->min_p * (float)TOP_WEIGHT);
    return race(key_of(sampling->seed, position), weights, size, floor, best);
}

// Writes every token's tally for a row: from the history, the recent tokens, and the draft tokens on the row's path.
static void tally_tokens(const Step *step, const Penalties *penalties, int row, Tally *tallies, int size) {
    memset(tallies, 0, size * sizeof *tallies);
    for (int index = 0; index < penalties->stored_count; index++) tallies[penalties->history[index]] += IN_OUTPUT;
    int depth = 0;
    for (; step->rows[row].position >= penalties->known_tokens; row = step->rows[row].parent, depth++)
        tallies[step->rows[row].token] += IN_OUTPUT + (depth < REPEAT_WINDOW_TOKENS);
    int last = penalties->first_recent + penalties->recent_count - 1;
    for (int age = 0; age < penalties->recent_count; age++)
        tallies[step->recent_tokens[last - age]] +=
            (age < penalties->unstored_count) * IN_OUTPUT + (depth + age < REPEAT_WINDOW_TOKENS);
}

// Replaces the tallies in `work` with the penalised logits.
static void penalise(const Penalties *penalties, const float *logits, float *work, int size) {
    float repeat = penalties->repeat, presence = penalties->presence, frequency = penalties->frequency;
    for (int at = 0; at < size; at += LANES) {
        Ints tallies = (Ints)load_some(work + at, size - at, 0), uses = tallies >> WINDOW_BITS;
        Floats x = load_some(logits + at, size - at, 0);
        if (repeat != 1) x = choose((tallies & (IN_OUTPUT - 1)) > 0, choose(x > 0, x / repeat, x * repeat), x);
        store_some(work + at, size - at, choose(uses > 0, x - (presence + frequency * TO(Floats, uses)), x));
    }
}

// Sets the logits of forbidden tokens to -inf. An allowed token stays above them, even if its logit is -inf or NaN.
static void apply_mask(const uint32_t *mask, float *logits, int size) {
    for (int token = 0; token < size; token++) {
        float kept = logits[token] > -FLT_MAX ? logits[token] : -FLT_MAX;
        logits[token] = mask[token / 32] >> token % 32 & 1 ? kept : -INFINITY;
    }
}

// Returns the sum of exp(logit - top_logit) over all tokens.
static float exp_sum_of(const float *logits, int size, float top_logit) {
    Floats total = {0};
    for (int first = 0; first < size; first += CHUNK_TOKENS) {  // Sum in chunks, so that small terms are not lost.
        Floats part = {0};
        UNROLL for (int at = first; at < first + CHUNK_TOKENS; at += LANES)
            if (at < size) part += exponential(load_some(logits + at, size - at, -INFINITY) - top_logit);
        total += part;
    }
    return sum_of_lanes(total);
}

static float logprob_of(const float *logits, int size, int token) {
    float top_logit = logits[argmax(logits, size)];
    return logits[token] - top_logit - logf(exp_sum_of(logits, size, top_logit));
}

static void sample(const Op *op, const Step *step, int output) {
    const SamplingRow *sampling = &step->sampling_rows[output];
    int size = op->x_width;
    float *logits = row_of(step, op->x, size, output), *work = row_of(step, op->other, size, output);
    if (sampling->penalties >= 0) {
        tally_tokens(step, &step->penalties[sampling->penalties], sampling->row, (Tally *)work, size);
        penalise(&step->penalties[sampling->penalties], logits, work, size);
        logits = work;
    } else if (sampling->bias_count || sampling->mask >= 0) {
        logits = memcpy(work, logits, size * sizeof(float));
    }
    for (int index = sampling->first_bias; index < sampling->first_bias + sampling->bias_count; index++)
        logits[step->biases[index].token] += step->biases[index].shift;
    if (sampling->mask >= 0) apply_mask(step->masks + (size_t)sampling->mask * ceil_div(size, 32), logits, size);
    int token = sample_token(sampling, step->rows[sampling->row].position, logits, work, size);
    SampledToken *sampled = resolve(step, op->out);
    sampled[output] =
        (SampledToken){token, sampling->wants_logprob ? logprob_of(row_of(step, op->x, size, output), size, token) : 0};
}
