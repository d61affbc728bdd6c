"""Defines Gemma 4: dense, with experts beside each MLP, or (E2B and E4B) with an embedding for each layer.

Its layers without a window have heads of 512. In E2B and E4B, the last layers read the KV cache of earlier ones.
"""

import math
from dataclasses import dataclass
from typing import Self

from engine.models.attention import Attention, AttentionConfig, window_sizes
from engine.models.decoder import Decoder, Embedding, OutputHead, each_layer
from engine.models.experts import RoutedExperts, expert_counts
from engine.models.layers import GatedMLP, Linear, PostNormed, RMSNorm, epsilon_of, head_dim_of
from engine.models.layout import ModelLayout, Role
from engine.models.rope import Pairing, RotaryEmbedding
from engine.programs.activations import GELU
from engine.programs.builder import Builder
from engine.programs.operands import Matrix, PagedKV, Rows, Vector


@dataclass(frozen=True)
class PerLayerEmbedding(Embedding):
    """The token embedding of E2B and E4B, which also gives each layer a short vector for each token."""

    per_layer: tuple[Matrix, Linear, RMSNorm] | None = None  # A table, and a projection of the embedding with its norm.

    def __call__(self, step: Builder) -> Rows:
        assert self.per_layer is not None
        table, projection, norm = self.per_layer
        looked_up = step.once(PerLayerEmbedding, lambda: step.embed(table))
        x = super().__call__(step)
        projected = norm.by_groups(step, step.scale(projection(step, x), x.width**-0.5))
        step.scale(looked_up, math.sqrt(norm.weight.length / 2))
        step.scale(projected, math.sqrt(1 / 2), add_to=looked_up)
        return x


@dataclass(frozen=True)
class PerLayerInput:
    """Adds a layer's part of the per-layer embedding to the stream, through a gate that the stream controls."""

    columns: Vector
    gate: Linear
    output: Linear
    norm: RMSNorm

    @classmethod
    def take(cls, layout: ModelLayout, layer: int, own_width: int) -> Self:
        block, width = f"blk.{layer}", layout.size("embedding_length")
        gate = Linear.take(layout, f"{block}.inp_gate", own_width, width)
        return cls(
            layout.columns(range(layer * own_width, (layer + 1) * own_width)),
            gate,
            Linear.take(layout, f"{block}.proj", width, own_width),
            RMSNorm.take(layout, f"{block}.post_norm"),
        )

    def __call__(self, step: Builder, x: Rows) -> None:
        own = step.gather(step.shared(PerLayerEmbedding), self.columns)
        self.norm.by_groups(step, self.output(step, step.glu(self.gate(step, x), own, GELU)), add_to=x)


@dataclass(frozen=True)
class ExpertBranch:
    """The experts that run beside a layer's MLP. The two branches and the router each have their own input norm."""

    dense_norm: RMSNorm
    router_norm: RMSNorm
    router: Linear
    used: int
    input_norm: RMSNorm
    output_norm: RMSNorm
    routed: RoutedExperts

    @classmethod
    def take(cls, layout: ModelLayout, layer: int) -> Self:
        block, width, (count, used) = f"blk.{layer}", layout.size("embedding_length"), expert_counts(layout)
        return cls(
            RMSNorm.take(layout, f"{block}.post_ffw_norm_1"),
            RMSNorm(layout.vector(f"{block}.ffn_gate_inp.scale", width), epsilon_of(layout)),
            Linear.take(layout, f"{block}.ffn_gate_inp", count, width),
            used,
            RMSNorm.take(layout, f"{block}.pre_ffw_norm_2"),
            RMSNorm.take(layout, f"{block}.post_ffw_norm_2"),
            RoutedExperts.take(layout, layer, GELU),
        )

    def __call__(self, step: Builder, x: Rows, dense: Rows) -> Rows:
        """Record the sum of the two branches, given the stream x and the MLP's output `dense`."""
        total = self.dense_norm.by_groups(step, dense)
        scores = step.scale(self.router(step, self.router_norm(step, x)), x.width**-0.5)
        mixed = self.routed(step, self.input_norm(step, x), step.route(scores, self.used))
        return self.output_norm.by_groups(step, mixed, add_to=total)


