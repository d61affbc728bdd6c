"""Defines the operations that every backend implements. Each writes only its `out`, unless it says otherwise.

No row's result depends on which other rows share the step: see the numerics contract in docs/architecture.md.
"""

from dataclasses import dataclass
from enum import IntEnum

from engine.programs.activations import SILU, Activation, Ungated
from engine.programs.deepseek_ops import DeepSeekOp
from engine.programs.dflash_ops import DFlashOp
from engine.programs.operands import Matrix, Paged, PagedKV, Recurrent, Rows, Vector

SECOND_TEXT = 1 << 30  # Added to a row's token if it is in the second text of a pair, for which BERT has a token type.


class Lookup(IntEnum):
    """What selects the row of an embedding table. The values match the kernels' own enums."""

    TOKEN = 0
    POSITION = 1
    TOKEN_TYPE = 2  # 1 if the token is marked with SECOND_TEXT, and otherwise 0.
    CANDIDATE, PARENTS_CANDIDATE = 3, 4  # These are for EmbedCandidates only.


@dataclass(frozen=True)
class Embed:
    """Look up each row's token, position or token type in an embedding table: out = table[index].

    A position or type past the table's end gets its last row.
    """

    table: Matrix
    out: Rows
    lookup: Lookup = Lookup.TOKEN


@dataclass(frozen=True)
class InsertImages:
    """Copy from x to `out` the rows that the batch marks as an image's. The host writes only those rows of x."""

    x: Rows
    out: Rows


@dataclass(frozen=True)
class Angles:
    """Compute rope's cosines and sines for each row's position.

    With a = position · frequencies / divisors, the first half of `out` is magnitude · cos a, and the second half is
    magnitude · sin a. With a `temperature`, both are also multiplied by
    1 + temperature · ln(1 + position // temperature_tokens), which sharpens attention as the context grows.

    The position in a is moved by the row's `rope_shift`. In interleaved M-RoPE, an image's token also adds its row in
    the image for the first `row_pairs` of the pairs 1, 4, 7, ..., and its column for `column_pairs` of 2, 5, 8, ...
    """

    frequencies: Vector
    divisors: Vector | None
    magnitude: float
    out: Rows
    temperature: float = 0.0
    temperature_tokens: int = 1
    row_pairs: int = 0
    column_pairs: int = 0


@dataclass(frozen=True)
class Norm:
    """Apply RMSNorm: out = weight · x / sqrt(mean(x²) + epsilon)."""

    x: Rows
    weight: Vector
    epsilon: float
    out: Rows


@dataclass(frozen=True)
class LayerNorm:
    """Apply LayerNorm: out = weight · (x - mean(x)) / sqrt(variance(x) + epsilon) + bias. `out` may be x."""

    x: Rows
    weight: Vector
    bias: Vector | None
    epsilon: float
    out: Rows


@dataclass(frozen=True)
class NormGroups:
    """Apply RMSNorm to each run of `group_width` values of x, and write that to `out` or, with `accumulate`, add it.

    A group may be a head or the whole row. All groups share the weight, if there is one. `out` may be x.
    """

    x: Rows
    weight: Vector | None
    epsilon: float
    group_width: int
    accumulate: bool
    out: Rows


@dataclass(frozen=True)
class Scale:
    """Compute out = factor · weight · x + bias or, with `accumulate`, add that to `out`, which may be x.

    `weight` has a single value, and counts as 1 if it is absent.
    """

    x: Rows
    factor: float
    weight: Vector | None
    accumulate: bool
    out: Rows
    bias: Vector | None = None


@dataclass(frozen=True)
class Hadamard:
    """Rotate each run of `block_width` values: out = H (signs · x) or, if `is_inverse`, out = signs · (H x).

    H[i, j] is (-1)^popcount(i & j) / sqrt(block_width), and is its own inverse. `signs` is as long as a row.
    """

    x: Rows
    signs: Vector
    block_width: int
    is_inverse: bool
    out: Rows


@dataclass(frozen=True)
class SoftCap:
    """Bound logits smoothly, in place: out = cap · tanh(out / cap)."""

    cap: float
    out: Rows


@dataclass(frozen=True)
class Clamp:
    """Bound each value: out = min(max(x, low), high). `out` may be x."""

    x: Rows
    low: float
    high: float
    out: Rows


@dataclass(frozen=True)
class Gather:
    """Pick columns of x: out[i] = x[columns[i]] + bias[i]. `columns` is a constant, and holds whole numbers."""

    x: Rows
    columns: Vector
    bias: Vector | None
    out: Rows


