// Computes a draft's logits for the tokens that each row's mask allows, and -inf for the rest.
//   Shapes:  as in matmul.cuh, on the rows that need logits. A word of a mask covers one panel. No scratch.
//   Work:    a block for each panel and 16 rows, or 8 with float weights, summed as in plain_matmuls.cu. If none of
//            its rows allows a token of the panel, it reads no weights.
//   Limit:   the latency of memory, for the panels that are allowed.
//   Checked: against ops.MaskedMatMul in the oracle.

// Returns a bit for each token of the block's panel, which is set if the row is live and allows the token.
DEV u32 allowed_tokens(const Step* step, int row) {
    if (row >= step->output_count) return 0;
    int mask = step->sampling_rows[row].mask;
    return mask < 0 ? ~0u : step->masks[(i64)mask * gridDim.y + blockIdx.y];
}

template <class Type> KERNEL(STRETCH_THREADS) product_masked(Op op, const Step* step) {
    constexpr int ROWS = Type::GROUPS == 0 ? 8 : 16;
    MatMul matmul = MatMul::of<Type>(op, step, blockIdx.y);
    int first_x = blockIdx.x * ROWS, stretch = uniform_warp_id();
    if (warp_reduce(allowed_tokens(step, first_x + lane_id() % ROWS), Maximum())) {
        int start = matmul.stretch_start(stretch), end = matmul.stretch_start(stretch + 1);
        if constexpr (Type::GROUPS == 0) {
            __shared__ float stretch_sums[STRETCHES][ROWS][PANEL_ROWS];
            sum_float_stretch<Type>(stretch_sums, matmul, start, end);
            store_stretches(matmul, stretch_sums, first_x);
        } else {
            __shared__ StretchMemory<ROWS / 8, Type::COSTLY ? 1 : 4> shared;
            sum_stretch<Type>(shared, matmul, stretch, start, end);
            store_stretches(matmul, shared.stretch_sums, first_x);
        }
    }
    // Each thread overwrites only what it has stored itself, so no barrier is needed.
    for (int row = first_x + warp_id(); row < first_x + ROWS; row += STRETCHES)
        if (!(allowed_tokens(step, row) >> lane_id() & 1))
            matmul.store(row, blockIdx.y * PANEL_ROWS + lane_id(), minus_infinity());
}
