// One token for each row of logits, so that a step returns ids.
//   Shapes:  logits and work [draws, vocabulary]; out one i32 for each draw. The logits are left as they are.
//   Work:    a block for each draw. Odds are integers, 2^30 for the likeliest token, so their sums are exact in any
//            order. Each filter is a floor on the odds, found ten bits at a time. A random number then picks a token.
//   Limit:   one multiprocessor's path to the cache: one pass over the row if greedy, and at most thirteen.
//   Checked: against `sample` in the oracle.
constexpr int BIN_BITS = 10, BINS = 1 << BIN_BITS, SAMPLE_THREADS = BINS, SAMPLE_WARPS = SAMPLE_THREADS / WARP;
constexpr int CERTAIN_ODDS = 1 << 3 * BIN_BITS;
constexpr float LOWEST_FLOAT = -3.402823466e38f;

// Output number `position` of a SplitMix64 generator, in [0, 1).
DEV double uniform(u64 seed, int position) {
    u64 state = seed + (u64)(position + 1) * 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return ((state ^ state >> 31) >> 11) * 0x1p-53;
}

// The first of the largest, passing over values that are not numbers.
DEV int likeliest(const float* logits, int size, float& top_logit) {
    float own_top = minus_infinity();
    int own = 0;
    for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) {
        if (logit > own_top) own_top = logit, own = token;
    });
    top_logit = across_block<SAMPLE_THREADS>(own_top, Largest());
    return -across_block<SAMPLE_THREADS>(own_top == top_logit ? -own : -size, Largest());
}

DEV i64 mass_from(const int* odds, int size, int floor) {
    i64 mass = 0;
    for_each<SAMPLE_THREADS>(odds, size, [&](int, int own) { mass += own >= floor ? own : 0; });
    return across_block<SAMPLE_THREADS>(mass, Sum());
}

// The sum over this thread and all later ones.
DEV i64 sum_onwards(i64 value) {
    __shared__ i64 of_warp[SAMPLE_WARPS];
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        i64 later = __shfl_sync(ALL_LANES, value, lane_id() + distance);
        if (lane_id() + distance < WARP) value += later;
    }
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    for (int warp = warp_id() + 1; warp < SAMPLE_WARPS; warp++) value += of_warp[warp];
    __syncthreads();
    return value;
}

// The highest floor, from `floor` up, that still keeps `wanted` tokens, or that much of their odds.
// The first and last bins are crowded, so the first is never counted and the last is summed in registers.
DEV int raise_floor(const int* odds, int size, int floor, bool by_mass, double wanted) {
    __shared__ u64 bins[BINS];
    for (int shift = 2 * BIN_BITS; shift >= 0; shift -= BIN_BITS) {
        bins[threadIdx.x] = 0;
        __syncthreads();
        i64 beyond = 0;
        for_each<SAMPLE_THREADS>(odds, size, [&](int, int own) {
            int bin = (own - floor) >> shift, measure = by_mass ? own : 1;
            if (bin >= BINS - 1)
                beyond += measure;
            else if (bin > 0)
                atomicAdd(&bins[bin], (u64)measure);
        });
        beyond = across_block<SAMPLE_THREADS>(beyond, Sum());
        i64 kept = beyond + sum_onwards(bins[threadIdx.x]);
        floor += across_block<SAMPLE_THREADS>(kept > 0 && kept >= wanted ? (int)threadIdx.x : 0, Largest()) << shift;
    }
    return floor;
}

// The token that lies `share` of the way through the odds that are kept, or -1 if none is.
// Each warp sums a part of the range, which then narrows to the part that holds the token.
DEV int token_at(const int* odds, int size, int floor, double share) {
    __shared__ i64 mass_of_part[SAMPLE_WARPS];
    i64 total = mass_from(odds, size, floor), left = share * total;
    if (!total) return -1;
    int first = 0;
    for (int span = size; span > 1;) {
        span = ceil_div(span, SAMPLE_WARPS);
        int start = first + warp_id() * span, end = min(start + span, size);
        i64 mass = 0;
#pragma unroll 8
        for (int token = start + lane_id(); token < end; token += WARP) mass += odds[token] >= floor ? odds[token] : 0;
        mass = across_lanes(mass, Sum());
        if (lane_id() == 0) mass_of_part[warp_id()] = mass;
        __syncthreads();
        for (int part = 0; left >= mass_of_part[part]; part++) left -= mass_of_part[part], first += span;
        __syncthreads();
    }
    return first;
}

// An allowed token stays above all the others, even if its logit is not a finite number.
DEV void apply_mask(const u32* mask, const float* logits, float* masked, int size) {
    for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) {
        masked[token] = mask[token / 32] >> token % 32 & 1 ? fmaxf(logit, LOWEST_FLOAT) : minus_infinity();
    });
    __syncthreads();
}

KERNEL(SAMPLE_THREADS) sample(Op op, const Step* step) {
    int output = blockIdx.x, size = op.x_width;
    if (output >= step->draw_count) return;
    Draw draw = step->draws[output];
    float *logits = row_of(step, op.x, size, output), *work = row_of(step, op.other, size, output);
    if (draw.adjustment_count) {
        for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) { work[token] = logit; });
        logits = work;
        __syncthreads();
        for (int index = threadIdx.x; index < draw.adjustment_count; index += SAMPLE_THREADS) {
            Adjustment adjustment = step->adjustments[draw.first_adjustment + index];  // Each names another token.
            float& logit = logits[adjustment.token];
            logit = (logit > 0 ? logit / adjustment.penalty : logit * adjustment.penalty) + adjustment.shift;
        }
        __syncthreads();
    }
    if (draw.mask >= 0) {
        apply_mask(step->masks + (i64)draw.mask * ceil_div(size, 32), logits, work, size);
        logits = work;
    }

    float top_logit;
    int pick = likeliest(logits, size, top_logit);  // It stands if the draw is greedy, or the logits are not numbers.
    if (draw.temperature >= 1.2e-38f) {
        int *odds = (int*)work, floor = 1;
        for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) {
            odds[token] = (int)(fmaxf(expf((logit - top_logit) / draw.temperature), 0) * CERTAIN_ODDS);
        });
        __syncthreads();
        if (draw.top_k > 0) floor = raise_floor(odds, size, floor, false, draw.top_k);
        if (draw.top_p < 1)
            floor = raise_floor(odds, size, floor, true, (double)draw.top_p * mass_from(odds, size, floor));
        floor = max(floor, (int)(draw.min_p * CERTAIN_ODDS));
        int drawn = token_at(odds, size, floor, uniform(draw.seed, step->rows[draw.row].position));
        if (drawn >= 0) pick = drawn;
    }
    if (threadIdx.x == 0) resolve<int>(step, op.out)[output] = pick;
}
