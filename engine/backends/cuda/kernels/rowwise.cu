// The operations that take each row on its own, fused with the quantisation that follows them.
//   Shapes:  rows of f32, of any width; op.blocks, where present, needs whole blocks. No scratch.
//   Work:    a thread for each value, so a warp for each activation block. blockIdx.x is the row.
//   Limit:   the latency of a launch, which is why they are fused.
//   Checked: against the operations of the same names in the oracle.
constexpr int NORM_THREADS = 512;

// Blocks along y share a row's columns, and each sums all of its squares: that is quicker than another launch.
KERNEL(NORM_THREADS) rms_norm(Op op, const Step* step) {
    int row = blockIdx.x, width = op.out_width;
    const float *x = row_of(step, op.x, width, row), *weight = resolve(step, op.weight);
    float *out = row_of(step, op.out, width, row), squares = 0;
    if (row >= live_rows(op, step)) return;
    if (column_id() < width) prefetch(weight + column_id());
    for_each<NORM_THREADS>(x, width, [&](int, float value) { squares = fmaf(value, value, squares); });
    float factor = 1 / sqrtf(across_block<NORM_THREADS>(squares, Sum()) / width + op.scalar);
    for (int column = column_id(); column < width; column += gridDim.y * NORM_THREADS) {
        float value = out[column] = x[column] * factor * weight[column];
        store_quantised(op, step, row, column, value);
    }
}

KERNEL(256) gate(Op op, const Step* step) {
    int row = blockIdx.x, column = column_id();
    if (row >= live_rows(op, step) || column >= op.out_width) return;
    float& x = row_of(step, op.out, op.out_width, row)[column];
    float share = op.other.lease < 0 ? 1 : sigmoid(resolve(step, op.other)[row]);
    x = silu(x) * row_of(step, op.x, op.out_width, row)[column] * share;
    store_quantised(op, step, row, column, x);
}

KERNEL(256) quantise(Op op, const Step* step) {
    int row = blockIdx.x, column = column_id();
    if (row >= live_rows(op, step) || column >= op.x_width) return;
    store_quantised(op, step, row, column, row_of(step, op.x, op.x_width, row)[column]);
}

KERNEL(256) select_outputs(Op op, const Step* step) {
    int output = blockIdx.x, column = column_id(), width = op.out_width;
    if (output >= step->draw_count || column >= width) return;
    row_of(step, op.out, width, output)[column] = row_of(step, op.x, width, step->draws[output].row)[column];
}

KERNEL(256) angles(Op op, const Step* step) {
    int row = blockIdx.x, pair = column_id(), pairs = op.out_width / 2;
    if (row >= step->row_count || pair >= pairs) return;
    float frequency = resolve(step, op.weight)[pair];
    if (op.other.lease >= 0) frequency /= resolve(step, op.other)[pair];
    // Whole turns are taken out in double precision. sinf does the same for large angles, but with a stack frame.
    double turns = (double)(step->rows[row].position * frequency) * 0.15915494309189535;
    float sine, cosine;
    sincospif((float)(2 * (turns - rint(turns))), &sine, &cosine);
    float* out = row_of(step, op.out, op.out_width, row);
    out[pair] = op.scalar * cosine, out[pairs + pair] = op.scalar * sine;
}

// Turns this thread's pair of `op.out`, if it has one. A thread has a pair of every head, the last of an odd one alone.
DEV void rotate_pair(const Op& op, const Step* step, int head, int pair) {
    int row = blockIdx.x, pairs = op.x_width / 2;
    if (op.out.lease < 0 || head * op.head_dim >= op.out_width || pair >= pairs) return;
    const float* angles = row_of(step, op.x, op.x_width, row);
    float* values = row_of(step, op.out, op.out_width, row) + head * op.head_dim + 2 * pair;
    float a = values[0], b = values[1], cosine = angles[pair], sine = angles[pairs + pair];
    values[0] = a * cosine - b * sine, values[1] = a * sine + b * cosine;
}

// Up to two ops.Rotate and then an ops.Store, all on heads of one size. Any of them may be absent.
// In a page, each KV head has its keys [token][dimension], then its values likewise.
KERNEL(256) rotate_and_store(Op first, Op second, Op store, const Step* step) {
    if ((int)blockIdx.x >= step->row_count) return;
    int dim = max(max(first.head_dim, store.head_dim), 1), head = column_id() / ceil_div(dim, 2);
    int pair = column_id() % ceil_div(dim, 2);
    rotate_pair(first, step, head, pair);
    rotate_pair(second, step, head, pair);
    if (head >= store.kv_heads) return;

    const Row& row = step->rows[blockIdx.x];
    u16* keys = (u16*)(step->pages[row.first_page + row.slot / PAGE_TOKENS] + store.kv_offset) +
                (2 * PAGE_TOKENS * head + row.slot % PAGE_TOKENS) * dim;
    for (int at = 2 * pair; at < min(2 * pair + 2, dim); at++) {
        keys[at] = saturated(row_of(step, store.x, store.x_width, blockIdx.x)[head * dim + at]);
        keys[PAGE_TOKENS * dim + at] = saturated(row_of(step, store.other, store.x_width, blockIdx.x)[head * dim + at]);
    }
}
