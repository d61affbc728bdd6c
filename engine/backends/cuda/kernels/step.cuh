// The arguments and helpers that all kernels share. An Op is captured in the graph. Everything that changes between
// replays is in the Step, in device memory. records.py and inputs.py mirror these records, and engine/programs/ says
// what they mean.
#define UNROLL _Pragma("unroll")
// Each kernel states how many blocks should fit an SM, or the assembler would spill registers to fit more.
#define KERNEL_RESIDENT(threads, blocks) __global__ void __launch_bounds__(threads, blocks)
#define KERNEL(threads) KERNEL_RESIDENT(threads, 1)

constexpr int WARP = 32, PANEL_ROWS = 32, PAGE_TOKENS = 64, BLOCK_VALUES = 32;
constexpr u32 ALL_LANES = ~0u;

struct Operand {
    i64 lease;  // An index into the step's addresses, or -1 for an operand that is absent.
    i64 offset;
};

struct Op {
    int kind, order;
    int on_outputs;  // Whether it runs only on the rows that need logits, instead of on all rows.
    int accumulate, type;
    int terms;  // The 8-bit terms in each quantised activation: 1 for 8 bits, or 2 for 16.
    int x_width, out_width;
    int kv_heads, head_dim;
    int key_bits, value_bits, window_tokens;
    float scalar;
    i64 kv_offset;
    i64 recurrent_offset;
    int rope_dim;  // How many of a head's values rope rotates.
    int taps, experts, experts_used;
    int expert_rows;  // The rows from one expert's matrix to the next, or 0 if each expert has its own lease.
    int sees_ahead;
    int page_table;  // Which of the step's page tables leads to the operation's KV.
    int tokens_per_entry;
    int variant;  // Which formula to use, in an operation that has several.
    float second_scalar;
    int entry_offset;  // Where a layer's compressed entries begin in a page.
    int kept_entries, first_column, iterations;
    int page_tokens;  // Of the pages in `page_table`: 64, or 128 if the model's cache is KVarN.
    int tail_tokens, tail_table, tail_offset;  // Where the f16 tail is, unless `tail_tokens` is 0.
    Operand x, other, third, weight, out;
    Operand blocks;  // If present, a quantised copy of `out` is stored here.
    Operand bias, scales;
};

struct Row {
    int token, position, slot, parent, first_page, last_position;
    int rope_shift, image_row, image_column;  // `image_row` is -1 for text.
};

// The rows of one sequence.
struct Run {
    int first_row, rows, is_tree, computed_tokens;
    int last_position;  // The highest position of any of the rows.
    int first_visit, visits, advances;
    u8* recurrent;
};

struct SamplingRow {
    u64 seed;
    int row;
    float temperature;
    int top_k;
    float top_p, min_p;
    int first_bias, bias_count;
    int mask;  // Or -1, if every token is allowed.
    int wants_logprob;
    int penalties;  // Or -1, if there are none.
};

struct Candidate {
    int token;
    float probability;
};

struct Bias {
    int token;
    float shift;
};

struct Penalties {
    float repeat, presence, frequency;
    int known_tokens;  // Rows from this position on are draft tokens.
    int first_recent, recent_count;  // Where the sequence's last tokens are in the step's `recent_tokens`.
    int unstored_count;  // How many of the last of those are output that is not in `history`.
    int stored_count;
    const int* history;
};

// The inputs of one step. The address of each lease follows it directly, so that finding an operand takes one load.
struct Step {
    const Row* rows;
    const Run* runs;
    const int* visits;
    const SamplingRow* sampling_rows;
    u8* const* pages;  // The page tables, one after another. A page behind a window is null.
    const Bias* biases;
    const u32* masks;  // Each has a bit for every token, in whole words.
    const Penalties* penalties;
    const int* recent_tokens;
    int row_count, run_count, output_count, table_pages;
};

// 32 activations quantised to int8. An array of these is laid out [block of columns][row][term].
struct alignas(16) ActivationBlock {
    u32 words[BLOCK_VALUES / 4];
    float scale, scaled_sum;
    int half_sums[2];
};

template <class T = float> DEV T* resolve(const Step* step, Operand operand) {
    return operand.lease < 0 ? nullptr : (T*)(__ldg((const u64*)(step + 1) + operand.lease) + operand.offset);
}

DEV float* row_of(const Step* step, Operand operand, int width, int row) {
    return resolve(step, operand) + (i64)row * width;
}

// Returns the page table for the operation's kind of page. A sequence's part begins at its rows' `first_page`.
DEV u8* const* pages_of(const Op& op, const Step* step) { return step->pages + op.page_table * step->table_pages; }

DEV int live_rows(const Op& op, const Step* step) { return op.on_outputs ? step->output_count : step->row_count; }
DEV int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
DEV int lane_id() { return threadIdx.x % WARP; }
DEV int warp_id() { return threadIdx.x / WARP; }
DEV int column_id() { return blockIdx.y * blockDim.x + threadIdx.x; }
DEV float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEV float silu(float x) { return x / (1 + expf(-x)); }
DEV float minus_infinity() { return __uint_as_float(0xff800000); }
DEV u16 saturated(float value) { return f2h(fminf(fmaxf(value, -65504.f), 65504.f)); }

enum Function { SILU, GELU, SIGMOID, GPT_OSS };  // This mirrors Function in programs/activations.py.

// Tells an ops.SwiGLU from an ops.GLU, whose activation always has a limit, if only an infinite one.
DEV bool is_swiglu(const Op& op) { return op.second_scalar == 0; }