@dataclass(frozen=True)
class Quantise:
    """Quantise x to integers, with one scale for each block of 32 values.

    A block's largest magnitude becomes 127, or 127 × 256 if `out` has 16 bits a value. Ties round to even.
    """

    x: Rows
    out: Rows


@dataclass(frozen=True)
class MatMul:
    """Compute out = weight x + bias or, with `accumulate`, add that to `out`.

    x is quantised if and only if the weight is.
    """

    weight: Matrix
    x: Rows
    bias: Vector | None
    accumulate: bool
    out: Rows


@dataclass(frozen=True)
class MaskedMatMul:
    """Compute logits, out = weight x + bias, for the tokens that each output row's mask allows, and -inf for the rest.

    The masks are those of the batch's sampling rows. Weights are not read for a panel of 32 tokens that no row allows.
    x is quantised, to 8 bits, if and only if the weight is.
    """

    weight: Matrix
    x: Rows
    bias: Vector | None
    out: Rows


@dataclass(frozen=True)
class Rope:
    """Apply rope in place, rotating the adjacent pairs (2i, 2i + 1) at the start of each head of `out`."""

    angles: Rows
    head_dim: int
    out: Rows


@dataclass(frozen=True)
class StoreKV:
    """Write each row's keys and values to its place in its sequence's KV pages, rounded and clamped to their types."""

    keys: Rows
    values: Rows
    out: PagedKV


@dataclass(frozen=True)
class CodeTiles:
    """Quantise to KVarN, from its f16 tail, each tile of 128 slots of which the step has written the last.

    A tile that ends in rejected draft tokens is read by nobody, and is coded again when its last slot is rewritten.
    """

    out: PagedKV


@dataclass(frozen=True)
class Attend:
    """Compute causal attention over the KV cache: out = softmax(scale · q·k) v.

    A row attends to itself, to the rows before it on its path in the step, and to the tokens that its sequence held
    before the step. `kv.kv_config` may limit it to a window of the latest of these positions or, with `sees_ahead`, let
    it attend to its sequence's later rows too. `sinks` has one more logit for each query head, which joins the softmax
    unscaled and has no value.

    If `kv` has a tail, a row reads from that the first 128 positions, and those from `KVConfig.tail_start` on.
    """

    queries: Rows
    kv: PagedKV
    scale: float
    out: Rows
    sinks: Vector | None = None


@dataclass(frozen=True)
class SwiGLU:
    """Apply SwiGLU in place: out = silu(out) · up.

    If `share` is given, the result is also multiplied by sigmoid(share). It has one value for each row, and gates a
    shared expert.
    """

    up: Rows
    out: Rows
    share: Rows | None = None


@dataclass(frozen=True)
class GLU:
    """Apply a gated activation other than plain SwiGLU, in place. `out` holds the gate."""

    up: Rows
    activation: Activation
    out: Rows


@dataclass(frozen=True)
class Activate:
    """Apply an activation without a gate, in place."""

    function: Ungated
    out: Rows


@dataclass(frozen=True)
class Select:
    """Copy the rows of x that need logits to `out`."""

    x: Rows
    out: Rows


@dataclass(frozen=True)
class Sample:
    """Sample one token from each row of logits into `out`, with that row's sampling settings from the batch.

    The token's log-probability is written too, if the settings ask for it. `work` is scratch that is overwritten.
    """

    logits: Rows
    work: Rows
    out: Rows


@dataclass(frozen=True)
class TopK:
    """Find the most likely tokens in each row of logits, with their probabilities.

    They are listed best first, and a tie goes to the lower token id.
    """

    logits: Rows
    out: Rows


@dataclass(frozen=True)
class NormRope:
    """Apply RMSNorm, if there is a weight, and then NeoX-style rope to each head of x.

    Rope rotates the pairs (i, i + angles.width / 2). If the heads of x are longer than `head_dim`, only the start of
    each is used. Otherwise x and `out` are the same scratch.
    """

    x: Rows
    weight: Vector | None
    epsilon: float
    angles: Rows
    head_dim: int
    out: Rows


@dataclass(frozen=True)
class GateHeads:
    """Gate attention's output in place: multiply each head of `out` by the sigmoid of its gate.

    The heads of x are twice `head_dim` long, and the gate is the second half.
    """

    x: Rows
    head_dim: int
    out: Rows


@dataclass(frozen=True)
class GatedNorm:
    """Apply a gated RMSNorm in place to each head: out = Norm(out) · silu(gates). A head is as long as the weight."""

    gates: Rows
    weight: Vector
    epsilon: float
    out: Rows


