// Flash attention over the paged keys and values of cache.cuh, on tensor cores.
//   Shapes:  queries and out [rows, heads * head_dim] f32, head_dim at most DIM. op.other, where present, has room for
//            [rows, heads, SPLITS, head_dim + 2] f32. Queries and odds are rounded to f16; sums are f32.
//   Order:   the context is dealt out to 32 splits in spans of 128 absolute positions. A split takes its pages in
//            order with a running softmax, and the splits are merged in order. A hidden key adds exactly zero.
//   Work:    a block takes one KV head and 64 of the queries that share it, 16 to a warp. With op.other it takes one
//            split, and merge_splits follows; without, all of them in turn. A page that a tree's nodes see differently
//            is read once for each node, with that node's ancestors where a chain would have had them.
//            An f16 page is copied to shared memory, and a quantised one is decoded into the same place.
//   Limit:   memory bandwidth when decoding, the tensor cores in prefill.
//   Checked: against ops.Attend in the oracle, and the fused gate against gate_heads.
constexpr int SPLITS = 32, SPAN_PAGES = 2, TILE_QUERIES = 64, ATTENTION_THREADS = TILE_QUERIES / 16 * WARP;

DEV int last_seen(const Row& row) { return SEES_AHEAD ? row.last_position : row.position; }
DEV int splits_up_to(int position) { return min(position / (SPAN_PAGES * PAGE_TOKENS) + 1, SPLITS); }

// What has been merged so far for one query, apart from its values.
struct Merged {
    float top_score = minus_infinity(), total_odds = 0;
    float old_share = 0, new_share = 0;

    DEV void take(float split_top_score, float split_odds) {
        float top = fmaxf(top_score, split_top_score);
        float base = WINDOWED && top == minus_infinity() ? 0 : top;  // A window can hide the first splits.
        old_share = expf(top_score - base), new_share = expf(split_top_score - base);
        top_score = top, total_odds = mix(total_odds, split_odds);
    }
    DEV float mix(float merged, float split) const { return fmaf(merged, old_share, split * new_share); }
};

// Some queries of one sequence. They are numbered row * sharing + head, among the heads that share the KV head.
struct Tile {
    const Step* step;
    u8* const* pages;
    int first_query, end_query, sharing;
    int first_row, last_row, last_position;
    int first_seen_page;  // The window hides all before it.
    int first_tree_page;  // From here on, rows see pages differently.
    int kv_head, dim;
    i64 kv_offset;

    DEV int row(int query) const { return query / sharing; }
    DEV int head(int query) const { return kv_head * sharing + query % sharing; }
    template <bool VALUES> DEV Sheet<BITS_OF<VALUES>> sheet(int page) const {
        return sheet_in<VALUES>(pages[page] + kv_offset, kv_head, dim);
    }
};

// One reading of a page: for all the tile's rows, or for `row` alone.
struct Pass {
    int page, row;

    DEV static Pass of_page(const Tile& tile, int page) {
        return {page, page < tile.first_tree_page ? -1 : tile.first_row};
    }
    DEV static Pass first_of_split(const Tile& tile, int split) {
        constexpr int ROUND_PAGES = SPLITS * SPAN_PAGES;
        int page = split * SPAN_PAGES, hidden_pages = max(tile.first_seen_page - (page + SPAN_PAGES - 1), 0);
        if (WINDOWED) page = max(page + ceil_div(hidden_pages, ROUND_PAGES) * ROUND_PAGES, tile.first_seen_page);
        return of_page(tile, page);
    }
    DEV bool within(const Tile& tile) const { return page * PAGE_TOKENS <= tile.last_position; }
    DEV Pass next(const Tile& tile) const {
        if (row >= 0 && row < tile.last_row) return {page, row + 1};
        return of_page(tile, page + 1 + ((page + 1) % SPAN_PAGES ? 0 : (SPLITS - 1) * SPAN_PAGES));
    }
};

// Padded by 16 bytes, so that the eight rows of an ldmatrix fall in different banks.
template <int DIM> using SharedRows = u16[PAGE_TOKENS][DIM + 8];

// The usual case: the page's tokens lie in order, and a head is whole pieces of 16 bytes.
template <int DIM> DEV void copy_in_order(SharedRows<DIM>& target, const Tile& tile, int page, Sheet<F16_BITS> sheet) {
    constexpr int PIECES = DIM / 8, TOKENS_AT_ONCE = ATTENTION_THREADS / PIECES;
    int at = threadIdx.x % PIECES * 8, tokens = at < tile.dim ? tile.last_position + 1 - page * PAGE_TOKENS : 0;
    const u16* source = (const u16*)sheet.bytes + at;
#pragma unroll(DIM < 256 ? 4 : 1)
    for (int token = threadIdx.x / PIECES; token < PAGE_TOKENS; token += TOKENS_AT_ONCE) {
        if (token < tokens)
            copy16_async(&target[token][at], source + token * tile.dim);
        else
            *(uint4*)&target[token][at] = {0, 0, 0, 0};
    }
}

