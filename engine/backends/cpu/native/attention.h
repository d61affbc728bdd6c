// Attention over the paged keys and values of cache.h.
//   Shapes:  queries and out [rows, heads * head_dim] f32. A lane computes one key's score, and then one dimension of
//            the output. If head_dim does not fill whole vectors, reads of the values run on into the keys, in lanes
//            that are discarded. No scratch.
//   Work:    an item is one KV head and up to 48 of the queries that share it. A sequence's pages go round-robin to 8
//            splits. Each split has its own online softmax, and the splits are merged in order, so the result does not
//            depend on how the prompt was chunked. With few queries each split is a separate item, and the last to
//            finish merges them. A masked key adds exactly zero. For a tree node, its ancestors' keys and values are
//            first copied to the places that they would have in a chain, once for each branch. An f16 tail is one more
//            split, merged last.
//   Limit:   memory bandwidth when decoding, and arithmetic in prefill.
//   Checked: against ops.Attend in the oracle.
#pragma once

#include "kvarn.h"

enum { ITEM_QUERIES = 8 * DENSE_ROWS };

// The queries of one item. Their vectors lie `stride` apart, and not MAX_HEAD_DIM, because wider gaps would map them
// all to a few cache sets.
typedef struct {
    const Op *op;
    const Step *step;
    Cache cache;  // The one that is being read. `vectors` have its rotation.
    int kv_head, count, stride;
    const Row *rows[ITEM_QUERIES];
    const float *inputs[ITEM_QUERIES];
    float *outs[ITEM_QUERIES];
    int heads[ITEM_QUERIES];
    int first_position[ITEM_QUERIES], position[ITEM_QUERIES];  // The range that each query sees, inclusive.
    _Alignas(64) float vectors[ITEM_QUERIES * MAX_HEAD_DIM];
} Queries;

// The online softmax of an item's queries over one split. `weighted` is the weighted sum of the values.
typedef struct {
    _Alignas(64) float weighted[ITEM_QUERIES * MAX_HEAD_DIM];
    Floats exp_sum[ITEM_QUERIES];
    float top_score[ITEM_QUERIES];
} Softmax;

// A page's keys or values in f16, or KVarN's bare codes, and the distance to those of the next page, for prefetching.
typedef struct {
    const void *halves;
    intptr_t ahead_bytes;
    Sheet sheet;
} View;

// Returns a page's keys or values as `row` sees them, with its ancestors in a tree moved to their positions. The result
// is built in `spare` if anything has to be decoded or moved.
static View view_page(const Queries *queries, const Row *row, int page, int next_page, bool of_keys, uint16_t *spare) {
    Cache cache = queries->cache;
    const Step *step = queries->step;
    Sheet sheet = sheet_of(cache, step, row, page, queries->kv_head, of_keys);
    Sheet next_sheet = sheet_of(cache, step, row, next_page, queries->kv_head, of_keys);
    if (cache.is_kvarn) return (View){unpack_codes(sheet, next_sheet, spare), 0, sheet};
    intptr_t next = (intptr_t)next_sheet.bytes;
    const uint16_t *seen = sheet_as_f16(sheet, next - (intptr_t)sheet.bytes, spare);
    for (const Row *node = row; node && node->slot != node->position;
         node = node->parent < 0 ? NULL : &step->rows[node->parent]) {
        if (node->position / PAGE_TOKENS != page) continue;
        if (seen != spare) seen = memcpy(spare, seen, PAGE_TOKENS * cache.dim * sizeof *spare);
        Sheet home = sheet_of(cache, step, row, node->slot / PAGE_TOKENS, queries->kv_head, of_keys);
        int from = node->slot % PAGE_TOKENS, to = node->position % PAGE_TOKENS;
        for (int at = 0; at < home.dim; at++)
            spare[index_of(home, to, at)] = one_as_f16(home, index_of(home, from, at));
    }
    return (View){seen, seen == spare ? 0 : next - (intptr_t)seen, sheet};
}