@dataclass(frozen=True)
class Convolve:
    """Apply a causal depthwise convolution along each sequence, followed by silu.

    The last column of `taps` multiplies the row itself, and the earlier ones multiply the tokens before it on its path.
    `history` holds the inputs from before this step. It is updated only if the batch says to advance the sequence's
    recurrent state, which a step that verifies draft tokens does not.
    """

    x: Rows
    taps: Matrix
    history: Recurrent
    out: Rows


@dataclass(frozen=True)
class DeltaRule:
    """Run the gated delta rule, which is the recurrence of a Gated DeltaNet layer.

    Each head has a state matrix M in `memory`. For each of a sequence's rows that the batch selects, in order:

        M ← exp(rate · softplus(alpha)) M,   M ← M + sigmoid(beta) k (v - Mᵀk)ᵀ,   out = Mᵀq / sqrt(head_dim)

    Each path through a tree of draft tokens starts from the stored M, which is updated only if the batch says to
    advance the sequence's recurrent state. x holds the heads of q, then k, then v. Head j uses the q and k of head
    j % key_heads, normalised to unit length. If `is_grouped`, consecutive heads share a key head instead.
    """

    x: Rows
    betas: Rows
    alphas: Rows
    rates: Vector
    head_dim: int
    memory: Recurrent
    out: Rows
    is_grouped: bool = False

    @property
    def key_heads(self) -> int:
        return (self.x.width - self.out.width) // (2 * self.head_dim)


@dataclass(frozen=True)
class Route:
    """Choose each row's highest-scoring experts, and weight them by the softmax of the chosen scores.

    They are listed best first, and a tie goes to the lower index.
    """

    scores: Rows
    out: Rows


@dataclass(frozen=True)
class Dispatch:
    """Copy each row of x once for each expert that it chose, and write the order of the copies to `plan`.

    The CPU and CUDA both sort the copies by expert, and keep an expert's in the order of their rows. But each has its
    own plan and its own layout for quantised copies, so those cannot move to another device.

    On the host, `first_cached_group` makes the products that follow skip the experts in a card's cache, and leave their
    rows unwritten. Expert e is cached if the group of weights `first_cached_group + e` has an address.
    """

    x: Rows
    choices: Rows
    experts: int
    plan: Rows
    out: Rows
    first_cached_group: int | None = None


@dataclass(frozen=True)
class ExpertProduct:
    """Multiply each row of x by its expert's matrix W: y = scale · W x + bias, with that expert's scale and bias.

    `out` is y or, if there is a `gate`, the gated `activation` with y as its up projection.

    x has a copy of each row for each expert that it chose, in the order that `plan` describes. Each expert owns an
    equal share of the rows of `weight`, and W starts at `first_row` of that share. The result is quantised if `out` has
    the BLOCKS format.

    With quantised weights, a card and a CPU with FMA that works beside it give the same bits, here and in Mix.

    On a card, `is_cached` means that expert e's share of each weight lies in a group of its own, e after the weight's.
    The rows of an expert whose group has no address are left as they are.
    """

    weight: Matrix
    experts: int
    first_row: int
    x: Rows
    gate: Rows | None
    plan: Rows
    out: Rows
    activation: Activation = SILU
    bias: Vector | None = None
    scales: Vector | None = None
    is_cached: bool = False


@dataclass(frozen=True)
class Mix:
    """Sum the weighted outputs of each row's chosen experts, starting with the best expert's.

    The sum starts from `out` with `accumulate`, and otherwise from zero.
    """

    x: Rows
    choices: Rows
    plan: Rows
    out: Rows
    accumulate: bool = True


Op = (
    (Embed | Angles | Norm | Quantise | MatMul | Rope | StoreKV | Attend | SwiGLU | Select | Sample | TopK)
    | (NormRope | GateHeads | GatedNorm | Convolve | DeltaRule | CodeTiles)
    | (NormGroups | Scale | SoftCap | Gather | GLU | Hadamard)
    | (LayerNorm | Activate | MaskedMatMul)
    | (Route | Dispatch | ExpertProduct | Mix)
    | (InsertImages | Clamp)
    | DeepSeekOp
    | DFlashOp
)


def scratch_of(op: Op) -> list[Rows]:
    """Return the operation's scratch operands, both inputs and outputs."""
    return [operand for operand in vars(op).values() if isinstance(operand, Rows)]


def writes_state(op: Op) -> bool:
    """Whether the operation writes KV or recurrent state. Any that has a recurrent operand may advance it."""
    return isinstance(op.out, Paged) or any(isinstance(operand, Recurrent) for operand in vars(op).values())