@dataclass(frozen=True)
class GemmaLayer:
    attention_norm: RMSNorm
    attention: PostNormed
    mlp_norm: RMSNorm
    mlp: GatedMLP
    post_mlp_norm: RMSNorm
    per_layer_input: PerLayerInput | None
    output_scale: Vector | None
    experts: ExpertBranch | None

    @classmethod
    def take(cls, layout: ModelLayout, index: int, attention: Attention, per_layer_width: int = 0) -> Self:
        """Claim the rest of a layer whose attention has been claimed."""
        block = f"blk.{index}"
        return cls(
            RMSNorm.take(layout, f"{block}.attn_norm"),
            PostNormed(attention, RMSNorm.take(layout, f"{block}.post_attention_norm")),
            RMSNorm.take(layout, f"{block}.ffn_norm"),
            GatedMLP.take(layout, index, GELU),
            RMSNorm.take(layout, f"{block}.post_ffw_norm"),
            PerLayerInput.take(layout, index, per_layer_width) if per_layer_width else None,
            layout.optional_vector(f"{block}.layer_output_scale.weight", 1),
            ExpertBranch.take(layout, index) if layout.has(f"{block}.ffn_gate_inp.weight") else None,
        )

    def __call__(self, step: Builder, x: Rows) -> None:
        self.attention(step, self.attention_norm(step, x), add_to=x)
        y = self.mlp(step, self.mlp_norm(step, x))
        self.post_mlp_norm.by_groups(step, self.experts(step, x, y) if self.experts else y, add_to=x)
        if self.per_layer_input:
            self.per_layer_input(step, x)
        if self.output_scale:
            step.scale(x, weight=self.output_scale)


def take_ropes(layout: ModelLayout) -> list[tuple[int, RotaryEmbedding]]:
    """Return the head size and the rope of the layers without a window, and then those of the layers with one."""
    full_dim, window_dim = head_dim_of(layout), head_dim_of(layout, "attention.key_length_swa")
    layout.require(layout.has("rope_freqs.weight"), "tensor rope_freqs.weight is missing")  # It stops most pairs.
    full_rope = RotaryEmbedding.take(layout, full_dim, Pairing.HALVES)
    window_rope = RotaryEmbedding.unscaled(layout, window_dim, Pairing.HALVES)
    return [(full_dim, full_rope), (window_dim, window_rope)]


def gemma4(layout: ModelLayout) -> Decoder:
    depth, window_of = layout.size("block_count"), window_sizes(layout, period=6)
    per_layer_width = layout.file.integer("gemma4.embedding_length_per_layer_input", 0)
    first_shared_layer = depth - layout.file.integer("gemma4.attention.shared_kv_layers", 0)
    embedding = _embedding(layout, per_layer_width)
    (full_dim, full_rope), (window_dim, window_rope) = take_ropes(layout)
    last_kv: dict[int, PagedKV] = {}  # By window.

    def take_layer(index: int) -> GemmaLayer:
        block, window_tokens, shared_kv = f"blk.{index}", window_of(index), None
        if index >= first_shared_layer:
            layout.require(window_tokens in last_kv, f"{block} has no earlier layer whose KV cache it could share")
            shared_kv = last_kv[window_tokens]
            _ignore_keys_and_values(layout, index, shared_kv)
        config = AttentionConfig(
            *((window_dim, window_rope) if window_tokens else (full_dim, full_rope)),
            scale=1.0,
            window_tokens=window_tokens,
            norms_heads=True,
            norms_values=True,
            keys_as_values=layout.has(f"{block}.attn_k.weight") and not layout.has(f"{block}.attn_v.weight"),
        )
        attention = Attention.take(layout, index, config, shared_kv)
        last_kv[window_tokens] = attention.kv
        return GemmaLayer.take(layout, index, attention, per_layer_width)

    layers = list(map(take_layer, each_layer(layout)))
    head = OutputHead.take(layout, embedding, cap=layout.optional_number("final_logit_softcapping"))
    return Decoder(embedding, [full_rope, window_rope], layers, head, stateless_layers=len(layers[first_shared_layer:]))


def _ignore_keys_and_values(layout: ModelLayout, layer: int, kv: PagedKV) -> None:
    """Skip the unused weights that older files have on a layer that shares the cache `kv`, fused or not."""
    block, heads = f"blk.{layer}", layout.layer_size("attention.head_count", layer)
    heads_of = {"attn_q": heads, "attn_k": kv.heads, "attn_v": kv.heads}
    rows_of = {f"{block}.{name}.weight": count * kv.head_dim for name, count in heads_of.items()}
    layout.unfuse(f"{block}.attn_qkv.weight", rows_of, layout.size("embedding_length"))
    layout.ignore(rf"blk\.{layer}\.attn_(k|v|k_norm)\.")


def _embedding(layout: ModelLayout, per_layer_width: int) -> Embedding:
    width = layout.size("embedding_length")
    if not per_layer_width:
        return Embedding.take(layout, scale=math.sqrt(width))
    all_width = layout.size("block_count") * per_layer_width
    layout.next_group(Role.EMBEDDING)
    table = layout.matrix("per_layer_token_embd.weight", None, all_width)
    usual = Embedding.take(layout, scale=math.sqrt(width))
    layout.require(table.rows == usual.table.rows, "its two tables of embeddings have different numbers of tokens")
    projection = Linear.take(layout, "per_layer_model_proj", all_width, width)
    norm = RMSNorm.take(layout, "per_layer_proj_norm", per_layer_width)
    return PerLayerEmbedding(usual.table, usual.scale, rotation=usual.rotation, per_layer=(table, projection, norm))
