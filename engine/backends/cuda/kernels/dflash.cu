// DFlash 2's convolution and selector, and the map from a reduced vocabulary to the target's.
//   Shapes:  x and out [rows, width], base [2, taps, width], deltas [rows, 2, taps, width / head_dim]. Candidates are
//            [outputs, x_width], their embeddings [outputs, x_width, head_dim], and their pairs [outputs, x_width^2].
//   Work:    a thread for each value of the convolution, which is fused with the quantisation that follows it. A block
//            scores a row's candidates after one predecessor, with a warp for each product.
//   Limit:   latency. Each is a small launch.
//   Checked: against ops.ConvolveBlock, MapTokens and ScorePairs in the oracle.
constexpr int PAIR_THREADS = 256;

KERNEL(256) convolve_block(Op op, const Step* step) {
    int row = blockIdx.x, column = column_id(), width = op.out_width, groups = width / op.head_dim, side = op.variant;
    if (row >= step->row_count || column >= width) return;
    const float* base = row_of(step, op.weight, op.taps * width, side) + column;
    const float* deltas = row_of(step, op.other, op.taps * groups, 2 * row + side) + column / op.head_dim;
    float *out = row_of(step, op.out, width, row) + column, sum = op.accumulate ? *out : 0;
    for (int tap = 0, source = row; tap < op.taps && source >= 0; tap++, source = step->rows[source].parent)
        sum += (base[tap * width] + deltas[tap * groups]) * row_of(step, op.x, width, source)[column];
    store_quantised(op, step, row, column, *out = sum);
}

KERNEL(256) map_tokens(Op op, const Step* step) {
    int output = blockIdx.x, at = output * op.x_width + column_id();
    if (output >= step->output_count || column_id() >= op.x_width) return;
    Candidate candidate = resolve<Candidate>(step, op.x)[at];
    resolve<Candidate>(step, op.out)[at] = {(int)resolve(step, op.weight)[candidate.token], candidate.probability};
}

KERNEL(PAIR_THREADS) score_pairs(Op op, const Step* step) {
    __shared__ float products[WARP];
    int output = blockIdx.x, count = op.x_width, rank = op.head_dim, first = output * count;
    if (output >= step->output_count) return;
    int before = first + blockIdx.y;
    const float *gate = row_of(step, op.other, rank, output), *predecessor = row_of(step, op.third, rank, before);
    for (int candidate = warp_id(); candidate < count; candidate += PAIR_THREADS / WARP) {
        const float* successor = row_of(step, op.scales, rank, first + candidate);
        float sum = 0;
        for (int at = lane_id(); at < rank; at += WARP) sum += predecessor[at] * gate[at] * successor[at];
        sum = warp_reduce(sum, Sum());
        if (lane_id() == 0) products[candidate] = sum;
    }
    __syncthreads();
    if (warp_id() > 0) return;

    int lane = lane_id();
    Candidate own = resolve<Candidate>(step, op.x)[first + min(lane, count - 1)];
    float score = lane < count ? logf(own.probability) + products[lane] : minus_infinity();
    float odds = expf(score - warp_reduce(score, Maximum())), total = warp_reduce(odds, Sum());
    if (lane < count) resolve<Candidate>(step, op.out)[before * count + lane] = {own.token, odds / total};
}
