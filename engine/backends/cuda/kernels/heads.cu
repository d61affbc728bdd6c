// What Qwen's attention does to each head: norm and rope before, and a gate after.
//   Shapes:  rows of f32, in heads of up to 256 values; op.blocks, where present, needs whole blocks. No scratch.
//   Work:    blockIdx.x is the row. A warp turns a head, and a thread gates a value.
//   Limit:   the latency of a launch, so queries and keys share one, which also stores, and the gate quantises.
//   Checked: against ops.TurnHeads and ops.GateHeads in the oracle, and the store against rotate_and_store.
constexpr int MAX_HEAD_DIM = 256;

// The heads of `second`, which may be absent, follow those of `first`. `store` is absent, or is an ops.Store in f16
// whose keys are the last of these heads. Pages lie as for rotate_and_store.
KERNEL_RESIDENT(256, 3) turn_heads(Op first, Op second, Op store, const Step* step) {
    int row = blockIdx.x, head = column_id() / WARP;
    if (row >= step->row_count) return;
    Op op = first;
    bool is_last = second.out.lease < 0;
    if (int heads = op.out_width / op.head_dim; head >= heads) head -= heads, op = second, is_last = true;
    int dim = op.head_dim, pairs = op.turning / 2;
    if (head * dim >= op.out_width) return;
    const float* x = row_of(step, op.x, op.x_width, row) + head * (op.x_width / (op.out_width / dim));
    const float *weight = resolve(step, op.weight), *angles = row_of(step, op.other, op.turning, row);
    float* out = row_of(step, op.out, op.out_width, row) + head * dim;

    // The norm's factor is common to the head, so it can come last, and no load has to wait for it.
    float turned[MAX_HEAD_DIM / WARP], squares = 0;
    UNROLL for (int index = 0; index < MAX_HEAD_DIM / WARP; index++) {
        int at = min(index * WARP + lane_id(), dim - 1);
        bool turns = at < op.turning, leads = at < pairs;
        int pair = leads ? at : turns ? at - pairs : 0, partner = leads ? at + pairs : pair;
        float own = x[at], other = x[partner], cosine = angles[pair], sine = angles[pairs + pair];
        if (index * WARP + lane_id() < dim) squares = fmaf(own, own, squares);
        if (weight) own *= weight[at], other *= weight[partner];
        turned[index] = turns ? own * cosine + other * (leads ? -sine : sine) : own;
    }
    float factor = weight ? 1 / sqrtf(across_lanes(squares, Sum()) / dim + op.scalar) : 1;
    __syncwarp();  // `out` may be x.
    UNROLL for (int index = 0; index < MAX_HEAD_DIM / WARP; index++)
        if (int at = index * WARP + lane_id(); at < dim) out[at] = turned[index] *= factor;
    if (!is_last || head >= store.kv_heads) return;

    const Row& place = step->rows[row];
    const float* values = row_of(step, store.other, store.x_width, row) + head * dim;
    u16* keys = (u16*)(step->pages[place.first_page + place.slot / PAGE_TOKENS] + store.kv_offset) +
                (2 * PAGE_TOKENS * head + place.slot % PAGE_TOKENS) * dim;
    UNROLL for (int index = 0; index < MAX_HEAD_DIM / WARP; index++)
        if (int at = index * WARP + lane_id(); at < dim)
            keys[at] = saturated(turned[index]), keys[PAGE_TOKENS * dim + at] = saturated(__ldg(values + at));
}

KERNEL(256) gate_heads(Op op, const Step* step) {
    int row = blockIdx.x, column = column_id();
    if (row >= step->row_count || column >= op.out_width) return;
    float& value = row_of(step, op.out, op.out_width, row)[column];
    value *= sigmoid(row_of(step, op.x, op.x_width, row)[column + (column / op.head_dim + 1) * op.head_dim]);
    store_quantised(op, step, row, column, value);
}
