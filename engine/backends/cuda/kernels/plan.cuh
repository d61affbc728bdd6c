// How rows lie between dispatch and mix: one for each choice, sorted by expert. One expert's rows are cut into tiles,
// and each tile lies as the x of a small product would.
constexpr int EXPERT_TILE_ROWS = 16;

struct alignas(8) Choice {
    int expert;
    float weight;
};

// Two tables side by side: where each choice's row is once sorted, and the tiles. Those left over have a count of 0.
struct alignas(16) Plan {
    int place;
    int expert, first, count;
};
