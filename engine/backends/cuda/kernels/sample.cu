// Samples one token from each row of logits, so that a step returns token ids instead of logits.
//   Shapes:  logits and work [sampled rows, vocabulary]; out a SampledToken for each row. The logits are not changed.
//   Work:    a block for each row. A token's odds are its unnormalised probability as an integer, 2^30 for the
//            likeliest token, so that sums are exact in any order. Top-k, top-p and min-p each become a cutoff on the
//            odds. The first two are searched for ten bits at a time, in a shortlist of the highest odds in shared
//            memory if that holds enough tokens. The tokens from the cutoff up then race (backends/draws.py).
//   Limit:   one SM's bandwidth to the cache. A row is read once for greedy sampling, and otherwise three times. A
//            cutoff below the shortlist takes three or four more passes, and a log-probability two more. Penalties take
//            two more, and one over the answer so far.
//   Checked: against `sample` in the oracle.
constexpr int BIN_BITS = 10, BINS = 1 << BIN_BITS, SAMPLE_THREADS = BINS, SAMPLE_WARPS = SAMPLE_THREADS / WARP;
constexpr int CERTAIN_ODDS = 1 << 3 * BIN_BITS;
constexpr int MAX_LISTED = 4 * SAMPLE_THREADS;
// A token's tally counts its uses in the repeat penalty's window in the low bits, and in the output above those.
constexpr int REPEAT_WINDOW_TOKENS = 64, WINDOW_BITS = 7, IN_OUTPUT = 1 << WINDOW_BITS;
constexpr float LOWEST_FLOAT = -3.402823466e38f;

struct SampledToken {
    int token;
    float logprob;
};

// Returns output number `position` of a SplitMix64 generator, which is the key of that position's random draws.
DEV u64 key_of(u64 seed, int position) {
    u64 state = seed + (u64)(position + 1) * 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
}

// Returns a token's random number, which is strictly between 0 and 1.
DEV float uniform(u64 key, u32 token) {
    u32 bits = (token + (u32)key) * 0x9E3779B1u;
    bits = ((bits ^ bits >> 16) + (u32)(key >> 32)) * 0x21F0AAADu;
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    return fminf(((bits ^ bits >> 15) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
}

// Returns the first token with the largest logit, ignoring NaN. It sets `top_logit` to that logit, and `own_top` to the
// largest in this thread's share of the row.
DEV int argmax(const float* logits, int size, float& top_logit, float& own_top) {
    own_top = minus_infinity();
    int own = 0;
    for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) {
        if (logit > own_top) own_top = logit, own = token;
    });
    top_logit = block_reduce<SAMPLE_THREADS>(own_top, Maximum());
    return -block_reduce<SAMPLE_THREADS>(own_top == top_logit ? -own : -size, Maximum());
}

struct Odds {
    const int* values;
    int count;
};

DEV i64 mass_from(Odds odds, int cutoff) {
    i64 mass = 0;
    for_each<SAMPLE_THREADS>(odds.values, odds.count, [&](int, int own) { mass += own >= cutoff ? own : 0; });
    return block_reduce<SAMPLE_THREADS>(mass, Sum());
}

// Returns the sum of `value` over this thread and all later threads of the block.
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

// Returns the highest cutoff, from `cutoff` up, that still keeps `wanted` tokens or, if `by_mass`, that sum of odds.
// Most tokens fall in the histogram's first or last bin, so the first is never counted and the last is summed in
// registers.
DEV int raise_cutoff(Odds odds, int cutoff, bool by_mass, double wanted) {
    __shared__ u64 bins[BINS];
    for (int shift = 2 * BIN_BITS; shift >= 0; shift -= BIN_BITS) {
        bins[threadIdx.x] = 0;
        __syncthreads();
        i64 beyond = 0;
        for_each<SAMPLE_THREADS>(odds.values, odds.count, [&](int, int own) {
            int bin = (own - cutoff) >> shift, measure = by_mass ? own : 1;
            if (bin >= BINS - 1)
                beyond += measure;
            else if (bin > 0)
                atomicAdd(&bins[bin], (u64)measure);
        });
        beyond = block_reduce<SAMPLE_THREADS>(beyond, Sum());
        i64 kept = beyond + sum_onwards(bins[threadIdx.x]);
        cutoff += block_reduce<SAMPLE_THREADS>(kept > 0 && kept >= wanted ? (int)threadIdx.x : 0, Maximum()) << shift;
    }
    return cutoff;
}

