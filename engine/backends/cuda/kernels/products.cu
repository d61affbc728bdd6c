// out = W x, in three kernels that give the same bits, and a fourth for float weights.
//   Shapes:  W [out_width, x_width] in panels; x as int8 blocks, or f32 if W is a float type; out f32. No scratch.
//   Order:   a row of W is cut into 8 stretches of whole blocks. Within a stretch, groups are added in column order:
//            the exact integer sum times the two scales, then the offset's term. The stretches are added in order.
//   Work:    with g = lane / 4 and t = lane % 4, a lane holds words t and t + 4 of a group for rows 4 g to 4 g + 3 of a
//            panel. That is two 16-byte loads, and already the A operands of two mma instructions.
//   Limit:   memory bandwidth up to about 32 rows; beyond that the float work of scaling, not the tensor cores.
//   Checked: against ops.Product in the oracle, and against each other.
constexpr int STRETCHES = 8, STRETCH_THREADS = STRETCHES * WARP;

struct Product {
    const u8* matrix;
    const ActivationBlock* x;
    int x_rows;  // Until the end, each term of a row is a row of its own.
    int blocks;

    DEV int stretch_start(int stretch) const { return blocks * stretch / STRETCHES; }
};

template <class Type> DEV Product product_of(const Op& op, const Step* step) {
    return {resolve<u8>(step, op.weight), resolve<ActivationBlock>(step, op.x), live_rows(op, step) * op.terms,
            blocks_in<Type>(op.x_width)};
}

// `exact` has FLOAT_BIAS added.
template <class Type> DEV float add_group(float sum, const int (&exact)[2], const Scales& w, float2 x) {
    sum = fmaf(unbiased(exact[0]), w.scale[0] * x.x, sum);
    if (Type::SCALE_PER_HALF) sum = fmaf(unbiased(exact[1]), w.scale[1] * x.x, sum);
    return Type::HAS_OFFSET ? fmaf(w.offset, x.y, sum) : sum;
}

DEV float2 scale_and_sum(const ActivationBlock* block) { return *(const float2*)&block->scale; }

DEV void store_output(const Op& op, const Step* step, int row, int column, float value) {
    if (row >= live_rows(op, step) || column >= op.out_width) return;
    float* out = row_of(step, op.out, op.out_width, row) + column;
    if (op.other.lease >= 0) value += resolve(step, op.other)[column];
    *out = op.accumulate ? value + *out : value;
}

// For a block whose warps have each summed one stretch of one panel, for ROWS rows of x.
template <int ROWS>
DEV void store_stretches(const Op& op, const Step* step, const float (&sums)[STRETCHES][ROWS][PANEL_ROWS], int first_x,
                         int panel) {
    __syncthreads();
    for (int row = warp_id() * op.terms; row < ROWS; row += STRETCHES * op.terms) {
        float value = 0;
        for (int term = 0; term < op.terms; term++) {
            float total = 0;
            UNROLL for (int stretch = 0; stretch < STRETCHES; stretch++) total += sums[stretch][row + term][lane_id()];
            value += total;
        }
        store_output(op, step, (first_x + row) / op.terms, panel * PANEL_ROWS + lane_id(), value);
    }
}

// Four lanes each have a part of four rows' sums. Lane t ends with the whole of row t's.
DEV int gather_row(const int (&parts)[4]) {
    bool odd = lane_id() & 1, upper = lane_id() & 2;
    int low = (odd ? parts[1] : parts[0]) + __shfl_xor_sync(ALL_LANES, odd ? parts[0] : parts[1], 1);
    int high = (odd ? parts[3] : parts[2]) + __shfl_xor_sync(ALL_LANES, odd ? parts[2] : parts[3], 1);
    return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, 2);
}