// Replaces a page's scores with their softmax weights, and rescales the query's sums if its top score has risen.
INLINE void softmax_page(const Queries *queries, Softmax *softmax, int query, float *scores, int start) {
    int first = queries->first_position[query] - start, end = queries->position[query] + 1 - start;
    if (first >= PAGE_TOKENS || end <= 0) {  // The whole page is masked, and the top score may still be -inf.
        memset(scores, 0, PAGE_TOKENS * sizeof *scores);
        return;
    }
    if (first > 0 || end < PAGE_TOKENS)
        for (int at = 0; at < PAGE_TOKENS; at += LANES) {
            Ints tokens = (Ints)lane_numbers() + at;
            store(scores + at, choose((tokens >= first) & (tokens < end), load(scores + at), splat(-INFINITY)));
        }
    Floats top = splat(softmax->top_score[query]);
    UNROLL for (int at = 0; at < PAGE_TOKENS; at += LANES) top = larger(load(scores + at), top);
    float top_score = largest_lane(top), *weighted = softmax->weighted + query * queries->stride;
    Floats exp_sum = softmax->exp_sum[query];
    if (top_score > softmax->top_score[query]) {
        Floats shrink = exponential(splat(softmax->top_score[query] - top_score));
        softmax->top_score[query] = top_score;
        exp_sum *= shrink;
        for (int at = 0; at < queries->stride; at += LANES) store(weighted + at, load(weighted + at) * shrink);
    }
    UNROLL for (int at = 0; at < PAGE_TOKENS; at += LANES) {
        Floats weights = exponential(load(scores + at) - top_score);
        exp_sum += weights;
        store(scores + at, weights);
    }
    softmax->exp_sum[query] = exp_sum;
}

INLINE void add_view(const Dense *dense, const View *view, int rows, int columns) {
    view->sheet.is_kvarn ? add_tiles(dense, view->sheet, rows) : add_halves(dense, rows, columns);
}

// Adds one page to the softmax of `count` queries, starting at `first`.
static void attend_page(const Queries *queries, Softmax *softmax, int first, int count, int page, const View *keys,
                        const View *values) {
    int start = page * PAGE_TOKENS, tokens = 0;
    for (int query = first; query < first + count; query++)
        tokens = max(tokens, min(PAGE_TOKENS, queries->position[query] + 1 - start));
    if (tokens <= 0) return;
    int dim = queries->op->head_dim, stride = queries->stride;
    _Alignas(64) float scores[DENSE_ROWS][PAGE_TOKENS];
    UNROLL for (int at = 0; at < DENSE_ROWS * PAGE_TOKENS; at += LANES) store((float *)scores + at, splat(0));
    add_view(&(Dense){(float *)scores, PAGE_TOKENS, queries->vectors + first * stride, stride, keys->halves,
                      2 * PAGE_TOKENS, dim, keys->ahead_bytes},
             keys, count, tokens);
    for (int query = 0; query < count; query++) softmax_page(queries, softmax, first + query, scores[query], start);
    add_view(&(Dense){softmax->weighted + first * stride, stride, (float *)scores, PAGE_TOKENS, values->halves,
                      2 * dim, tokens, values->ahead_bytes},
             values, count, dim);
}

// The parts of the context that attention reads apart. Without a tail, MAIN is all of it.
typedef enum { MAIN, SINKS, TAIL } Part;

// Points the queries at the cache that holds a part, and sets the range of it that each one sees, which may be empty.
static void aim(Queries *queries, Part part) {
    const Op *op = queries->op;
    queries->cache = part == MAIN ? cache_of(op) : tail_of(op);
    for (int query = 0; query < queries->count; query++) {
        const Row *row = queries->rows[query];
        int first = max(0, row->position + 1 - op->window_tokens);
        int last = op->sees_ahead ? row->last_position : row->position;
        if (op->tail_tokens) {
            int starts[] = {0, SINK_TOKENS, max((row->position - op->tail_tokens) & -op->page_tokens, SINK_TOKENS)};
            first = max(first, starts[part == SINKS ? 0 : part == MAIN ? 1 : 2]);
            if (part != TAIL) last = min(last, starts[part == SINKS ? 1 : 2] - 1);
        }
        queries->first_position[query] = first, queries->position[query] = last;
        if (part == TAIL) continue;  // It follows SINKS, which has the same vectors.
        float *vector = queries->vectors + query * queries->stride;
        for (int at = 0; at < op->head_dim; at++) vector[at] = op->scalar * queries->inputs[query][at];
        rotate_head(queries->cache, true, vector);
    }
}

// Returns the first page in which `row` sees a tree node that lies away from its position, or INT32_MAX if there is none.
INLINE int first_moved_page(const Step *step, const Row *row) {
    int page = INT32_MAX;
    for (; row->slot != row->position; row = &step->rows[row->parent]) {
        page = row->position / PAGE_TOKENS;
        if (row->parent < 0) break;
    }
    return page;
}

