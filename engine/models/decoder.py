"""Defines a whole decoder-only model: its token embedding, its layers and its output head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from engine.models.layers import Layer, Linear, RMSNorm
from engine.models.layout import ModelLayout, Role
from engine.models.rope import RotaryEmbedding
from engine.models.rotation import Rotation
from engine.programs.builder import Builder
from engine.programs.operands import Matrix, Rows


@dataclass(frozen=True)
class Embedding:
    """The table of token embeddings. A row is multiplied by `scale`, or RMS-normed if there is a `norm_epsilon`."""

    table: Matrix
    scale: float | None = None
    norm_epsilon: float | None = None
    rotation: Rotation | None = None  # The one that the table's rows are stored in.

    @classmethod
    def take(cls, layout: ModelLayout, scale: float | None = None, norm_epsilon: float | None = None) -> Self:
        """Claim the table as a group of weights, and then start the first layer's group.

        What all the layers share, such as rope's frequencies, is claimed next, and so joins that group.
        """
        layout.next_group(Role.EMBEDDING if layout.has("output.weight") else Role.OUTPUT)
        table = layout.matrix("token_embd.weight", None, layout.size("embedding_length"))
        rotation = layout.rotations.take_for_embedding(table.columns)
        layout.next_group(Role.LAYER, 0)
        return cls(table, scale, norm_epsilon, rotation)

    def plain(self, scale: float | None) -> "Embedding":
        """Return an embedding that looks up the same table, and multiplies a row by `scale` with no norm."""
        return Embedding(self.table, scale, rotation=self.rotation)

    def __call__(self, step: Builder) -> Rows:
        x = step.embed(self.table)
        if self.rotation:
            x = self.rotation.undo(step, x)
        if self.norm_epsilon:
            x = step.norm_groups(x, None, self.norm_epsilon, x.width)
        return step.insert_images(step.scale(x, self.scale) if self.scale else x)


@dataclass(frozen=True)
class OutputHead:
    """The final norm and the matmul that gives the logits, which may then be scaled, and bounded by `cap`."""

    norm: RMSNorm
    output: Linear
    scale: float | None = None
    cap: float | None = None

    @classmethod
    def take(
        cls, layout: ModelLayout, embedding: Embedding, scale: float | None = None, cap: float | None = None
    ) -> Self:
        """Claim the head as a group of weights. If the file has no output matrix, the embedding's table serves."""
        layout.next_group(Role.OUTPUT)
        norm, table = RMSNorm.take(layout, "output_norm"), embedding.table
        if layout.has("output.weight"):
            return cls(norm, Linear.take(layout, "output", table.rows, table.columns), scale, cap)
        return cls(norm, Linear(table, rotation=embedding.rotation), scale, cap)

    def __call__(self, step: Builder, x: Rows) -> Rows:
        # The input is quantised in two terms. With one, this matmul would cause a third of the model's rounding error.
        return self.logits(step, self.norm(step, x), terms=2)

    def logits(self, step: Builder, normed: Rows, terms: int = 1, *, is_masked: bool = False) -> Rows:
        """Record the logits of hidden states that are already normed, and are quantised to `terms` bytes a value.

        If `is_masked`, only those that each row's mask in the batch allows are computed, from one byte a value.
        """
        logits = self.output.masked(step, normed) if is_masked else self.output(step, normed, terms=terms)
        if self.scale:
            step.scale(logits, self.scale)
        return step.soft_cap(logits, self.cap) if self.cap else logits


def each_layer(layout: ModelLayout, *, has_mtp: bool = True) -> Iterator[int]:
    """Yield the index of each layer, having started its group of weights. `Embedding.take` starts the first one's.

    Multi-token prediction (MTP) blocks at the end of the file are skipped, unless `has_mtp` says that it has none.
    """
    blocks = layout.size("block_count")
    depth = blocks - layout.file.integer(f"{layout.architecture}.nextn_predict_layers", 0) * has_mtp
    layout.require(0 < depth <= blocks, f"{blocks - depth} of its {blocks} blocks cannot be for drafting (MTP)")
    layout.ignore_blocks(range(depth, blocks))
    for index in range(depth):
        if index:
            layout.next_group(Role.LAYER, index)
        yield index


@dataclass(frozen=True)
class Decoder:
    """A whole model. Its last `stateless_layers` keep no state, so a chunk of prompt without logits can skip them."""

    embedding: Embedding
    ropes: Sequence[RotaryEmbedding]
    layers: Sequence[Layer]
    head: OutputHead
    stateless_layers: int = 0

    def layer_outputs(self, step: Builder) -> Iterator[Rows]:
        """Record the embedding and the layers, and yield the residual stream after each layer.

        The next layer overwrites the stream in place, so record any use of it before resuming the iterator.
        """
        x = self.embedding(step)
        for rope in self.ropes:  # Recorded here, their angles come between no operations that a backend would fuse.
            rope(step)
        for layer in self.layers:
            layer(step, x)
            yield x

    def hidden(self, step: Builder) -> Rows:
        """Record the embedding and all the layers, and return the residual stream before the final norm."""
        *_, x = self.layer_outputs(step)
        return x