// Writes each token's odds, and returns the cutoff that top-k and top-p set. `odds` may overwrite `logits` in place.
DEV int weigh_and_filter(const SamplingRow& params, const float* logits, int* odds, int size, float top_logit,
                         float own_top) {
    __shared__ int listed[MAX_LISTED], listed_count;
    float temperature = params.temperature;
    auto odds_of = [=](float logit) { return (int)(fmaxf(expf((logit - top_logit) / temperature), 0) * CERTAIN_ODDS); };
    bool by_count = params.top_k > 0, by_mass = params.top_p < 1;
    int min_listed = by_count || by_mass ? 1 : CERTAIN_ODDS + 1;
    listed[threadIdx.x] = odds_of(own_top);
    if (threadIdx.x == 0) listed_count = 0;
    __syncthreads();
    // A cutoff that keeps the best tokens of n threads keeps at least n tokens, and seldom many more.
    if ((by_count || by_mass) && size > MAX_LISTED)
        min_listed = raise_cutoff({listed, SAMPLE_THREADS}, 1, false, by_count ? params.top_k : SAMPLE_THREADS * 7 / 8);

    i64 mass = 0;
    for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) {
        int own = odds[token] = odds_of(logit);
        mass += own;
        if (own < min_listed) return;
        if (int place = atomicAdd(&listed_count, 1); place < MAX_LISTED) listed[place] = own;
    });
    mass = block_reduce<SAMPLE_THREADS>(mass, Sum());

    // If the shortlist holds all the wanted tokens, the cutoff is at least its lowest odds, so no other token matters.
    Odds all = {odds, size}, shortlist = {listed, listed_count <= MAX_LISTED ? listed_count : 0};
    int cutoff = 1;
    if (by_count) {
        bool is_enough = shortlist.count >= params.top_k || (shortlist.count && min_listed == 1);
        cutoff = raise_cutoff(is_enough ? shortlist : all, cutoff, false, params.top_k);
        if (by_mass) mass = mass_from(is_enough ? shortlist : all, cutoff);
    }
    if (!by_mass) return cutoff;
    double wanted = (double)params.top_p * mass;
    i64 listed_mass = mass_from(shortlist, cutoff);
    return raise_cutoff(listed_mass > 0 && listed_mass >= wanted ? shortlist : all, cutoff, true, wanted);
}

// Returns the token that finishes first, of `favourite`, which has the top odds, and those at or above the cutoff.
// A token's time is an exponential random number, divided by its odds.
DEV int race(u64 key, const int* odds, int size, int cutoff, int favourite) {
    int winner = favourite;
    float own_time = -log1pf(-uniform(key, favourite)) / CERTAIN_ODDS;
    for_each<SAMPLE_THREADS>(odds, size, [&](int token, int own) {
        if (own < cutoff) return;
        float drawn = uniform(key, token);
        if (drawn > own_time * own) return;  // Few tokens need the logarithm, because -log(1 - u) is at least u.
        float time = -log1pf(-drawn) / own;
        if (time < own_time) own_time = time, winner = token;
    });
    float best_time = -block_reduce<SAMPLE_THREADS>(-own_time, Maximum());
    return -block_reduce<SAMPLE_THREADS>(own_time == best_time ? -winner : -size, Maximum());
}

// Writes every token's tally for a row: from the history, the recent tokens, and the draft tokens on the row's path.
DEV void tally_tokens(const Step* step, const Penalties& penalties, int row, int* tallies, int size) {
    for (int token = threadIdx.x; token < size; token += SAMPLE_THREADS) tallies[token] = 0;
    __syncthreads();
    for (int index = threadIdx.x; index < penalties.stored_count; index += SAMPLE_THREADS)
        atomicAdd(&tallies[penalties.history[index]], IN_OUTPUT);
    int depth = step->rows[row].position + 1 - penalties.known_tokens;
    for (int age = 0; threadIdx.x == 0 && age < depth; age++, row = step->rows[row].parent)
        atomicAdd(&tallies[step->rows[row].token], IN_OUTPUT + (age < REPEAT_WINDOW_TOKENS));
    int last = penalties.first_recent + penalties.recent_count - 1;
    for (int age = threadIdx.x; age < penalties.recent_count; age += SAMPLE_THREADS)
        atomicAdd(&tallies[step->recent_tokens[last - age]],
                  (age < penalties.unstored_count) * IN_OUTPUT + (depth + age < REPEAT_WINDOW_TOKENS));
    __syncthreads();
}

