// Attention over the paged keys and values of cache.h.
//   Shapes:  queries and out [rows, heads * head_dim] f32. A lane owns one key's score, then one dimension of the
//            output. Reads of values run past a ragged head into the keys, in lanes that are dropped. No scratch.
//   Work:    an item is one KV head by up to 32 of the queries that share it. They take a page at a time, with a
//            running softmax, so the cuts are at absolute positions. A hidden key adds exactly zero. A tree node's
//            ancestors are first copied to where a chain would have had them.
//   Limit:   memory bandwidth when decoding, the multiplier in prefill.
//   Checked: against ops.Attend in the oracle.
#pragma once

#include "cache.h"
#include "dense.h"

enum { ITEM_QUERIES = 32 };

// The running softmax of an item's queries.
typedef struct {
    _Alignas(64) float queries[ITEM_QUERIES][MAX_HEAD_DIM];
    _Alignas(64) float mixed[ITEM_QUERIES][MAX_HEAD_DIM];
    Floats total_odds[ITEM_QUERIES];
    float top_score[ITEM_QUERIES];
    int first_position[ITEM_QUERIES], position[ITEM_QUERIES];  // What each sees, ends included.
} Softmax;

// A page's keys or values as `row` sees them, in f16 and with its line of ancestors in order. They may be in `spare`.
static const uint16_t *as_seen(const Op *op, const Step *step, const Row *row, int page, int kv_head, bool of_keys,
                               uint16_t *spare) {
    const uint16_t *seen = sheet_as_f16(sheet_of(op, step, row, page, kv_head, of_keys), spare);
    for (const Row *node = row; node && node->slot != node->position;
         node = node->parent < 0 ? NULL : &step->rows[node->parent]) {
        if (node->position / PAGE_TOKENS != page) continue;
        if (seen != spare) seen = memcpy(spare, seen, PAGE_TOKENS * op->head_dim * sizeof *spare);
        Sheet home = sheet_of(op, step, row, node->slot / PAGE_TOKENS, kv_head, of_keys);
        int from = node->slot % PAGE_TOKENS, to = node->position % PAGE_TOKENS;
        for (int at = 0; at < home.dim; at++)
            spare[index_of(home, to, at)] = one_as_f16(home, index_of(home, from, at));
    }
    return seen;
}

// Turn a page's scores into odds, in place, and rescale what the query has gathered if the top score has risen.
// The query sees the page's tokens from `first` to before `end`.
INLINE void weigh(Softmax *softmax, int query, float *scores, int first, int end, int dim) {
    if (first >= PAGE_TOKENS) {  // There is no top score yet to measure from.
        memset(scores, 0, PAGE_TOKENS * sizeof *scores);
        return;
    }
    Floats top = splat(softmax->top_score[query]);
    for (int at = 0; at < PAGE_TOKENS; at += LANES) {
        Ints tokens = (Ints)lane_numbers() + at;
        if (first > 0 || end < PAGE_TOKENS)
            store(scores + at, choose((tokens >= first) & (tokens < end), load(scores + at), splat(-INFINITY)));
        top = larger(load(scores + at), top);
    }
    float top_score = largest_lane(top);
    if (top_score > softmax->top_score[query]) {
        Floats shrink = exponential(splat(softmax->top_score[query] - top_score));
        softmax->top_score[query] = top_score;
        softmax->total_odds[query] *= shrink;
        for (float *mixed = softmax->mixed[query]; mixed < softmax->mixed[query] + dim; mixed += LANES)
            store(mixed, load(mixed) * shrink);
    }
    for (int at = 0; at < PAGE_TOKENS; at += LANES) {
        Floats odds = exponential(load(scores + at) - top_score);
        softmax->total_odds[query] += odds;
        store(scores + at, odds);
    }
}