// One or two rows. A block for each panel, and a warp for each stretch.
template <class Type, int ROWS> KERNEL_RESIDENT(STRETCH_THREADS, 2) product_dp4a(Op op, const Step* step) {
    __shared__ float stretch_sums[STRETCHES][ROWS][PANEL_ROWS];
    Product product = product_of<Type>(op, step);
    int first_x = blockIdx.x * ROWS, lane = lane_id(), t = lane % 4;
    if (first_x >= product.x_rows) return;

    float sums[ROWS] = {};
    int end = product.stretch_start(warp_id() + 1);
#pragma unroll(Type::GROUPS == 1 ? 4 : 1)
    for (int index = product.stretch_start(warp_id()); index < end; index++) {
        Block block = block_of<Type>(product.matrix, op.x_width, blockIdx.y, index);
        UNROLL for (int group = 0; group < Type::GROUPS; group++) {
            Words q[2] = {Type::weights(block, group, 0, t, lane - t), Type::weights(block, group, 1, t, lane - t)};
            Scales scales = Type::scales(block, group, lane);
            UNROLL for (int row = 0; row < ROWS; row++) {
                const ActivationBlock* x =
                    product.x + (index * Type::GROUPS + group) * product.x_rows + min(first_x + row, product.x_rows - 1);
                int parts[2][4] = {}, exact[2] = {};
                UNROLL for (int half = 0; half < 2; half++) UNROLL for (int r = 0; r < 4; r++) {
                    int& part = parts[Type::SCALE_PER_HALF ? half : 0][r];
                    part = __dp4a((int)q[half].of_row[r], (int)x->words[4 * half + t], part);
                }
                UNROLL for (int half = 0; half <= Type::SCALE_PER_HALF; half++)
                    exact[half] = gather_row(parts[half]) + FLOAT_BIAS;
                sums[row] = add_group<Type>(sums[row], exact, scales, scale_and_sum(x));
            }
        }
    }
    UNROLL for (int row = 0; row < ROWS; row++) stretch_sums[warp_id()][row][lane] = sums[row];
    store_stretches(op, step, stretch_sums, first_x, blockIdx.y);
}

// One group of a panel meets 8 * OCTETS rows of x. sums[octet][r][c] is for the panel's row 4 g + r and x's row
// 8 octet + 2 t + c. Rows past `last_row` repeat it.
template <class Type, int OCTETS>
DEV void multiply_group(float (&sums)[OCTETS][4][2], Block block, int group, const ActivationBlock* x, int last_row) {
    int g = lane_id() / 4, t = lane_id() % 4;
    Words low = Type::weights(block, group, 0, t, 4 * g), high = Type::weights(block, group, 1, t, 4 * g);
    Scales scales[4];
    UNROLL for (int r = 0; r < 4; r++) scales[r] = Type::scales(block, group, 4 * g + r);

    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        const u32* words = x[min(8 * octet + g, last_row)].words;
        u32 b0 = words[t], b1 = words[4 + t];
        float2 factors[2];
        UNROLL for (int c = 0; c < 2; c++) factors[c] = scale_and_sum(x + min(8 * octet + 2 * t + c, last_row));
        UNROLL for (int pair = 0; pair < 4; pair += 2) {
            u32 a[4] = {low.of_row[pair], low.of_row[pair + 1], high.of_row[pair], high.of_row[pair + 1]};
            int first[4] = {FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS};
            int second[4] = {FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS};
            mma(first, a, b0, Type::SCALE_PER_HALF ? 0 : b1);
            if (Type::SCALE_PER_HALF) mma(second, a, 0, b1);
            UNROLL for (int at = 0; at < 4; at++) {
                float& sum = sums[octet][pair + at / 2][at % 2];
                sum = add_group<Type>(sum, {first[at], second[at]}, scales[pair + at / 2], factors[at % 2]);
            }
        }
    }
}

// A few to some dozens of rows. A block for each panel and 8 * OCTETS rows, and a warp for each stretch.
template <class Type, int OCTETS>
KERNEL_RESIDENT(STRETCH_THREADS, OCTETS == 1 ? 2 : 1) product_mma(Op op, const Step* step) {
    __shared__ float stretch_sums[STRETCHES][8 * OCTETS][PANEL_ROWS];
    Product product = product_of<Type>(op, step);
    int first_x = blockIdx.x * 8 * OCTETS, g = lane_id() / 4, t = lane_id() % 4;
    if (first_x >= product.x_rows) return;

    float sums[OCTETS][4][2] = {};
    int end = product.stretch_start(warp_id() + 1);
#pragma unroll(Type::GROUPS == 1 ? 4 : 1)
    for (int index = product.stretch_start(warp_id()); index < end; index++) {
        Block block = block_of<Type>(product.matrix, op.x_width, blockIdx.y, index);
        UNROLL for (int group = 0; group < Type::GROUPS; group++)
            multiply_group<Type>(sums, block, group, product.x + (index * Type::GROUPS + group) * product.x_rows + first_x,
                                 product.x_rows - 1 - first_x);
    }
    UNROLL for (int octet = 0; octet < OCTETS; octet++) UNROLL for (int at = 0; at < 8; at++)
        stretch_sums[warp_id()][8 * octet + 2 * t + at % 2][4 * g + at / 2] = sums[octet][at / 2][at % 2];
    store_stretches(op, step, stretch_sums, first_x, blockIdx.y);
}

constexpr int TILE_PANELS = 4, TILE_ROWS = 64, STAGE_GROUPS = 8;
typedef ActivationBlock Stage[STAGE_GROUPS][TILE_ROWS];

