// out = table[token, position, token type or candidate], from the same panels that a tied output head multiplies by.
//   Shapes:  table [vocabulary, width] in panels; out f32, with x_width embeddings a row if it has candidates.
//   Work:    an item is a row. It decodes a whole vector of neighbouring tokens, and keeps one lane.
//   Limit:   a panel is read for each row, which is negligible beside a layer.
//   Checked: against ops.Embed and EmbedCandidates in the oracle.
#pragma once

#include "grid_decoders.h"

// These two mirror programs/ops.py.
typedef enum { TOKEN, POSITION, TOKEN_TYPE, CANDIDATE, PARENTS_CANDIDATE } Lookup;
enum { SECOND_TEXT = 1 << 30 };

// Returns the row of the table to look up. `kept_entries` is the number of its rows.
INLINE int table_row(const Op *op, const Row *row) {
    if (op->variant == TOKEN) return row->token & ~SECOND_TEXT;
    return min(op->variant == POSITION ? row->position : row->token / SECOND_TEXT, op->kept_entries - 1);
}

// Returns the token that EmbedCandidates looks up for one place in an output row.
INLINE int candidate_token(const Op *op, const Step *step, int output, int place) {
    if (op->variant == PARENTS_CANDIDATE) {
        int row = step->sampling_rows[output].row, parent = step->rows[row].parent;
        if (!output || step->sampling_rows[--output].row != parent) return step->rows[parent < 0 ? row : parent].token;
    }
    return ((const Candidate *)resolve(step, op->x))[output * op->x_width + place].token;
}

INLINE Block first_block(Format format, const uint8_t *table, int token, int columns) {
    return (Block){table + token / PANEL_ROWS * panel_bytes(format, columns), token % PANEL_ROWS / LANES * LANES};
}

static void embed_floats(Format format, FloatDecoder decode, const uint8_t *table, int token, float *out, int width) {
    Block block = first_block(format, table, token, width);
    for (int column = 0; column < width; column++, block.panel_block += format.block_bytes * PANEL_ROWS)
        out[column] = decode(block)[token % LANES];
}

static void embed_blocks(Format format, Decoder decode, const uint8_t *table, int token, float *out, int width) {
    Block block = first_block(format, table, token, width);
    int lane = token % LANES;
    for (int column = 0; column < width; column += format.block_weights) {
        for (int index = 0; index < format.block_weights / BLOCK_VALUES; index++) {
            Group group = decode(block, index);
            uint32_t words[8];
            UNROLL for (int word = 0; word < 8; word++) words[word] = group.q[word][lane];
            UNROLL for (int at = 0; at < BLOCK_VALUES; at += LANES, out += LANES) {
                int run = format.scale_per_half ? at / 16 : 0;
                Floats q = TO(Floats, (Ints)load_bytes((const uint8_t *)words + at) - format.zero);
                store(out, group.scale[run][lane] * q + group.offset[run][lane]);
            }
        }
        block.panel_block += format.block_bytes * PANEL_ROWS;
    }
}

static void embed_token(const Op *op, const uint8_t *table, int token, float *out, int width) {
#define EMBED_FLOATS(name, id, ...) \
    case id: embed_floats((Format){__VA_ARGS__}, decode_##name, table, token, out, width); break;
#define EMBED_BLOCKS(name, id, ...) \
    case id: embed_blocks((Format){__VA_ARGS__}, decode_##name, table, token, out, width); break;
    switch (op->type) { FLOAT_TYPES(EMBED_FLOATS) QUANTISED_TYPES(EMBED_BLOCKS) }
}

static void embed(const Op *op, const Step *step, int row) {
    int places = max(op->x_width, 1), width = op->out_width / places;
    for (int place = 0; place < places; place++) {
        int token = op->variant < CANDIDATE ? table_row(op, &step->rows[row]) : candidate_token(op, step, row, place);
        embed_token(op, resolve(step, op->weight), token, row_of(step, op->out, width, row * places + place), width);
    }
}
