"""The layers that architectures share. Each holds its weights and its mathematics; the step is an argument."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from engine.models.parts import Parts
from engine.models.rope import Rope
from engine.programs.builder import Builder
from engine.programs.operands import Matrix, PagedKV, Rows, Vector


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Vector | None = None

    @classmethod
    def take(cls, parts: Parts, name: str, rows: int, columns: int) -> Self:
        return cls(parts.matrix(f"{name}.weight", rows, columns), parts.optional_vector(f"{name}.bias", rows))

    def __call__(self, step: Builder, x: Rows, add_to: Rows | None = None) -> Rows:
        return step.product(self.weight, x, self.bias, add_to)


@dataclass(frozen=True)
class RMSNorm:
    weight: Vector
    epsilon: float

    @classmethod
    def take(cls, parts: Parts, name: str, width: int) -> Self:
        return cls(parts.vector(f"{name}.weight", width), parts.number("attention.layer_norm_rms_epsilon"))

    def __call__(self, step: Builder, x: Rows) -> Rows:
        return step.norm(x, self.weight, self.epsilon)


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    kv: PagedKV

    @classmethod
    def take(cls, parts: Parts, block: str, width: int, heads: int, kv_heads: int, head_dim: int) -> Self:
        return cls(
            Linear.take(parts, f"{block}.attn_q", heads * head_dim, width),
            Linear.take(parts, f"{block}.attn_k", kv_heads * head_dim, width),
            Linear.take(parts, f"{block}.attn_v", kv_heads * head_dim, width),
            Linear.take(parts, f"{block}.attn_output", width, heads * head_dim),
            parts.paged_kv(kv_heads, head_dim),
        )

    def __call__(self, step: Builder, x: Rows, angles: Rows, add_to: Rows) -> None:
        queries, keys, values = self.query(step, x), self.key(step, x), self.value(step, x)
        step.rotate(queries, angles, self.kv.head_dim)
        step.rotate(keys, angles, self.kv.head_dim)
        self.output(step, step.attend(queries, keys, values, self.kv, scale=self.kv.head_dim**-0.5), add_to)


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear

    @classmethod
    def take(cls, parts: Parts, block: str, width: int, hidden_width: int) -> Self:
        return cls(
            Linear.take(parts, f"{block}.ffn_gate", hidden_width, width),
            Linear.take(parts, f"{block}.ffn_up", hidden_width, width),
            Linear.take(parts, f"{block}.ffn_down", width, hidden_width),
        )

    def __call__(self, step: Builder, x: Rows, add_to: Rows) -> None:
        self.down(step, step.gate(self.gate(step, x), self.up(step, x)), add_to)


@dataclass(frozen=True)
class Layer:
    mixer_norm: RMSNorm
    mixer: Attention
    mlp_norm: RMSNorm
    mlp: GatedMLP

    def __call__(self, step: Builder, x: Rows, angles: Rows) -> None:
        """Update the residual stream x in place."""
        self.mixer(step, self.mixer_norm(step, x), angles, add_to=x)
        self.mlp(step, self.mlp_norm(step, x), add_to=x)


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    rope: Rope
    layers: Sequence[Layer]
    output_norm: RMSNorm
    output: Linear

    def hidden(self, step: Builder) -> Rows:
        x, angles = step.embed(self.embedding), self.rope(step)
        for layer in self.layers:
            layer(step, x, angles)
        return x

    def logits(self, step: Builder, x: Rows) -> Rows:
        # With one term, this one rounding would be a third of the whole model's.
        return step.product(self.output.weight, self.output_norm(step, x), self.output.bias, terms=2)