// Returns the end of the branch that starts at query `from`: the queries, up to `to`, each of whose rows is the last
// one's or its child. The last row's view of a page serves them all, since the others see less of it.
INLINE int branch_end(const Queries *queries, int from, int to) {
    for (const Row *const *rows = queries->rows; ++from < to;)
        if (rows[from] != rows[from - 1] && rows[from]->parent != rows[from - 1] - queries->step->rows) break;
    return from;
}

// Adds to the softmax the pages that the queries see and whose number is `split` modulo `splits`, a power of two. A
// sequence's queries share one reading of each page, except that a tree's branches read the tree's own pages apart.
static void attend_pages(const Queries *queries, int split, int splits, Softmax *softmax) {
    _Alignas(64) uint16_t spare[2][PAGE_TOKENS * MAX_HEAD_DIM];
    for (int from = 0, to = 0; from < queries->count; from = to) {
        int first_page = INT32_MAX, last_page = 0, moved_page = INT32_MAX;
        for (; to < queries->count && queries->rows[to]->first_page == queries->rows[from]->first_page; to++) {
            first_page = min(first_page, queries->first_position[to] / PAGE_TOKENS);
            last_page = max(last_page, queries->position[to] / PAGE_TOKENS);
            moved_page = min(moved_page, first_moved_page(queries->step, queries->rows[to]));
        }
        for (int page = first_page + ((split - first_page) & (splits - 1)); page <= last_page; page += splits) {
            int next_page = page + splits <= last_page ? page + splits : min(first_page + split + 1, last_page);
            for (int first = from, end; first < to; first = end) {
                end = page < moved_page ? to : branch_end(queries, first, to);
                View values = view_page(queries, queries->rows[end - 1], page, next_page, false, spare[0]);
                View keys = view_page(queries, queries->rows[end - 1], page, next_page, true, spare[1]);
                for (int query = first; query < end; query += DENSE_ROWS) {
                    attend_page(queries, softmax, query, min(DENSE_ROWS, end - query), page, &keys, &values);
                    keys.ahead_bytes = values.ahead_bytes = 0;
                }
            }
        }
    }
}

// Computes one split of the main cache, at which the queries must be aimed. Split number SPLITS is the tail instead.
static void attend_split(Queries *queries, int split, Softmax *softmax) {
    memset(softmax->weighted, 0, queries->count * queries->stride * sizeof(float));
    for (int query = 0; query < queries->count; query++)
        softmax->exp_sum[query] = splat(0), softmax->top_score[query] = -INFINITY;
    if (split < SPLITS) return attend_pages(queries, split, SPLITS, softmax);
    for (Part part = SINKS; part <= TAIL; part++) aim(queries, part), attend_pages(queries, 0, 1, softmax);
}

// Merges one split's result into `merged`. A split in which the query saw no key changes nothing.
static void merge(Partial *merged, const float *weighted, float top_score, float exp_sum, int dim) {
    if (exp_sum == 0) return;
    float top = top_score > merged->top_score ? top_score : merged->top_score;
    Floats kept = exponential(splat(merged->top_score - top)), added = exponential(splat(top_score - top));
    for (int at = 0; at < dim; at += LANES)
        store(merged->weighted + at, fused(load(weighted + at), added, load(merged->weighted + at) * kept));
    merged->exp_sum = exp_sum * added[0] + merged->exp_sum * kept[0];
    merged->top_score = top;
}

INLINE void clear(Partial *partials, int stride) {
    memset(partials->weighted, 0, stride * sizeof(float));
    partials->top_score = -INFINITY, partials->exp_sum = 0;
}

// Merges the tail's result, which has no rotation, into that of the main cache.
static void merge_tail(const Op *op, Partial *merged, const float *weighted, float top_score, float exp_sum, int dim) {
    rotate_head(cache_of(op), false, merged->weighted);
    merge(merged, weighted, top_score, exp_sum, dim);
}

static void write_output(const Queries *queries, int query, const Partial *merged) {
    const Op *op = queries->op;
    const float *sinks = resolve(queries->step, op->weight);
    float sunk = sinks ? exponential(splat(sinks[queries->heads[query]] - merged->top_score))[0] : 0;
    float inverse = 1 / (merged->exp_sum + sunk), *out = queries->outs[query];
    for (int at = 0; at < op->head_dim; at++) out[at] = merged->weighted[at] * inverse;
    if (!op->tail_tokens) rotate_head(cache_of(op), false, out);
}

