// The structs that describe a program and a step to the kernels. records.py, batch.py and abi.py mirror them, and
// engine/programs/ explains the operations.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))
#define UNUSED __attribute__((unused))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

enum { PANEL_ROWS = 32, PAGE_TOKENS = 64, MAX_HEAD_DIM = 512, BLOCK_VALUES = 32, MAX_TAPS = 4, MAX_EXPERTS = 1024 };
enum { TILE_TOKENS = 128, MAX_TILE_CHANNELS = 128, SINK_TOKENS = 128 };

typedef enum {
    EMBED, ANGLES, NORM, QUANTISE, MATMUL, ROPE, STORE_KV, ATTEND, SWIGLU, SELECT, SAMPLE,
    NORM_ROPE, GATE_HEADS, GATED_NORM, CONVOLVE, DELTA_RULE, ROUTE, DISPATCH, EXPERT_PRODUCT, MIX, TOP_K,
    NORM_GROUPS, SCALE, SOFT_CAP, GATHER, GLU, HADAMARD,
    SLICE, CONCATENATE, PROJECT_STREAMS, COLLAPSE_STREAMS, UPDATE_STREAMS, ROUTE_BY_SOFTPLUS,
    STORE_VECTORS, COMPRESS, STORE_ENTRIES, SELECT_ENTRIES, ATTEND_VECTORS, CODE_TILES,
    LAYER_NORM, ACTIVATE, INSERT_IMAGES, CLAMP,
    CONVOLVE_BLOCK, MAP_TOKENS, SCORE_PAIRS, MASKED_MATMUL,
    KINDS
} Kind;

// How an operation is scheduled. It OVERLAPS the operations since the last barrier, WAITS for all of them, or FOLLOWS
// the previous operation: each item of that operation is followed on its thread by the same item of this one.
typedef enum { OVERLAPS, WAITS, FOLLOWS } Order;

typedef struct {
    int64_t lease;  // An index into the step's addresses, or -1 for an operand that is absent.
    int64_t offset;
} Operand;

typedef struct {
    int32_t kind;
    int32_t order;       // An Order.
    int32_t on_outputs;  // Whether the operation runs only on the rows that need logits.
    int32_t accumulate;
    int32_t type;  // The GGUF id of the weight matrix's type.
    int32_t terms;  // Bytes per quantised activation: 1 for 8 bits, or 2 for 16.
    int32_t x_width, out_width;
    int32_t kv_heads, head_dim;
    int32_t key_bits, value_bits, window_tokens;
    float scalar;
    int64_t kv_offset;
    int64_t recurrent_offset;
    int32_t rope_dim;  // How many values of each head rope rotates.
    int32_t taps, experts, experts_used;
    int32_t expert_rows;  // The number of rows from one expert's matrix to the next.
    int32_t sees_ahead;
    int32_t page_table;  // Which of the step's page tables leads to the operation's KV.
    int32_t tokens_per_entry;
    int32_t variant;  // Which formula to use, in an operation that has several.
    float second_scalar;
    int32_t entry_offset;  // Where a layer's compressed entries begin in a page.
    int32_t kept_entries, first_column, iterations;
    int32_t page_tokens;  // Of the pages in `page_table`: 64, or 128 if the model's cache is KVarN.
    int32_t tail_tokens, tail_table, tail_offset;  // Where the f16 tail is, unless `tail_tokens` is 0.
    // records.py says which operand of each operation goes where. `blocks` is for a quantised result.
    Operand x, other, third, weight, out, blocks, bias, scales;
} Op;

typedef struct {
    int32_t token, position, slot, parent, first_page, last_position;
    int32_t rope_shift, image_row, image_column;  // `image_row` is -1 for text.
} Row;

// The consecutive rows of a step that belong to one sequence.
typedef struct {
    int32_t first_row, rows, is_tree, computed_tokens, last_position;
    int32_t first_visit, visits, advances;
    uint8_t *recurrent;
} Run;

