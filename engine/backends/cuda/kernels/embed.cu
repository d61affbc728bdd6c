// Looks up out = table[token, position, token type or candidate], in the panels that a tied head uses too.
//   Shapes:  table [vocabulary, width] in panels; out f32, with x_width embeddings a row if it has candidates.
//   Work:    a block for each embedding. A thread decodes a word of the token and its three neighbours, and keeps one.
//   Limit:   latency. It is one small launch a step.
//   Checked: against ops.Embed and EmbedCandidates in the oracle.
enum Lookup { TOKEN, POSITION, TOKEN_TYPE, CANDIDATE, PARENTS_CANDIDATE };  // This mirrors programs/ops.py,
constexpr int SECOND_TEXT = 1 << 30;                                        // and so does this.

// Returns the row of the table to look up. `kept_entries` is the number of its rows.
DEV int table_row(const Op& op, const Row& row) {
    if (op.variant == TOKEN) return row.token & ~SECOND_TEXT;
    return min(op.variant == POSITION ? row.position : row.token / SECOND_TEXT, op.kept_entries - 1);
}

// Returns the token that EmbedCandidates looks up for one place in an output row.
DEV int candidate_token(const Op& op, const Step* step, int output, int place) {
    if (op.variant == PARENTS_CANDIDATE) {
        int row = step->sampling_rows[output].row, parent = step->rows[row].parent;
        if (!output || step->sampling_rows[--output].row != parent) return step->rows[parent < 0 ? row : parent].token;
    }
    return resolve<Candidate>(step, op.x)[output * op.x_width + place].token;
}

template <class Type> KERNEL(256) embed(Op op, const Step* step) {
    if ((int)blockIdx.x >= live_rows(op, step)) return;
    int token = op.variant < CANDIDATE ? table_row(op, step->rows[blockIdx.x])
                                       : candidate_token(op, step, blockIdx.x, blockIdx.y);
    int row = token % PANEL_ROWS, width = op.out_width / gridDim.y;
    const u8* table = resolve<u8>(step, op.weight);
    float* out = row_of(step, op.out, width, blockIdx.x * gridDim.y + blockIdx.y);
    if constexpr (Type::GROUPS == 0) {
        for (int column = threadIdx.x; column < width; column += blockDim.x) {
            float values[4];
            load_floats<Type>({block_bytes<Type>(table, width, token / PANEL_ROWS, column), row}, values);
            out[column] = select4(values, row % 4);
        }
    } else {
        for (int word = threadIdx.x; word < width / 4; word += blockDim.x) {
            Block block = {block_bytes<Type>(table, width, token / PANEL_ROWS, word / 8 / Type::GROUPS), row, word % 4};
            int group = word / 8 % Type::GROUPS, half = word / 4 % 2;
            u32 q = select4(Type::weights(block, group, half).of_row, row % 4);
            Scales scales = Type::scales(block, group);
            bool second = Type::SCALE_PER_HALF && half;
            float scale = second ? scales.scale[1] : scales.scale[0];
            float offset = second ? scales.second_offset : scales.offset;
            UNROLL for (int at = 0; at < 4; at++) out[4 * word + at] = scale * (signed char)(q >> 8 * at) + offset;
        }
    }
}
