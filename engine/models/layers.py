"""Defines the layers that architectures share.

A layer's `take` method claims its tensors from a `ModelLayout`. Calling the layer records its operations in `step`.
Where a call has an `add_to` argument, the result is added to those rows in place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, Self

from engine.models.layout import ModelLayout
from engine.models.rotation import Rotation
from engine.programs.activations import SILU, Activation
from engine.programs.builder import Builder
from engine.programs.operands import MAX_HEAD_DIM, Matrix, Rows, Vector


def head_dim_of(layout: ModelLayout, key: str = "attention.key_length") -> int:
    """Return the size of one attention head from the file's metadata, or raise ModelFileError if it is over 512.

    It is bounded here, because rope builds a table of this size before any tensor's shape has confirmed it.
    """
    dim = layout.size(key, layout.size("embedding_length") // layout.layer_size("attention.head_count", 0))
    layout.require(dim <= MAX_HEAD_DIM, f"heads of {dim} values are over the limit of {MAX_HEAD_DIM}")
    return dim


def epsilon_of(layout: ModelLayout) -> float:
    return layout.number("attention.layer_norm_rms_epsilon")


@dataclass(frozen=True)
class Linear:
    """A matmul by a weight matrix, which computes scale · W rotation(x) + bias. All but W are optional.

    `scale` has one value. NVFP4 files have it, because the scales in their blocks have a short range.
    """

    weight: Matrix
    bias: Vector | None = None
    scale: Vector | None = None
    rotation: Rotation | None = None

    @classmethod
    def take(cls, layout: ModelLayout, name: str, rows: int, columns: int) -> Self:
        weight, bias = layout.matrix(f"{name}.weight", rows, columns), layout.optional_vector(f"{name}.bias", rows)
        return cls(weight, bias, layout.optional_vector(f"{name}.scale", 1), layout.rotations.take(weight))

    @classmethod
    def take_siblings(
        cls, layout: ModelLayout, block: str, fused_name: str, rows_of: Mapping[str, int], columns: int
    ) -> list[Self]:
        """Claim the tensors of several projections of one input, whether stored apart or fused as `fused_name`.

        `block` is the prefix of their names, and `columns` is the input's width. `rows_of` maps each projection's name
        to its output width. The result is in the same order.
        """
        rows_of = {f"{block}.{name}": rows for name, rows in rows_of.items()}
        for kind, shape in (("weight", [columns]), ("bias", [])):
            ranges = {f"{name}.{kind}": rows for name, rows in rows_of.items()}
            layout.unfuse(f"{block}.{fused_name}.{kind}", ranges, *shape)
        return [cls.take(layout, name, rows, columns) for name, rows in rows_of.items()]

    def __call__(self, step: Builder, x: Rows, add_to: Rows | None = None, terms: int = 1) -> Rows:
        """Record the result for x. For a quantised weight, the input is quantised to `terms` bytes a value."""
        if self.rotation:
            x = self.rotation(step, x)
        if self.scale:
            return step.scale(step.matmul(self.weight, x, terms=terms), 1.0, self.scale, add_to, self.bias)
        return step.matmul(self.weight, x, self.bias, add_to, terms)

    def masked(self, step: Builder, x: Rows) -> Rows:
        """Record the result for x as logits, which are -inf for the tokens that a row's mask in the batch excludes."""
        if self.rotation:
            x = self.rotation(step, x)
        if self.scale:
            return step.scale(step.masked_matmul(self.weight, x), 1.0, self.scale, bias=self.bias)
        return step.masked_matmul(self.weight, x, self.bias)


@dataclass(frozen=True)
class RMSNorm:
    """Root-mean-square normalisation of each row, followed by a learned scale for each value."""

    weight: Vector
    epsilon: float

    @classmethod
    def take(cls, layout: ModelLayout, name: str, width: int = 0) -> Self:
        """Claim the weight of the norm `name`. Its `width` defaults to that of the residual stream."""
        return cls(layout.vector(f"{name}.weight", width or layout.size("embedding_length")), epsilon_of(layout))

    def __call__(self, step: Builder, x: Rows) -> Rows:
        return step.norm(x, self.weight, self.epsilon)

    def by_groups(self, step: Builder, x: Rows, add_to: Rows | None = None) -> Rows:
        """Record the norm of each run of values in x that is as long as the weight, such as a head or the whole row."""
        return step.norm_groups(x, self.weight, self.epsilon, self.weight.length, add_to)


@dataclass(frozen=True)
class GatedMLP:
    """A gated feed-forward block, which computes down(activation(gate(x), up(x))). The default is SwiGLU."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = SILU

    @classmethod
    def take(
        cls, layout: ModelLayout, layer: int, activation: Activation = SILU, hidden_width: int = 0, suffix: str = ""
    ) -> Self:
        """Build a layer's MLP by claiming its gate, up and down matrices. `suffix` is appended to each one's name.

        `hidden_width` defaults to the file's `feed_forward_length`.
        """
        block, width = f"blk.{layer}", layout.size("embedding_length")
        hidden_width = hidden_width or layout.layer_size("feed_forward_length", layer)
        return cls(
            Linear.take(layout, f"{block}.ffn_gate{suffix}", hidden_width, width),
            Linear.take(layout, f"{block}.ffn_up{suffix}", hidden_width, width),
            Linear.take(layout, f"{block}.ffn_down{suffix}", width, hidden_width),
            activation,
        )

    def __call__(self, step: Builder, x: Rows, add_to: Rows | None = None, share: Rows | None = None) -> Rows:
        """Record the MLP's output for x. With `share`, which needs plain SwiGLU, each row's is times sigmoid(share)."""
        gate, up = self.gate(step, x), self.up(step, x)
        hidden = step.swiglu(gate, up, share) if share else step.glu(gate, up, self.activation)
        return self.down(step, hidden, add_to)


class Sublayer(Protocol):
    """Half of a layer: attention or DeltaNet, which mix information across tokens, or an MLP or mixture of experts."""

    def __call__(self, step: Builder, x: Rows, add_to: Rows | None = None) -> Rows: ...


@dataclass(frozen=True)
class PostNormed:
    """A sublayer whose output goes through an RMS norm before it joins the residual stream, as in Gemma."""

    inner: Sublayer
    norm: RMSNorm

    def __call__(self, step: Builder, x: Rows, add_to: Rows | None = None) -> Rows:
        return self.norm.by_groups(step, self.inner(step, x), add_to)


@dataclass(frozen=True)
class Scaled:
    """A sublayer whose output is multiplied by a constant before it joins the residual stream."""

    inner: Sublayer
    factor: float

    def __call__(self, step: Builder, x: Rows, add_to: Rows | None = None) -> Rows:
        return step.scale(self.inner(step, x), self.factor, add_to=add_to)


class Layer(Protocol):
    """One block of a model. Calling it records operations that update the residual stream x in place."""

    def __call__(self, step: Builder, x: Rows) -> None: ...


@dataclass(frozen=True)
class PreNormLayer:
    """The usual transformer block. Its mixer and then its MLP each read a normed copy of the stream, and add to it."""

    mixer_norm: RMSNorm
    mixer: Sublayer
    mlp_norm: RMSNorm
    mlp: Sublayer

    def __call__(self, step: Builder, x: Rows) -> None:
        self.mixer(step, self.mixer_norm(step, x), add_to=x)
        self.mlp(step, self.mlp_norm(step, x), add_to=x)