struct CardExponential {
    DEV static float of(float x) { return expf(x); }
};

// Applies the gated activation of an ops.GLU or an ops.ExpertProduct. A NaN passes through the clamps.
template <class Exponential = CardExponential> DEV float activate(const Op& op, float gate, float up) {
    float limit = op.second_scalar;
    gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
    float logit = gate;
    // In GELU, (1 + tanh(x)) / 2 is sigmoid(2 x).
    if (op.variant == GELU) logit = 1.5957691216f * (gate + 0.044715f * gate * gate * gate);
    if (op.variant == GPT_OSS) logit = 1.702f * gate, up += 1;
    return (op.variant == SIGMOID ? 1 : gate) / (1 + Exponential::of(-logit)) * up;
}

// Returns four[index] without indexing by a variable, which would move the array out of registers.
template <class T> DEV T select4(const T (&four)[4], int index) {
    return index < 2 ? (index == 0 ? four[0] : four[1]) : (index == 2 ? four[2] : four[3]);
}

struct Sum {
    template <class T> DEV T operator()(T a, T b) const { return a + b; }
};

struct Maximum {
    template <class T> DEV T operator()(T a, T b) const { return b > a ? b : a; }
};

// Reduces a value over each group of LANES neighbouring lanes. Every lane of a group gets the same bits.
template <int LANES = WARP, class T, class Combine> DEV T warp_reduce(T value, Combine combine) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <int THREADS, class T, class Combine> DEV T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[THREADS / WARP];
    value = warp_reduce(value, combine);
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < THREADS / WARP; warp++) value = combine(value, of_warp[warp]);
    __syncthreads();  // The next call writes the same array.
    return value;
}

// Calls visit(index, value) for each value, dividing them among the block's threads. Loads are issued eight at a time,
// because one block alone cannot hide their latency.
template <int THREADS, class T, class Visit> DEV void for_each(const T* values, int count, Visit visit) {
    for (int first = threadIdx.x; first < count; first += 8 * THREADS) {
        T loaded[8];
        UNROLL for (int at = 0; at < 8; at++) loaded[at] = values[min(first + at * THREADS, count - 1)];
        UNROLL for (int at = 0; at < 8; at++)
            if (first + at * THREADS < count) visit(first + at * THREADS, loaded[at]);
    }
}

DEV float block_scale(float largest, int terms) {
    float scale = largest / (terms == 1 ? 127 : 127 * 256);
    return scale > 1e-30f ? scale : 0;
}

DEV void store_sums(ActivationBlock& block, float scale, int first_half, int second_half, float factor) {
    block.scale = scale * factor, block.scaled_sum = scale * (first_half + second_half) * factor;
    block.half_sums[0] = first_half, block.half_sums[1] = second_half;
}

// Stores 32 quantised values as a block. A whole warp must call it, with one value in each lane.
DEV void store_block(ActivationBlock& block, int value, float scale, float factor) {
    int half_sum = warp_reduce<16>(value, Sum()), other_half = __shfl_xor_sync(ALL_LANES, half_sum, 16);
    ((signed char*)block.words)[lane_id()] = value;
    if (lane_id() == 0) store_sums(block, scale, half_sum, other_half, factor);
}

// Quantises a warp's 32 values into a block. With two terms each value has 16 bits, and is stored as a block of high
// bytes and one of low bytes, both signed. The block represents value * factor, but the factor goes only into its
// scale, as a deferred norm requires (norm.cuh).
DEV void quantise_block(ActivationBlock* block, float value, int terms = 1, float factor = 1) {
    float scale = block_scale(warp_reduce(fabsf(value), Maximum()), terms);
    int rounded = rintf(value * (scale ? 1 / scale : 0)), low = (signed char)rounded;
    if (terms == 2) store_block(*block++, (rounded >> 8) + (low < 0), 256 * scale, factor);
    store_block(*block, low, scale, factor);
}

// Like quantise_block with one term, but eight neighbouring lanes give four values each. Lanes whose `block` is null
// take part in the shuffles and store nothing.
DEV void quantise_by_eight_lanes(ActivationBlock* block, const float (&values)[4], float factor = 1) {
    float largest = fmaxf(fmaxf(fabsf(values[0]), fabsf(values[1])), fmaxf(fabsf(values[2]), fabsf(values[3])));
    float scale = block_scale(warp_reduce<8>(largest, Maximum()), 1), inverse = scale ? 1 / scale : 0;
    u32 word = 0;
    UNROLL for (int at = 0; at < 4; at++) word |= ((int)rintf(values[at] * inverse) & 255u) << 8 * at;
    int half_sum = warp_reduce<4>(__dp4a((int)word, 0x01010101, 0), Sum());
    int other_half = __shfl_xor_sync(ALL_LANES, half_sum, 4);
    if (block) block->words[lane_id() % 8] = word;
    if (block && lane_id() % 8 == 0) store_sums(*block, scale, half_sum, other_half, factor);
}

// Quantises 32 consecutive values of a row into op.blocks, if that is present. A whole warp must call it.
DEV void store_quantised(const Op& op, const Step* step, int row, int column, float value, float factor = 1) {
    if (op.blocks.lease < 0) return;
    ActivationBlock* block = resolve<ActivationBlock>(step, op.blocks) +
                             ((i64)(column / BLOCK_VALUES) * live_rows(op, step) + row) * op.terms;
    quantise_block(block, value, op.terms, factor);
}