// `count` queries, from `first`, take in one page. Their positions do not decrease.
static void attend_page(Softmax *softmax, int first, int count, const uint8_t *keys, const uint8_t *values, int page,
                        int dim) {
    int start = page * PAGE_TOKENS, tokens = least(PAGE_TOKENS, softmax->position[first + count - 1] + 1 - start);
    if (tokens <= 0) return;
    _Alignas(64) float scores[DENSE_ROWS][PAGE_TOKENS];
    memset(scores, 0, count * sizeof *scores);
    add_dense((Dense){scores[0], PAGE_TOKENS, softmax->queries[first], MAX_HEAD_DIM, keys, 2 * PAGE_TOKENS, dim},
              decode_f16, count, tokens, 64);
    for (int query = first; query < first + count; query++)
        weigh(softmax, query, scores[query - first], softmax->first_position[query] - start,
              softmax->position[query] + 1 - start, dim);
    add_dense((Dense){softmax->mixed[first], MAX_HEAD_DIM, scores[0], PAGE_TOKENS, values, 2 * dim, tokens},
              decode_f16, count, dim, 64);
}

INLINE int queries_per_kv_head(const Op *op) { return op->out_width / op->head_dim / op->kv_heads; }

// Whether two rows see the same pages, apart from how far.
INLINE bool share_pages(const Row *a, const Row *b) {
    return a == b || (a->first_page == b->first_page && a->slot == a->position && b->slot == b->position);
}

static int attend_items(const Op *op, const Step *step) {
    return op->kv_heads * ceil_div(step->row_count * queries_per_kv_head(op), ITEM_QUERIES);
}

static void attend(const Op *op, const Step *step, int item) {
    int dim = op->head_dim, sharing = queries_per_kv_head(op), all_queries = step->row_count * sharing;
    int tiles = ceil_div(all_queries, ITEM_QUERIES), kv_head = item / tiles;
    int first = (tiles - 1 - item % tiles) * ITEM_QUERIES;  // Later rows see more, so they start first.
    int count = least(ITEM_QUERIES, all_queries - first);

    Softmax softmax;
    const Row *rows[ITEM_QUERIES];
    size_t offsets[ITEM_QUERIES];
    const float *queries = resolve(step, op->x);
    for (int query = 0; query < count; query++) {
        int row = (first + query) / sharing, head = kv_head * sharing + (first + query) % sharing;
        rows[query] = &step->rows[row];
        offsets[query] = (size_t)row * op->out_width + head * dim;
        for (int at = 0; at < dim; at++) softmax.queries[query][at] = op->scalar * queries[offsets[query] + at];
        if (op->key_bits != F16_BITS) rotate_blocks(softmax.queries[query], dim);
        memset(softmax.mixed[query], 0, ceil_div(dim, 64) * 64 * sizeof(float));
        softmax.total_odds[query] = splat(0);
        softmax.top_score[query] = -INFINITY;
        softmax.position[query] = op->sees_ahead ? rows[query]->last_position : rows[query]->position;
        softmax.first_position[query] = greatest(0, rows[query]->position + 1 - op->window_tokens);
    }

    _Alignas(64) uint16_t spare[2][PAGE_TOKENS * MAX_HEAD_DIM];
    for (int from = 0, to = 0; from < count; from = to) {
        while (to < count && share_pages(rows[from], rows[to])) to++;
        int last_page = softmax.position[to - 1] / PAGE_TOKENS;
        for (int page = softmax.first_position[from] / PAGE_TOKENS; page <= last_page; page++) {
            const void *values = as_seen(op, step, rows[from], page, kv_head, false, spare[0]);
            const void *keys = as_seen(op, step, rows[from], page, kv_head, true, spare[1]);
            for (int query = from; query < to; query += DENSE_ROWS)
                attend_page(&softmax, query, least(DENSE_ROWS, to - query), keys, values, page, dim);
        }
    }

    float *out = resolve(step, op->out);
    for (int query = 0; query < count; query++) {
        float share = 1 / sum_of_lanes(softmax.total_odds[query]);
        for (int at = 0; at < dim; at++) out[offsets[query] + at] = softmax.mixed[query][at] * share;
        if (op->value_bits != F16_BITS) rotate_blocks(out + offsets[query], dim);
    }
}
