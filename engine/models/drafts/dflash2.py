"""Defines what DFlash 2 adds to DFlash: convolutions around each sublayer, and a selector among the candidates."""

from dataclasses import dataclass, replace
from typing import Self

from engine.models.layers import Linear, Sublayer
from engine.models.layout import ModelLayout
from engine.programs.builder import Builder
from engine.programs.dflash_ops import MAX_SELECTOR_CANDIDATES, ConvolveBlock, EmbedCandidates, ScorePairs
from engine.programs.operands import Matrix, Rows, Vector


@dataclass(frozen=True)
class Convolved:
    """A sublayer whose input and output each go through a short causal convolution over the rows of the block.

    Each convolution's weights are `base` plus a projection of the row's input, which a group of channels shares.
    """

    inner: Sublayer
    projection: Linear
    base: Vector
    taps: int
    group_width: int

    @classmethod
    def take(cls, layout: ModelLayout, name: str, inner: Sublayer) -> Self:
        width, taps, group_width = map(layout.size, ("embedding_length", "conv_kernel_size", "conv_group_size"))
        layout.require(width % group_width == 0, f"conv_group_size is {group_width}, which does not divide {width}")
        projection = Linear.take(layout, f"{name}_proj", 2 * taps * width // group_width, width)
        return cls(inner, projection, layout.vector(f"{name}_base.weight", 2, taps, width), taps, group_width)

    def __call__(self, step: Builder, x: Rows, add_to: Rows | None = None) -> Rows:
        deltas = self.projection(step, x)

        def convolve(side: int, y: Rows, add_to: Rows | None = None) -> Rows:
            out = add_to or replace(y)
            return step.record(
                ConvolveBlock(y, deltas, self.base, side, self.taps, self.group_width, bool(add_to), out)
            )

        return convolve(1, self.inner(step, convolve(0, x)), add_to)


@dataclass(frozen=True)
class Selector:
    """Rescores each row's `count` likeliest tokens by how well they follow the token before them.

    That token is itself a candidate of the row before. So every pair is scored, and the host can then follow any path
    through the block without another pass.
    """

    count: int
    gate: Linear
    predecessors: Matrix
    successors: Matrix

    @classmethod
    def take(cls, layout: ModelLayout, vocabulary: int, logits_width: int) -> Self:
        """Claim the selector's tensors. `logits_width` is less than `vocabulary` if the draft's own is reduced."""
        rank, count = layout.size("selector_rank"), layout.size("selector_top_k")
        limit = min(MAX_SELECTOR_CANDIDATES, logits_width)
        layout.require(count <= limit, f"selector_top_k is {count}, over the limit of {limit}")
        gate = Linear.take(layout, "selector_hidden", rank, layout.size("embedding_length"))
        tables = (layout.matrix(f"selector_{name}.weight", vocabulary, rank) for name in ("predecessor", "successor"))
        return cls(count, gate, *tables)

    def __call__(self, step: Builder, state: Rows, candidates: Rows) -> Rows:
        """Record the probabilities of each row's `candidates` after each of the previous row's, as in ScorePairs.

        `state` is the hidden states after the final norm.
        """
        gate = self.gate(step, state)
        predecessors, successors = (
            step.record(EmbedCandidates(table, candidates, of_parent, replace(gate, width=self.count * gate.width)))
            for table, of_parent in ((self.predecessors, True), (self.successors, False))
        )
        out = replace(candidates, width=self.count**2)
        return step.record(ScorePairs(candidates, gate, predecessors, successors, out))
