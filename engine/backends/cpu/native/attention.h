// Attention over paged f16 keys and values, and the store that fills the pages.
//   Shapes:  queries and out [rows, heads * head_dim] f32. In a page, each KV head has its values [token][dimension],
//            then its keys [dimension][token]: a lane owns one key's score, then one dimension of the output. Reads of
//            values run past a ragged head into the keys, in lanes that are dropped. No scratch.
//   Work:    an item is one KV head by up to 32 of the queries that share it. They take a page at a time, with a
//            running softmax, so the cuts are at absolute positions. A hidden key adds exactly zero. A tree node's
//            ancestors are first copied to where a chain would have had them.
//   Limit:   memory bandwidth when decoding, the multiplier in prefill.
//   Checked: against ops.Store and ops.Attend in the oracle.
#pragma once

#include "dense.h"

enum { ITEM_QUERIES = 32 };

// The running softmax of an item's queries.
typedef struct {
    _Alignas(64) float queries[ITEM_QUERIES][MAX_HEAD_DIM];
    _Alignas(64) float mixed[ITEM_QUERIES][MAX_HEAD_DIM];
    Floats total_odds[ITEM_QUERIES];
    float top_score[ITEM_QUERIES];
    int position[ITEM_QUERIES];
} Softmax;

INLINE uint16_t *head_in_page(const Op *op, const Step *step, const Row *row, int page, int kv_head) {
    return (uint16_t *)(step->pages[row->first_page + page] + op->kv_offset) + 2 * PAGE_TOKENS * op->head_dim * kv_head;
}

static int store_kv_items(const Op *op, const Step *step) { return step->row_count ? op->kv_heads : 0; }

INLINE Halves saturated(const float *source, int count) {
    return narrow(smaller(larger(load_some(source, count, 0), splat(-65504)), splat(65504)));
}

static void store_kv(const Op *op, const Step *step, int kv_head) {
    int dim = op->head_dim;
    for (int index = 0; index < step->row_count; index++) {
        const Row *row = &step->rows[index];
        const float *key = row_of(step, op->x, op->x_width, index) + kv_head * dim;
        const float *value = row_of(step, op->other, op->x_width, index) + kv_head * dim;
        int token = row->slot % PAGE_TOKENS;
        uint16_t *values = head_in_page(op, step, row, row->slot / PAGE_TOKENS, kv_head);
        uint16_t *keys = values + PAGE_TOKENS * dim;
        for (int at = 0; at < dim; at += LANES) {
            Halves key_halves = saturated(key + at, dim - at), value_halves = saturated(value + at, dim - at);
            for (int lane = 0; lane < least(LANES, dim - at); lane++) {
                keys[(at + lane) * PAGE_TOKENS + token] = key_halves[lane];
                values[token * dim + at + lane] = value_halves[lane];
            }
        }
    }
}

// The page as `row` sees it: the page itself, or a copy in `spare` with the row's line of ancestors in order.
static const uint16_t *page_as_seen(const Op *op, const Step *step, const Row *row, int page, int kv_head,
                                    uint16_t *spare) {
    int dim = op->head_dim;
    const uint16_t *seen = head_in_page(op, step, row, page, kv_head);
    for (const Row *node = row; node && node->slot != node->position;
         node = node->parent < 0 ? NULL : &step->rows[node->parent]) {
        if (node->position / PAGE_TOKENS != page) continue;
        if (seen != spare) seen = memcpy(spare, seen, 2 * PAGE_TOKENS * dim * sizeof *spare);
        const uint16_t *home = head_in_page(op, step, row, node->slot / PAGE_TOKENS, kv_head);
        int from = node->slot % PAGE_TOKENS, to = node->position % PAGE_TOKENS;
        for (int at = 0; at < dim; at++) {
            spare[to * dim + at] = home[from * dim + at];
            spare[(dim + at) * PAGE_TOKENS + to] = home[(dim + at) * PAGE_TOKENS + from];
        }
    }
    return seen;
}

// Turn a page's scores into odds, in place, and rescale what the query has gathered if the top score has risen.
INLINE void weigh(Softmax *softmax, int query, float *scores, int visible, int dim) {
    Floats top = splat(softmax->top_score[query]);
    for (int at = 0; at < PAGE_TOKENS; at += LANES) {
        if (visible < PAGE_TOKENS)
            store(scores + at, choose((Ints)lane_numbers() + at < visible, load(scores + at), splat(-INFINITY)));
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
static void attend_page(Softmax *softmax, int first, int count, const uint16_t *values, int page, int dim) {
    int tokens = least(PAGE_TOKENS, softmax->position[first + count - 1] + 1 - page * PAGE_TOKENS);
    if (tokens <= 0) return;
    _Alignas(64) float scores[DENSE_ROWS][PAGE_TOKENS];
    memset(scores, 0, count * sizeof *scores);
    const uint8_t *keys = (const uint8_t *)(values + PAGE_TOKENS * dim);
    add_dense((Dense){scores[0], PAGE_TOKENS, softmax->queries[first], MAX_HEAD_DIM, keys, 2 * PAGE_TOKENS, dim},
              decode_f16, count, tokens, 64);
    for (int at = 0; at < count; at++)
        weigh(softmax, first + at, scores[at], softmax->position[first + at] + 1 - page * PAGE_TOKENS, dim);
    add_dense((Dense){softmax->mixed[first], MAX_HEAD_DIM, scores[0], PAGE_TOKENS, (const uint8_t *)values, 2 * dim,
                      tokens},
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
        memset(softmax.mixed[query], 0, ceil_div(dim, 64) * 64 * sizeof(float));
        softmax.total_odds[query] = splat(0);
        softmax.top_score[query] = -INFINITY;
        softmax.position[query] = rows[query]->position;
    }

    uint16_t spare[2 * PAGE_TOKENS * MAX_HEAD_DIM];
    for (int from = 0, to = 0; from < count; from = to) {
        while (to < count && share_pages(rows[from], rows[to])) to++;
        for (int page = 0; page * PAGE_TOKENS <= softmax.position[to - 1]; page++) {
            const uint16_t *seen = page_as_seen(op, step, rows[from], page, kv_head, spare);
            for (int query = from; query < to; query += DENSE_ROWS)
                attend_page(&softmax, query, least(DENSE_ROWS, to - query), seen, page, dim);
        }
    }

    float *out = resolve(step, op->out);
    for (int query = 0; query < count; query++) {
        float share = 1 / sum_of_lanes(softmax.total_odds[query]);
        for (int at = 0; at < dim; at++) out[offsets[query] + at] = softmax.mixed[query][at] * share;
    }
}
