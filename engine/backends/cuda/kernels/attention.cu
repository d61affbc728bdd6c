// Flash attention over paged f16 keys and values, on tensor cores.
//   Shapes:  queries and out [rows, heads * head_dim] f32, head_dim at most DIM. op.other, where present, has room for
//            [rows, heads, SPLITS, head_dim + 2] f32. Queries and odds are rounded to f16; sums are f32.
//   Order:   the context is dealt out to 16 splits in spans of 256 absolute positions. A split takes its pages in
//            order with a running softmax, and the splits are merged in order. A hidden key adds exactly zero.
//   Work:    a block takes one KV head and 64 of the queries that share it, 16 to a warp. With op.other it takes one
//            split, and merge_splits follows; without, all of them in turn. A page that a tree's nodes see differently
//            is read once for each node, with that node's ancestors where a chain would have had them.
//   Limit:   memory bandwidth when decoding, the tensor cores in prefill.
//   Checked: against ops.Attend in the oracle.
constexpr int SPLITS = 16, SPAN_PAGES = 4, TILE_QUERIES = 64, ATTENTION_THREADS = TILE_QUERIES / 16 * WARP;

// What has been merged so far for one query, apart from its values.
struct Merged {
    float top_score = minus_infinity(), total_odds = 0;
    float old_share = 0, new_share = 0;

    DEV void take(float split_top_score, float split_odds) {
        float top = fmaxf(top_score, split_top_score);
        old_share = expf(top_score - top), new_share = expf(split_top_score - top);
        top_score = top, total_odds = mix(total_odds, split_odds);
    }
    DEV float mix(float merged, float split) const { return fmaf(merged, old_share, split * new_share); }
};

// Some queries of one sequence. They are numbered row * sharing + head, among the heads that share the KV head.
struct Tile {
    const Step* step;
    int first_query, end_query, sharing;
    int first_row, last_row, last_position;
    int first_tree_page;  // From here on, rows see pages differently.
    int kv_head, dim;
    i64 kv_offset;

    DEV int row(int query) const { return query / sharing; }
    DEV int head(int query) const { return kv_head * sharing + query % sharing; }
};

// One reading of a page: for all the tile's rows, or for `row` alone.
struct Pass {
    int page, row;

    DEV static Pass of_page(const Tile& tile, int page) { return {page, page < tile.first_tree_page ? -1 : tile.first_row}; }
    DEV bool within(const Tile& tile) const { return page * PAGE_TOKENS <= tile.last_position; }
    DEV Pass next(const Tile& tile) const {
        if (row >= 0 && row < tile.last_row) return {page, row + 1};
        return of_page(tile, page + 1 + ((page + 1) % SPAN_PAGES ? 0 : (SPLITS - 1) * SPAN_PAGES));
    }
};

// Padded by 16 bytes, so that the eight rows of an ldmatrix fall in different banks.
template <int DIM> using SharedRows = u16[PAGE_TOKENS][DIM + 8];

// Whatever no row of the pass can see is zeroed: a slot that was never written could hold anything.
template <int DIM> DEV void fetch_page(SharedRows<DIM>& target, const Tile& tile, Pass pass, bool values) {
    const Row* rows = tile.step->rows;
    int last_position = pass.row < 0 ? tile.last_position : rows[pass.row].position;
    u8* const* pages = tile.step->pages + rows[tile.first_row].first_page;
#pragma unroll 1
    for (int piece = threadIdx.x; piece < PAGE_TOKENS * DIM / 8; piece += ATTENTION_THREADS) {
        int token = piece / (DIM / 8), at = piece % (DIM / 8) * 8, position = pass.page * PAGE_TOKENS + token;
        bool wanted = position <= last_position && at < tile.dim;
        if (!wanted || tile.dim % 8) *(uint4*)&target[token][at] = {0, 0, 0, 0};
        if (!wanted) continue;
        int slot = position;
        for (int node = pass.row; node >= 0 && rows[node].position >= position; node = rows[node].parent)
            if (rows[node].position == position) slot = rows[node].slot;
        const u16* source = (const u16*)(pages[slot / PAGE_TOKENS] + tile.kv_offset) +
                            ((2 * tile.kv_head + values) * PAGE_TOKENS + slot % PAGE_TOKENS) * tile.dim;
        if (tile.dim % 8 == 0)
            copy16_async(&target[token][at], source + at);
        else
            for (int end = min(at + 8, tile.dim); at < end; at++) target[token][at] = source[at];
    }
    copy_commit();
}