// Loads are issued in batches, since a thread must wait for them. A piece that is not wanted stays zero.
template <int DIM, int BITS>
DEV void decode_in_order(SharedRows<DIM>& target, const Tile& tile, int page, Sheet<BITS> sheet) {
    constexpr int PIECES = DIM / 8, TOKENS_AT_ONCE = ATTENTION_THREADS / PIECES;
    constexpr int BATCH = DIM == 64 || (DIM == 256 && BITS == 3) ? 4 : 8;  // All there are, or all that registers hold.
    int at = threadIdx.x % PIECES * 8, tokens = at < tile.dim ? tile.last_position + 1 - page * PAGE_TOKENS : 0;
#pragma unroll 1
    for (int first = threadIdx.x / PIECES; first < PAGE_TOKENS; first += BATCH * TOKENS_AT_ONCE) {
        Piece<BITS> pieces[BATCH] = {};
        UNROLL for (int each = 0, token = first; each < BATCH; each++, token += TOKENS_AT_ONCE)
            if (token < tokens) pieces[each] = sheet.load(token * tile.dim + at);
        UNROLL for (int each = 0; each < BATCH; each++)
            *(uint4*)&target[first + each * TOKENS_AT_ONCE][at] = pieces[each].as_f16();
    }
}

template <int DIM, bool VALUES> DEV void fetch_scattered(SharedRows<DIM>& target, const Tile& tile, Pass pass) {
    const Row* rows = tile.step->rows;
    int last_position = pass.row < 0 ? tile.last_position : rows[pass.row].position;
#pragma unroll 1
    for (int piece = threadIdx.x; piece < PAGE_TOKENS * DIM / 8; piece += ATTENTION_THREADS) {
        int token = piece / (DIM / 8), at = piece % (DIM / 8) * 8, position = pass.page * PAGE_TOKENS + token;
        bool wanted = position <= last_position && at < tile.dim;
        if (!wanted || tile.dim % 8) *(uint4*)&target[token][at] = {0, 0, 0, 0};
        if (!wanted) continue;
        int slot = position;
        for (int node = pass.row; node >= 0 && rows[node].position >= position; node = rows[node].parent)
            if (rows[node].position == position) slot = rows[node].slot;
        auto sheet = tile.sheet<VALUES>(slot / PAGE_TOKENS);
        int first = slot % PAGE_TOKENS * tile.dim;
        const u16* source = (const u16*)sheet.bytes + first;
        if constexpr (BITS_OF<VALUES> != F16_BITS)
            *(uint4*)&target[token][at] = sheet.load(first + at).as_f16();
        else if (tile.dim % 8 == 0)
            copy16_async(&target[token][at], source + at);
        else
            for (int end = min(at + 8, tile.dim); at < end; at++) target[token][at] = source[at];
    }
}

// Decoding cannot overlap the products as a copy does, so the cache is asked for the next page in good time.
template <bool VALUES> DEV void look_ahead(const Tile& tile, Pass next) {
    if (!next.within(tile)) return;
    auto sheet = tile.sheet<VALUES>(next.page);
    for (int at = threadIdx.x * 128; at < sheet.BYTES_PER_DIM * tile.dim; at += ATTENTION_THREADS * 128)
        prefetch(sheet.bytes + at);
}

// Always one group of copies, even past the last page, so that waits can count them.
// Whatever no row of the pass can see is zeroed: a slot that was never written could hold anything.
template <int DIM, bool VALUES> DEV_BULKY void fetch_page(SharedRows<DIM>& target, const Tile& tile, Pass pass) {
    if (pass.within(tile)) {
        if (BITS_OF<VALUES> != F16_BITS) look_ahead<VALUES>(tile, pass.next(tile));
        if (pass.row >= 0 || tile.dim % 8)
            fetch_scattered<DIM, VALUES>(target, tile, pass);
        else if constexpr (BITS_OF<VALUES> == F16_BITS)
            copy_in_order<DIM>(target, tile, pass.page, tile.sheet<VALUES>(pass.page));
        else
            decode_in_order<DIM>(target, tile, pass.page, tile.sheet<VALUES>(pass.page));
    }
    copy_commit();
}