typedef struct {
    uint64_t seed;
    int32_t row;
    float temperature;
    int32_t top_k;
    float top_p, min_p;
    int32_t first_bias, bias_count;
    int32_t mask;  // An index into the step's masks, or -1 if every token is allowed.
    int32_t wants_logprob;
    int32_t penalties;  // An index into the step's penalties, or -1.
} SamplingRow;

typedef struct {
    int32_t token;
    float logprob;
} SampledToken;

typedef struct {
    int32_t token;
    float shift;
} Bias;

typedef struct {
    float repeat, presence, frequency;
    int32_t known_tokens;  // Rows from this position on are draft tokens.
    int32_t first_recent, recent_count;  // Where the sequence's last tokens are in the step's `recent_tokens`.
    int32_t unstored_count;  // How many of the last of those are output that is not in `history`.
    int32_t stored_count;
    const int32_t *history;
} Penalties;

// One query's partial attention result over one split of the pages: see attention.h.
enum { SPLITS = 8, SPLIT_QUERIES = 128 };
typedef struct {
    _Alignas(64) float weighted[MAX_HEAD_DIM];
    float top_score, exp_sum;
} Partial;

enum { INDEX_PARTS = 64, MAX_KEPT_ENTRIES = 1024 };

// Memory in which the items of one operation pass results to each other. The pool owns it, and the counters are zero
// between operations.
typedef struct {
    Partial partials[SPLIT_QUERIES][SPLITS + 1];  // The last is for a tail.
    uint64_t ranks[INDEX_PARTS][MAX_KEPT_ENTRIES];  // The best entries of each item: see indexer.h.
    atomic_int splits_done[SPLIT_QUERIES];
} Workspace;

typedef struct {
    uint8_t *const *leases;
    const Row *rows;
    const Run *runs;
    const int32_t *visits;
    const SamplingRow *sampling_rows;
    uint8_t *const *pages;  // The page tables, one after another. A page behind a window is null.
    const Bias *biases;
    const uint32_t *masks;  // Each mask has a bit for every token, padded to whole words.
    const Penalties *penalties;
    const int32_t *recent_tokens;
    int32_t row_count, run_count, output_count, table_pages, threads;
    int32_t beside_card;   // Whether experts must give a card's bits: see experts.h.
    Workspace *workspace;  // Filled in by the pool.
} Step;

// 32 quantised activations. Blocks are stored as [block of columns][row][term], so that a matmul reads the rows of one
// block of columns contiguously. With two terms the values have 16 bits: the first block holds the even ones, with the
// scale and the sums, and the second block holds the odd ones.
typedef struct {
    int8_t values[BLOCK_VALUES];
    float scale, scaled_sum;
    int32_t half_sums[2];
} ActivationBlock;

typedef struct {
    int32_t expert;
    float weight;
} Choice;

typedef struct {
    int32_t token;
    float probability;
} Candidate;

// A range of the sorted rows that all go to one expert.
typedef struct {
    int32_t expert, first, count;
} ExpertTile;

// An entry of two independent tables: the place of each choice's row after sorting, and the list of tiles. Unused tiles
// have a count of 0.
typedef struct {
    int32_t place;
    ExpertTile tile;
} Plan;

// A kernel divides its operation into work items that write disjoint memory. `items` counts them and `run` computes
// one. The division never changes a result.
typedef struct {
    int (*items)(const Op *, const Step *);
    void (*run)(const Op *, const Step *, int item);
} Kernel;

// Whether this processor streams weights as fast with non-temporal prefetches. instruction_sets.c sets it.
extern __attribute__((visibility("hidden"))) bool prefers_non_temporal;

INLINE void *resolve(const Step *step, Operand operand) {
    return operand.lease < 0 ? NULL : step->leases[operand.lease] + operand.offset;
}

INLINE float *row_of(const Step *step, Operand operand, int width, int row) {
    return (float *)resolve(step, operand) + (size_t)row * width;
}

// Returns the page table of the sequence that `row` belongs to, for the operation's kind of page.
INLINE uint8_t *const *pages_of(const Op *op, const Step *step, const Row *row) {
    return step->pages + op->page_table * step->table_pages + row->first_page;
}

INLINE int live_rows(const Op *op, const Step *step) { return op->on_outputs ? step->output_count : step->row_count; }
INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