// A warp's running softmax over one split. Index `upper` is for the lane's query g or g + 8.
template <int DIM> struct Softmax {
    float top_score[2] = {minus_infinity(), minus_infinity()};
    float total_odds[2] = {};  // This lane's part.
    float mixed[DIM / 8][4] = {};
    u32 odds[PAGE_TOKENS / 16][4];

    DEV void weigh(const SharedRows<DIM>& queries, const SharedRows<DIM>& keys, float scale, const int (&visible)[2]) {
        int lane = lane_id();
        float scores[PAGE_TOKENS / 8][4] = {};
#pragma unroll(DIM < 256 ? 2 : 1)
        for (int at = 0; at < DIM; at += 16) {
            u32 a[4], b[4];
            ldmatrix4(a, &queries[16 * warp_id() + lane % 16][at + lane / 16 * 8]);
            UNROLL for (int octet = 0; octet < PAGE_TOKENS / 8; octet += 2) {
                ldmatrix4(b, &keys[8 * octet + lane % 16][at + lane / 16 * 8]);
                mma(scores[octet], a, b[0], b[2]);
                mma(scores[octet + 1], a, b[1], b[3]);
            }
        }
        UNROLL for (int upper = 0; upper < 2; upper++) {
            float top = top_score[upper];
            UNROLL for (int at = 0; at < PAGE_TOKENS / 4; at++) {
                float& score = scores[at / 2][2 * upper + at % 2];
                score = at / 2 * 8 + lane % 4 * 2 + at % 2 < visible[upper] ? score * scale : minus_infinity();
                top = fmaxf(top, score);
            }
            top = across_lanes<4>(top, Largest());
            float base = top == minus_infinity() ? 0 : top, shrink = expf(top_score[upper] - base);
            top_score[upper] = top;
            total_odds[upper] *= shrink;
            UNROLL for (int at = 0; at < DIM / 4; at++) mixed[at / 2][2 * upper + at % 2] *= shrink;
            UNROLL for (int octet = 0; octet < PAGE_TOKENS / 8; octet++) {
                u16 even = f2h(expf(scores[octet][2 * upper] - base)), odd = f2h(expf(scores[octet][2 * upper + 1] - base));
                total_odds[upper] += h2f(even) + h2f(odd);
                odds[octet / 2][octet % 2 * 2 + upper] = even | (u32)odd << 16;
            }
        }
    }

    DEV void gather(const SharedRows<DIM>& values) {
        UNROLL for (int sixteen = 0; sixteen < PAGE_TOKENS / 16; sixteen++)
            UNROLL for (int octet = 0; octet < DIM / 8; octet += 2) {
                u32 b[4];
                ldmatrix4_trans(b, &values[16 * sixteen + lane_id() % 16][8 * octet + lane_id() / 16 * 8]);
                mma(mixed[octet], odds[sixteen], b[0], b[1]);
                mma(mixed[octet + 1], odds[sixteen], b[2], b[3]);
            }
    }
};

DEV float* partial_of(const Op& op, const Step* step, int row, int head, int split) {
    return resolve(step, op.other) + (((i64)row * (op.out_width / op.head_dim) + head) * SPLITS + split) * (op.head_dim + 2);
}

