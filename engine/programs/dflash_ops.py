"""Defines the operations that only block drafts need: DFlash 2's convolution and selector, and a reduced vocabulary.

A row of `candidates` is a result of TopK: tokens with their probabilities.
"""

from dataclasses import dataclass

from engine.programs.operands import Matrix, Rows, Vector

MAX_SELECTOR_CANDIDATES = 32  # On CUDA, one warp takes the softmax of a row's candidates.


@dataclass(frozen=True)
class ConvolveBlock:
    """Apply a causal depthwise convolution over a sequence's rows in this step, with weights that depend on the row.

        out[t, c] = Σ_k (base[side, k, c] + deltas[t, side, k, c // group_width]) · x[t - k, c],   for k < taps

    Row t - k is the row's k-th ancestor, and counts as zero if it is not in the step. `base` and `deltas` hold two sets
    of weights, of which `side` picks one. With `accumulate`, the result is added to `out`, which is never x.
    """

    x: Rows
    deltas: Rows
    base: Vector
    side: int
    taps: int
    group_width: int
    accumulate: bool
    out: Rows


@dataclass(frozen=True)
class MapTokens:
    """Copy `candidates` to `out`, replacing each token t with table[t]. The table holds whole numbers."""

    candidates: Rows
    table: Vector
    out: Rows


@dataclass(frozen=True)
class EmbedCandidates:
    """Look up each of an output row's candidates in an embedding table, and put the results side by side in `out`.

    With `of_parent`, the tokens are instead those that may come before the row's own. If the previous output row is the
    row's parent, they are its candidates. Otherwise each is the parent's input token, or the row's if it has none.
    """

    table: Matrix
    candidates: Rows
    of_parent: bool
    out: Rows


@dataclass(frozen=True)
class ScorePairs:
    """Compute the probability of each of a row's candidates t after each token a that may come before it.

        out[a, t] = softmax over t of (ln probability[t] + Σ_r predecessors[a, r] · gate[r] · successors[t, r])

    `predecessors` and `successors` come from EmbedCandidates. Each entry of `out` also has the token of t.
    """

    candidates: Rows
    gate: Rows
    predecessors: Rows
    successors: Rows
    out: Rows


DFlashOp = ConvolveBlock | MapTokens | EmbedCandidates | ScorePairs
