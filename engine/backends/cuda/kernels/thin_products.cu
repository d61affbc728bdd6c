// out = W x for a float W of few rows and many columns, such as a router or a DeltaNet's gates.
//   Shapes:  as for product_float. No scratch.
//   Order:   a thread takes every 256th column. A warp's threads are added as a tree, and the warps in order.
//   Work:    a block takes ROWS rows of x, and only a quarter of a panel, since there are too few to fill a card.
//   Limit:   the latency of memory, and what one multiprocessor can draw from it.
//   Checked: against ops.Product in the oracle.
constexpr int THIN_THREADS = 512, THIN_OUTPUTS = 8;

template <class Type, int ROWS> KERNEL(THIN_THREADS) product_thin(Op first, Op second, Op third, const Step* step) {
    __shared__ float warp_sums[THIN_THREADS / WARP][ROWS][THIN_OUTPUTS];
    Product product = product_of<Type>(first, second, third, step);
    int first_x = blockIdx.x * ROWS, in_panel = blockIdx.z * THIN_OUTPUTS, own = threadIdx.x % 2 * 4;
    int first_output = product.panel * PANEL_ROWS + in_panel;
    if (first_x >= product.x_rows || first_output >= product.out_width) return;

    float sums[ROWS][4] = {};
    const float* x = (const float*)product.x;
    constexpr int STRIDE = THIN_THREADS / 2, AT_ONCE = ROWS == 1 ? 10 : 4;
    for (int first_column = threadIdx.x / 2; first_column < product.columns; first_column += AT_ONCE * STRIDE) {
        float weights[AT_ONCE][4], values[AT_ONCE][ROWS];
        UNROLL for (int at = 0; at < AT_ONCE; at++) {  // Every load is under way before the first is needed.
            int column = min(first_column + at * STRIDE, product.columns - 1);
            Type::values(product.block<Type>(column), in_panel + own, weights[at]);
            UNROLL for (int row = 0; row < ROWS; row++)
                values[at][row] = __ldg(x + (i64)min(first_x + row, product.x_rows - 1) * product.columns + column);
        }
        UNROLL for (int at = 0; at < AT_ONCE; at++) UNROLL for (int row = 0; row < ROWS; row++) {
            float value = first_column + at * STRIDE < product.columns ? values[at][row] : 0;
            UNROLL for (int r = 0; r < 4; r++) sums[row][r] = fmaf(weights[at][r], value, sums[row][r]);
        }
    }
    UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int r = 0; r < 4; r++) {
        float sum = sums[row][r];
        UNROLL for (int distance = 2; distance < WARP; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        if (lane_id() < 2) warp_sums[warp_id()][row][own + r] = sum;
    }
    __syncthreads();

    int row = threadIdx.x / THIN_OUTPUTS, output = threadIdx.x % THIN_OUTPUTS;
    if (row >= ROWS) return;
    float total = 0;
    UNROLL for (int warp = 0; warp < THIN_THREADS / WARP; warp++) total += warp_sums[warp][row][output];
    product.store(first_x + row, first_output + output, product.finished(first_x + row, first_output + output, total));
}