// Computes and merges all the splits on this thread.
static void attend_serial(Queries *queries, int splits) {
    int stride = queries->stride;
    Softmax softmax;
    Partial merged[ITEM_QUERIES];
    for (int query = 0; query < queries->count; query++) clear(&merged[query], stride);
    for (int split = 0; split < splits; split++) {
        attend_split(queries, split, &softmax);
        for (int query = 0; query < queries->count; query++)
            merge(&merged[query], softmax.weighted + query * stride, softmax.top_score[query],
                 sum_of_lanes(softmax.exp_sum[query]), stride);
    }
    if (queries->op->tail_tokens) {
        attend_split(queries, SPLITS, &softmax);
        for (int query = 0; query < queries->count; query++)
            merge_tail(queries->op, &merged[query], softmax.weighted + query * stride, softmax.top_score[query],
                       sum_of_lanes(softmax.exp_sum[query]), stride);
    }
    for (int query = 0; query < queries->count; query++) write_output(queries, query, &merged[query]);
}

INLINE int all_splits(const Op *op) { return SPLITS + (op->tail_tokens > 0); }

// Computes one split and leaves it in the workspace, where these queries begin at `place`. The thread that finishes the
// last split merges them all.
static void attend_parallel(Queries *queries, int split, int place) {
    int stride = queries->stride;
    Workspace *workspace = queries->step->workspace;
    Softmax softmax;
    attend_split(queries, split, &softmax);
    for (int query = 0; query < queries->count; query++) {
        Partial *part = &workspace->partials[place + query][split];
        memcpy(part->weighted, softmax.weighted + query * stride, stride * sizeof(float));
        part->top_score = softmax.top_score[query], part->exp_sum = sum_of_lanes(softmax.exp_sum[query]);
    }
    if (++workspace->splits_done[place] < all_splits(queries->op)) return;
    workspace->splits_done[place] = 0;
    for (int query = 0; query < queries->count; query++) {
        Partial merged, *parts = workspace->partials[place + query], *tail = parts + SPLITS;
        clear(&merged, stride);
        for (Partial *part = parts; part < parts + SPLITS; part++)
            merge(&merged, part->weighted, part->top_score, part->exp_sum, stride);
        if (queries->op->tail_tokens)
            merge_tail(queries->op, &merged, tail->weighted, tail->top_score, tail->exp_sum, stride);
        write_output(queries, query, &merged);
    }
}

INLINE int queries_per_kv_head(const Op *op) { return op->out_width / op->head_dim / op->kv_heads; }

INLINE int busy_splits(const Step *step) {
    int last_position = 0;
    for (int run = 0; run < step->run_count; run++)
        last_position = max(last_position, step->runs[run].last_position);
    return min(SPLITS, last_position / PAGE_TOKENS + 1);
}

INLINE int items_per_tile(const Op *op, const Step *step) {
    bool few = step->row_count * (op->out_width / op->head_dim) <= SPLIT_QUERIES;
    return few && busy_splits(step) == SPLITS ? all_splits(op) : 1;
}

static int attend_items(const Op *op, const Step *step) {
    return op->kv_heads * ceil_div(step->row_count * queries_per_kv_head(op), ITEM_QUERIES) * items_per_tile(op, step);
}

static void attend(const Op *op, const Step *step, int item) {
    int dim = op->head_dim, sharing = queries_per_kv_head(op), all_queries = step->row_count * sharing;
    int parts = items_per_tile(op, step), tiles = ceil_div(all_queries, ITEM_QUERIES), tile = item / parts;
    int first = (tiles - 1 - tile % tiles) * ITEM_QUERIES;  // Later rows have more work, so they start first.

    Queries queries;
    queries.op = op, queries.step = step, queries.kv_head = tile / tiles;
    queries.count = min(ITEM_QUERIES, all_queries - first), queries.stride = ceil_div(dim, 64) * 64;
    for (int query = 0; query < queries.count; query++) {
        int index = (first + query) / sharing, head = queries.kv_head * sharing + (first + query) % sharing;
        queries.rows[query] = &step->rows[index], queries.heads[query] = head;
        queries.inputs[query] = row_of(step, op->x, op->out_width, index) + head * dim;
        queries.outs[query] = row_of(step, op->out, op->out_width, index) + head * dim;
    }
    aim(&queries, MAIN);
    if (parts == 1)
        attend_serial(&queries, busy_splits(step));
    else
        attend_parallel(&queries, item % parts, queries.kv_head * all_queries + first);
}