// Replaces the tallies in `work` with the penalised logits. Loads are issued together, as in for_each.
DEV void penalise(const Penalties& penalties, const float* logits, float* work, int size) {
    float repeat = penalties.repeat, presence = penalties.presence, frequency = penalties.frequency;
    for (int first = threadIdx.x; first < size; first += 8 * SAMPLE_THREADS) {
        float loaded[8];
        int tallies[8];
        UNROLL for (int at = 0, token = first; at < 8; at++, token += SAMPLE_THREADS)
            if (token < size) loaded[at] = logits[token], tallies[at] = __float_as_int(work[token]);
        UNROLL for (int at = 0, token = first; at < 8; at++, token += SAMPLE_THREADS) {
            if (token >= size) break;
            float logit = loaded[at];
            if (tallies[at] % IN_OUTPUT) logit = logit > 0 ? logit / repeat : logit * repeat;
            int uses = tallies[at] >> WINDOW_BITS;
            work[token] = uses ? logit - (presence + frequency * uses) : logit;
        }
    }
}

// Sets the logits of forbidden tokens to minus infinity. Allowed tokens stay above them, even if a logit is not finite.
DEV void apply_mask(const u32* mask, const float* logits, float* masked, int size) {
    for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) {
        masked[token] = mask[token / 32] >> token % 32 & 1 ? fmaxf(logit, LOWEST_FLOAT) : minus_infinity();
    });
    __syncthreads();
}

// Subtracting these two values from a logit, in this order, gives its log-probability.
struct Normaliser {
    float top_logit, log_odds;
};

DEV Normaliser normaliser_of(const float* logits, int size) {
    float own_top = minus_infinity(), odds = 0;
    for_each<SAMPLE_THREADS>(logits, size, [&](int, float logit) { own_top = fmaxf(own_top, logit); });
    float top_logit = block_reduce<SAMPLE_THREADS>(own_top, Maximum());
    for_each<SAMPLE_THREADS>(logits, size, [&](int, float logit) { odds += expf(logit - top_logit); });
    return {top_logit, logf(block_reduce<SAMPLE_THREADS>(odds, Sum()))};
}

KERNEL(SAMPLE_THREADS) sample(Op op, const Step* step) {
    int output = blockIdx.x, size = op.x_width;
    if (output >= step->output_count) return;
    const SamplingRow& params = step->sampling_rows[output];  // A copy would take more registers than there are.
    float *logits = row_of(step, op.x, size, output), *work = row_of(step, op.other, size, output);
    __shared__ Normaliser normaliser;  // Only thread 0 uses this, but it has no registers to keep it in.
    if (params.wants_logprob) {
        Normaliser found = normaliser_of(logits, size);
        if (threadIdx.x == 0) normaliser = found;
    }
    if (params.penalties >= 0 || params.bias_count) {
        if (params.penalties >= 0) {
            tally_tokens(step, step->penalties[params.penalties], params.row, (int*)work, size);
            penalise(step->penalties[params.penalties], logits, work, size);
        } else {
            for_each<SAMPLE_THREADS>(logits, size, [&](int token, float logit) { work[token] = logit; });
        }
        logits = work;
        __syncthreads();
        for (int index = threadIdx.x; index < params.bias_count; index += SAMPLE_THREADS) {
            Bias bias = step->biases[params.first_bias + index];  // No two name the same token.
            logits[bias.token] += bias.shift;
        }
        __syncthreads();
    }
    if (params.mask >= 0) {
        apply_mask(step->masks + (i64)params.mask * ceil_div(size, 32), logits, work, size);
        logits = work;
    }

    float top_logit, own_top;
    // The argmax is the result if sampling is greedy, or if the logits are NaN.
    int sampled = argmax(logits, size, top_logit, own_top);
    if (params.temperature >= 1.2e-38f) {
        __shared__ int favourite;  // There is no register to keep it in.
        if (threadIdx.x == 0) favourite = sampled;
        int *odds = (int*)work, cutoff = weigh_and_filter(params, logits, odds, size, top_logit, own_top);
        cutoff = max(cutoff, (int)(params.min_p * CERTAIN_ODDS));
        sampled = race(key_of(params.seed, step->rows[params.row].position), odds, size, cutoff, favourite);
    }
    if (threadIdx.x) return;
    float logit = row_of(step, op.x, size, output)[sampled];
    float logprob = params.wants_logprob ? logit - normaliser.top_logit - normaliser.log_odds : 0;
    resolve<SampledToken>(step, op.out)[output] = {sampled, logprob};
}