template <int DIM> DEV void attend_tile(const Op& op, const Tile& tile) {
    const Step* step = tile.step;
    auto &queries = ((SharedRows<DIM>*)dynamic_shared())[0], &keys = (&queries)[1], &values = (&queries)[2];
    int splits = min(tile.last_position / (SPAN_PAGES * PAGE_TOKENS) + 1, SPLITS);
    bool one_split = op.other.lease >= 0;
    if ((int)blockIdx.z >= splits) return;

    __syncthreads();  // The tile before this one may still be read.
    int padded_queries = ceil_div(tile.end_query - tile.first_query, 16) * 16;
    for (int index = threadIdx.x; index < padded_queries * DIM; index += ATTENTION_THREADS) {
        int query = tile.first_query + index / DIM, at = index % DIM;
        bool real = query < tile.end_query && at < tile.dim;
        queries[index / DIM][at] =
            real ? saturated(row_of(step, op.x, op.out_width, tile.row(query))[tile.head(query) * tile.dim + at]) : 0;
    }

    bool computes = 16 * warp_id() < padded_queries;
    int first_query = tile.first_query + 16 * warp_id() + lane_id() / 4;
    Merged merged[2];
    for (int split = blockIdx.z; split < (one_split ? blockIdx.z + 1 : splits); split++) {
        Softmax<DIM> softmax;
        Pass pass = Pass::of_page(tile, split * SPAN_PAGES);
        fetch_page<DIM>(keys, tile, pass, false);
        while (pass.within(tile)) {  // Values arrive while keys are used, and the next keys while values are.
            copy_wait<0>();
            __syncthreads();
            fetch_page<DIM>(values, tile, pass, true);
            int visible[2];
            UNROLL for (int upper = 0; upper < 2; upper++) {
                int row = tile.row(min(first_query + 8 * upper, tile.end_query - 1));
                visible[upper] = pass.row < 0 || pass.row == row ? step->rows[row].position + 1 - pass.page * PAGE_TOKENS : 0;
            }
            if (computes) softmax.weigh(queries, keys, op.scalar, visible);
            copy_wait<0>();
            __syncthreads();
            pass = pass.next(tile);
            if (pass.within(tile)) fetch_page<DIM>(keys, tile, pass, false);
            if (computes) softmax.gather(values);
        }

        UNROLL for (int upper = 0; upper < 2; upper++) {
            float total_odds = across_lanes<4>(softmax.total_odds[upper], Sum());
            int query = first_query + 8 * upper;
            if (query >= tile.end_query) continue;
            float* out = one_split ? partial_of(op, step, tile.row(query), tile.head(query), split)
                                   : row_of(step, op.out, op.out_width, tile.row(query)) + tile.head(query) * tile.dim;
            if (one_split && lane_id() % 4 == 0) out[tile.dim] = softmax.top_score[upper], out[tile.dim + 1] = total_odds;
            merged[upper].take(softmax.top_score[upper], total_odds);
            UNROLL for (int index = 0; index < DIM / 4; index++) {
                int at = index / 2 * 8 + lane_id() % 4 * 2 + index % 2;
                if (at >= tile.dim) continue;
                float value = softmax.mixed[index / 2][2 * upper + index % 2];
                if (!one_split) value = merged[upper].mix(split ? out[at] : 0, value);
                out[at] = !one_split && split == splits - 1 ? value * (1 / merged[upper].total_odds) : value;
            }
        }
    }
}

// The grid is [any number, KV heads, SPLITS or 1]. Tiles are dealt out to the blocks along x.
template <int DIM> KERNEL(ATTENTION_THREADS) attend(Op op, const Step* step) {
    for (int index = 0, tiles = 0; index < step->run_count; index++) {
        Run run = step->runs[index];
        int sharing = op.out_width / op.head_dim / op.kv_heads, end = (run.first_row + run.rows) * sharing;
        for (int first = run.first_row * sharing; first < end; first += TILE_QUERIES) {
            if (tiles++ % gridDim.x != blockIdx.x) continue;
            int end_query = min(first + TILE_QUERIES, end), first_row = first / sharing, last_row = (end_query - 1) / sharing;
            int last_position = step->rows[last_row].position;
            for (int row = first_row; run.is_tree && row < last_row; row++)
                last_position = max(last_position, step->rows[row].position);
            int first_tree_page = run.is_tree ? step->rows[run.first_row].slot / PAGE_TOKENS : 1 << 30;
            attend_tile<DIM>(op, {step, first, end_query, sharing, first_row, last_row, last_position, first_tree_page,
                                  (int)blockIdx.y, op.head_dim, op.kv_offset});
        }
    }
}

// A thread for each value of `out`, which it also quantises.
KERNEL(256) merge_splits(Op op, const Step* step) {
    int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x, dim = op.head_dim;
    if (row >= step->row_count || column >= op.out_width) return;
    Merged merged;
    float value = 0;
    for (int split = 0; split < min(step->rows[row].position / (SPAN_PAGES * PAGE_TOKENS) + 1, SPLITS); split++) {
        const float* partial = partial_of(op, step, row, column / dim, split);
        merged.take(partial[dim], partial[dim + 1]);
        value = merged.mix(value, partial[column % dim]);
    }
    value = row_of(step, op.out, op.out_width, row)[column] = value * (1 / merged.total_odds);
    store_quantised(op, step, row, column, value);
}