template <int DIM> DEV void fetch_queries(SharedRows<DIM>& target, const Op& op, const Tile& tile, int count) {
    const float* queries = resolve(tile.step, op.x);
#pragma unroll 2
    for (int index = warp_id(); index < count; index += ATTENTION_THREADS / WARP) {
        int query = tile.first_query + index, dim = query < tile.end_query ? tile.dim : 0;
        i64 first = (i64)tile.row(query) * op.out_width + tile.head(query) * tile.dim;
        UNROLL for (int at = lane_id(); at < DIM; at += WARP)
            target[index][at] = saturated(rotated<KEY_BITS>(at < dim ? __ldg(queries + first + at) : 0));
    }
}

// A warp's running softmax over one split. Index `upper` is for the lane's query g or g + 8.
template <int DIM> struct Softmax {
    float top_score[2] = {minus_infinity(), minus_infinity()};
    float total_odds[2] = {};  // This lane's part.
    float mixed[DIM / 8][4] = {};
    u32 odds[PAGE_TOKENS / 16][4];

    DEV void weigh(const SharedRows<DIM>& queries, const SharedRows<DIM>& keys, const Op& op, const int (&visible)[2],
                   const u32 (&window)[2]) {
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
                int token = at / 2 * 8 + lane % 4 * 2 + at % 2;
                bool seen = WINDOWED ? (u32)(visible[upper] - 1 - token) < window[upper] : token < visible[upper];
                score = seen ? score * op.scalar : minus_infinity();
                top = fmaxf(top, score);
            }
            top = across_lanes<4>(top, Largest());
            float base = top == minus_infinity() ? 0 : top, shrink = __expf(top_score[upper] - base);
            top_score[upper] = top;
            total_odds[upper] *= shrink;
            UNROLL for (int at = 0; at < DIM / 4; at++) mixed[at / 2][2 * upper + at % 2] *= shrink;
            UNROLL for (int octet = 0; octet < PAGE_TOKENS / 8; octet++) {
                u16 even = f2h(__expf(scores[octet][2 * upper] - base));
                u16 odd = f2h(__expf(scores[octet][2 * upper + 1] - base));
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
    i64 query = (i64)row * (op.out_width / op.head_dim) + head;
    return resolve(step, op.other) + (query * SPLITS + split) * (op.head_dim + 2);
}

template <int DIM> DEV void attend_tile(const Op& op, const Tile& tile, int first_split) {
    const Step* step = tile.step;
    auto &queries = ((SharedRows<DIM>*)dynamic_shared())[0], &keys = (&queries)[1], &values = (&queries)[2];
    bool one_split = op.other.lease >= 0;
    int end_split = min(splits_up_to(tile.last_position), one_split ? first_split + 1 : SPLITS);
    int padded_queries = ceil_div(tile.end_query - tile.first_query, 16) * 16;
    bool computes = 16 * warp_id() < padded_queries;
    int first_query = tile.first_query + 16 * warp_id() + lane_id() / 4;

    Merged merged[2];
    for (int split = first_split; split < end_split; split++) {
        Pass pass = Pass::first_of_split(tile, split);
        fetch_page<DIM, false>(keys, tile, pass);
        fetch_page<DIM, true>(values, tile, pass);
        if (split == first_split) fetch_queries<DIM>(queries, op, tile, padded_queries);
        Softmax<DIM> softmax;
        while (pass.within(tile)) {  // Keys and values are each fetched again as soon as they have been used.
            int visible[2];
            u32 window[2];
            UNROLL for (int upper = 0; upper < 2; upper++) {
                int row = tile.row(min(first_query + 8 * upper, tile.end_query - 1));
                bool takes_part = pass.row < 0 || pass.row == row;
                visible[upper] = takes_part ? last_seen(step->rows[row]) + 1 - pass.page * PAGE_TOKENS : 0;
                window[upper] = (u32)op.window_tokens + last_seen(step->rows[row]) - step->rows[row].position;
            }
            pass = pass.next(tile);
            copy_wait<1>();
            __syncthreads();
            if (computes) softmax.weigh(queries, keys, op, visible, window);
            copy_wait<0>();
            __syncthreads();
            fetch_page<DIM, false>(keys, tile, pass);
            if (computes) softmax.gather(values);
            __syncthreads();
            fetch_page<DIM, true>(values, tile, pass);
        }

        UNROLL for (int upper = 0; upper < 2; upper++) {
            float total_odds = across_lanes<4>(softmax.total_odds[upper], Sum());
            int query = first_query + 8 * upper;
            if (query >= tile.end_query) continue;
            int row = tile.row(query), head = tile.head(query);
            float* out = one_split ? partial_of(op, step, row, head, split)
                                   : row_of(step, op.out, op.out_width, row) + head * tile.dim;
            if (one_split && lane_id() % 4 == 0)
                out[tile.dim] = softmax.top_score[upper], out[tile.dim + 1] = total_odds;
            merged[upper].take(softmax.top_score[upper], total_odds);
            float factor = split == end_split - 1 ? 1 / merged[upper].total_odds : 1;
            // All the loads come before any store, which they could otherwise not pass.
            UNROLL for (int index = 0; index < DIM / 4; index++) {
                int at = index / 2 * 8 + lane_id() % 4 * 2 + index % 2;
                float& value = softmax.mixed[index / 2][2 * upper + index % 2];
                if (!one_split) value = merged[upper].mix(split && at < tile.dim ? out[at] : 0, value) * factor;
            }
            UNROLL for (int index = 0; index < DIM / 4; index++) {
                int at = index / 2 * 8 + lane_id() % 4 * 2 + index % 2;
                if (at < tile.dim) out[at] = softmax.mixed[index / 2][2 * upper + index % 2];
            }
        }
    }
}

DEV Tile tile_of(const Op& op, const Step* step, Run run, int sharing, int index) {
    int first = run.first_row * sharing + index * TILE_QUERIES;
    int end = min(first + TILE_QUERIES, (run.first_row + run.rows) * sharing);
    int first_row = first / sharing, last_row = (end - 1) / sharing, last_position = last_seen(step->rows[last_row]);
    for (int row = first_row; run.is_tree && row < last_row; row++)
        last_position = max(last_position, step->rows[row].position);
    int first_tree_page = run.is_tree ? step->rows[run.first_row].slot / PAGE_TOKENS : 1 << 30;
    int first_position = step->rows[run.is_tree ? run.first_row : first_row].position;
    int first_seen_page = WINDOWED ? max(first_position + 1 - op.window_tokens, 0) / PAGE_TOKENS : 0;
    return {step, step->pages + step->rows[first_row].first_page, first, end, sharing, first_row, last_row,
            last_position, first_seen_page, first_tree_page, (int)blockIdx.y, op.head_dim, op.kv_offset};
}

// The grid is [any number, KV heads]. Tiles, or their splits, are dealt out to the blocks along x.
// Each item is sought from the first run, because the widest heads leave no registers for a place in the list.
template <int DIM> KERNEL(ATTENTION_THREADS) attend(Op op, const Step* step) {
    for (int item = blockIdx.x;; item += gridDim.x) {
        Run run;
        int left = item, splits, sharing = op.out_width / op.head_dim / op.kv_heads;
        for (int index = 0;; index++) {
            if (index == step->run_count) return;
            run = step->runs[index];
            splits = op.other.lease >= 0 ? splits_up_to(run.last_position) : 1;
            int items = ceil_div(run.rows * sharing, TILE_QUERIES) * splits;
            if (left < items) break;
            left -= items;
        }
        attend_tile<DIM>(op, tile_of(op, step, run, sharing, left / splits), left % splits);
    }
}

// A thread for each value of `out`, which it also quantises. `gate` is an ops.GateHeads of `out`, or is absent.
KERNEL(256) merge_splits(Op op, Op gate, const Step* step) {
    int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x, dim = op.head_dim;
    if (row >= step->row_count || column >= op.out_width) return;
    const float* partial = partial_of(op, step, row, column / dim, 0);
    int splits = splits_up_to(last_seen(step->rows[row]));
    Merged merged;
    float value = 0;
#pragma unroll 8
    for (int split = 0; split < splits; split++, partial += dim + 2) {
        merged.take(partial[dim], partial[dim + 1]);
        value = merged.mix(value, partial[column % dim]);
    }
    value = rotated<VALUE_BITS>(value * (1 / merged.total_odds));
    if (gate.x.lease >= 0) value *= sigmoid(row_of(step, gate.x, gate.x_width, row)[column + (column / dim + 1) * dim]);
    store_quantised(op, step, row, column, row_of(step, op.out, op.out_width, row)[column] = value);
}

// What is left of merge_splits when the context was not split.
KERNEL(256) undo_rotation(Op op, const Step* step) {
    int row = blockIdx.x, column = column_id();
    if (row >= step->row_count || column >= op.out_width) return;
    float& value = row_of(step, op.out, op.out_width, row)[column];
    store_quantised(op, step, row, column, value = rotated<VALUE_BITS>(value));
}