DEV void fill_stage(Stage& stage, const Product& product, int first_group, int groups, int first_x) {
    constexpr int PIECES = sizeof(ActivationBlock) / 16;
    for (int at = threadIdx.x; at < min(STAGE_GROUPS, groups - first_group) * TILE_ROWS * PIECES; at += blockDim.x) {
        int group = at / (TILE_ROWS * PIECES), row = at / PIECES % TILE_ROWS;
        const ActivationBlock* source =
            product.x + (first_group + group) * product.x_rows + min(first_x + row, product.x_rows - 1);
        copy16_async((uint4*)&stage[group][row] + at % PIECES, (const uint4*)source + at % PIECES);
    }
    copy_commit();
}

// Prefill. A block for 4 panels by 64 rows, whose warps take a panel each and share x through two stages.
template <class Type> KERNEL(TILE_PANELS * WARP) product_tiled(Op op, const Step* step) {
    __shared__ Stage stages[2];
    constexpr int OCTETS = TILE_ROWS / 8;
    Product product = product_of<Type>(op, step);
    int first_x = blockIdx.x * TILE_ROWS, panel = blockIdx.y * TILE_PANELS + warp_id();
    if (first_x >= product.x_rows) return;
    int groups = op.x_width / BLOCK_VALUES, real_panel = min(panel, ceil_div(op.out_width, PANEL_ROWS) - 1);

    fill_stage(stages[0], product, 0, groups, first_x);
    float totals[OCTETS][4][2] = {};
    for (int stretch = 0; stretch < STRETCHES; stretch++) {
        float sums[OCTETS][4][2] = {};
        for (int index = product.stretch_start(stretch); index < product.stretch_start(stretch + 1); index++) {
            int first_group = index * Type::GROUPS, stage = first_group / STAGE_GROUPS;
            if (first_group % STAGE_GROUPS == 0) {
                copy_wait<0>();
                __syncthreads();  // This stage is full, and every warp has finished with the other.
                fill_stage(stages[(stage + 1) % 2], product, first_group + STAGE_GROUPS, groups, first_x);
            }
            Block block = block_of<Type>(product.matrix, op.x_width, real_panel, index);
#pragma unroll 1
            for (int group = 0; group < Type::GROUPS; group++)
                multiply_group<Type>(sums, block, group, stages[stage % 2][first_group % STAGE_GROUPS + group], TILE_ROWS - 1);
        }
        UNROLL for (int octet = 0; octet < OCTETS; octet++) UNROLL for (int at = 0; at < 8; at++)
            totals[octet][at / 2][at % 2] += sums[octet][at / 2][at % 2];
    }

    int first_column = panel * PANEL_ROWS + lane_id() / 4 * 4;
    UNROLL for (int octet = 0; octet < OCTETS; octet++) UNROLL for (int r = 0; r < 4; r++) {
        int x_row = first_x + 8 * octet + 2 * (lane_id() % 4);
        const float(&pair)[2] = totals[octet][r];
        if (op.terms == 2) {
            store_output(op, step, x_row / 2, first_column + r, pair[0] + pair[1]);
        } else {
            store_output(op, step, x_row, first_column + r, pair[0]);
            store_output(op, step, x_row + 1, first_column + r, pair[1]);
        }
    }
}

// Float weights. A block for each panel and ROWS rows, a warp for each stretch, and lane t for every fourth column.
// Activations stay f32, so the tensor cores are not used, and prefill is limited by the float units.
template <class Type, int ROWS> KERNEL(STRETCH_THREADS) product_float(Op op, const Step* step) {
    __shared__ float stretch_sums[STRETCHES][ROWS][PANEL_ROWS];
    Product product = product_of<Type>(op, step);
    int first_x = blockIdx.x * ROWS, t = lane_id() % 4;
    if (first_x >= product.x_rows) return;

    float sums[ROWS][4] = {};
    const float* x = resolve(step, op.x);
    int end = product.stretch_start(warp_id() + 1);
#pragma unroll(ROWS == 1 ? 8 : 2)
    for (int column = product.stretch_start(warp_id()) + t; column < end; column += 4) {
        float weights[4];
        Type::values(block_of<Type>(product.matrix, op.x_width, blockIdx.y, column), lane_id() - t, weights);
        UNROLL for (int row = 0; row < ROWS; row++) {
            float value = x[(i64)min(first_x + row, product.x_rows - 1) * op.x_width + column];
            UNROLL for (int r = 0; r < 4; r++) sums[row][r] = fmaf(weights[r], value, sums[row][r]);
        }
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int r = 0; r < 4; r++) sums[row][r] = across_lanes<4>(sums[row][r], Sum());
        stretch_sums[warp_id()][row][lane_id()] = one_of(sums[row], t);
    }
    store_stretches(op, step, stretch_sums, first_x, blockIdx.y);
}
