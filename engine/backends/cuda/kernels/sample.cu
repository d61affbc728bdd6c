// One token for each row of logits, so that a step returns ids.
//   Shapes:  logits and work [draws, vocabulary]; out one i32 for each draw. The logits are left as they are.
//   Work:    a block for each draw. Odds are integers, 2^30 for the likeliest token, so their sums are exact in any
//            order. Each filter is a floor on the odds, found by bisection. One random number then picks a token.
//   Limit:   one multiprocessor's path to the cache: 30 passes over the row for each of top_k and top_p.
//   Checked: against `sample` in the oracle.
constexpr int SAMPLE_THREADS = 512, CERTAIN_ODDS = 1 << 30;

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
    for (int token = threadIdx.x; token < size; token += SAMPLE_THREADS)
        if (logits[token] > own_top) own_top = logits[token], own = token;
    top_logit = across_block<SAMPLE_THREADS>(own_top, Largest());
    return -across_block<SAMPLE_THREADS>(own_top == top_logit ? -own : -size, Largest());
}

template <bool BY_MASS> DEV i64 measure_from(const int* odds, int size, int floor) {
    i64 total = 0;
    for (int token = threadIdx.x; token < size; token += SAMPLE_THREADS)
        if (odds[token] >= floor) total += BY_MASS ? odds[token] : 1;
    return across_block<SAMPLE_THREADS>(total, Sum());
}

// The highest floor, from `floor` up, that still keeps `wanted` tokens, or that much of their odds.
template <bool BY_MASS> DEV int raise_floor(const int* odds, int size, int floor, double wanted) {
    for (int ceiling = CERTAIN_ODDS; floor < ceiling;) {
        int middle = floor + (ceiling - floor + 1) / 2;
        if (measure_from<BY_MASS>(odds, size, middle) >= wanted)
            floor = middle;
        else
            ceiling = middle - 1;
    }
    return floor;
}

KERNEL(SAMPLE_THREADS) sample(Op op, const Step* step) {
    __shared__ i64 mass_of_thread[SAMPLE_THREADS];
    int output = blockIdx.x, size = op.x_width;
    if (output >= step->draw_count) return;
    Draw draw = step->draws[output];
    float* logits = row_of(step, op.other, size, output);
    int* pick = resolve<int>(step, op.out) + output;

    const float* raw = row_of(step, op.x, size, output);
    for (int token = threadIdx.x; token < size; token += SAMPLE_THREADS) logits[token] = raw[token];
    __syncthreads();
    for (int index = threadIdx.x; index < draw.adjustment_count; index += SAMPLE_THREADS) {
        Adjustment adjustment = step->adjustments[draw.first_adjustment + index];  // Each names another token.
        float& logit = logits[adjustment.token];
        logit = (logit > 0 ? logit / adjustment.penalty : logit * adjustment.penalty) + adjustment.shift;
    }
    __syncthreads();

    float top_logit;
    int best = likeliest(logits, size, top_logit);
    if (threadIdx.x == 0) *pick = best;  // It stands if the draw is greedy, or the logits are not numbers.
    if (draw.temperature < 1.2e-38f) return;

    int* odds = (int*)logits;
    for (int token = threadIdx.x; token < size; token += SAMPLE_THREADS)
        odds[token] = (int)(fmaxf(expf((logits[token] - top_logit) / draw.temperature), 0) * CERTAIN_ODDS);
    int floor = 1;
    if (draw.top_k > 0) floor = raise_floor<false>(odds, size, floor, draw.top_k);
    if (draw.top_p < 1)
        floor = raise_floor<true>(odds, size, floor, (double)draw.top_p * measure_from<true>(odds, size, floor));
    floor = max(floor, (int)(draw.min_p * CERTAIN_ODDS));
    i64 left = uniform(draw.seed, step->rows[draw.row].position) * measure_from<true>(odds, size, floor);

    // Now each thread takes a run of tokens, and the one whose run holds the target walks to it.
    int run = ceil_div(size, SAMPLE_THREADS), first = threadIdx.x * run, end = min(first + run, size);
    i64 mass = 0;
    for (int token = first; token < end; token++) mass += odds[token] >= floor ? odds[token] : 0;
    mass_of_thread[threadIdx.x] = mass;
    __syncthreads();
    for (int earlier = 0; mass && earlier < (int)threadIdx.x; earlier++) left -= mass_of_thread[earlier];
    for (int token = first; left >= 0 && left < mass && token < end; token++)
        if (odds[token] >= floor && (left -= odds[token]) < 0) *pick = token;
}
