"""Defines the fields of config.json for Gemma 3 and 4, and the tensors by which Gemma 4's layers differ."""

import re
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from engine.files.convert.config import MAX_HEAD_WIDTH, Positive, Size, require_implied
from engine.files.convert.families import Windowed, require_unscaled
from engine.files.convert.parts import Part, Parts, stream_norms
from engine.files.convert.rope import Count, Rope
from engine.files.defects import Defect

LAYERS_OF_27B = 62  # Readers of GGUF know Gemma 3 27B by this, and give it another scale for its softmax.
NEVER_TURNS = 1e30  # A divisor of a rope frequency.

_named = partial(Part, has_no_suffix=True)
LAYER_SCALE = _named("layer_scalar", "layer_output_scale.weight", ("scalar",))
EXPERTS = (
    Part("router.proj", "ffn_gate_inp", ("experts", "width"), keeps_f32=True),
    _named("router.scale", "ffn_gate_inp.scale", ("width",)),
    _named("router.per_expert_scale", "ffn_down_exps.scale", ("experts",)),
    _named("experts.gate_up_proj", "ffn_gate_up_exps.weight", ("experts", "two_expert_ffns", "width")),
    _named("experts.down_proj", "ffn_down_exps.weight", ("experts", "width", "expert_ffn")),
    *stream_norms(
        pre_feedforward_layernorm_2="pre_ffw_norm_2",
        post_feedforward_layernorm_1="post_ffw_norm_1",
        post_feedforward_layernorm_2="post_ffw_norm_2",
    ),
)
PER_LAYER_EMBEDDING = (
    Part("model.embed_tokens_per_layer", "per_layer_token_embd", ("vocab", "all_layer_inputs")),
    Part("model.per_layer_model_projection", "per_layer_model_proj", ("all_layer_inputs", "width")),
    Part("model.per_layer_projection_norm", "per_layer_proj_norm", ("layer_input",)),
)
PER_LAYER_INPUT = (
    Part("per_layer_input_gate", "inp_gate", ("layer_input", "width")),
    Part("per_layer_projection", "proj", ("width", "layer_input")),
    *stream_norms(post_per_layer_input_norm="post_norm"),
)
ASSISTANT_PROJECTIONS = (
    Part("pre_projection", "nextn.pre_projection", ("width", "two_target_widths")),
    Part("post_projection", "nextn.post_projection", ("target_width", "width")),
)
KV_TENSOR = re.compile(r"model\.layers\.([0-9]{1,9})\.self_attn\.(k_proj|v_proj|k_norm)\.weight")


class _Ropes(msgspec.Struct, forbid_unknown_fields=True):
    full_attention: dict[str, Any] | None = None
    sliding_attention: dict[str, Any] | None = None


class Gemma(Windowed):
    hidden_activation: str = "gelu_pytorch_tanh"
    final_logit_softcapping: Positive | None = None

    def check_activation(self) -> None:
        require_implied("hidden_activation", self.hidden_activation, "gelu_pytorch_tanh")

    def metadata(self) -> dict[str, object]:
        return super().metadata() | {"final_logit_softcapping": self.final_logit_softcapping or 0.0}

    def _window_base(self, given: dict[str, Any]) -> object:
        return require_unscaled(self._rope_of(given)).metadata["rope.freq_base"]


class Gemma3(Gemma):
    sliding_window_pattern: Size = 6
    rope_local_base_freq: Positive = 10000.0
    query_pre_attn_scalar: Positive = 256.0
    attn_logit_softcapping: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_27b = self.num_hidden_layers == LAYERS_OF_27B
        implied = self.hidden_size // self.num_attention_heads if is_27b else self.head_width
        require_implied("query_pre_attn_scalar", self.query_pre_attn_scalar, implied)
        require_implied("attn_logit_softcapping", self.attn_logit_softcapping, None)

    def rope(self) -> Rope:
        ropes = msgspec.convert(self.rope_parameters or {}, _Ropes)
        full = self._rope_of((ropes.full_attention or {}) | (self.rope_scaling or {}))
        if full.divisors is not None or "rope.scaling.attn_factor" in full.metadata:
            raise Defect("llama3 rope scaling, or an attention_factor, cannot be stored in GGUF for Gemma")
        base = self._window_base({"rope_theta": self.rope_local_base_freq} | (ropes.sliding_attention or {}))
        return Rope(full.metadata | {"rope.freq_base_swa": base})

    def _is_usually_windowed(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class _ProportionalRope(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: str
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0


class Gemma4(Gemma):
    """`head_dim` and `num_key_value_heads` are those of the layers with a window."""

    intermediate_size: Size = 9216
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _Heads] | None = None  # By layer. Newer checkpoints have it in place of the two above.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # On the layers that share a KV cache.
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.enable_moe_block and not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise Defect("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        self._check_shared_caches()
        if self._full_heads()[0] not in range(2, MAX_HEAD_WIDTH, 2):
            raise Defect(f"heads of {self._full_heads()[0]} values are not supported")

    def is_windowed(self, layer: int) -> bool:
        return layer != self.num_hidden_layers - 1 and super().is_windowed(layer)  # As transformers insists.

    def sizes(self) -> dict[str, int]:
        head, kv_heads = self._full_heads()
        layer_input, expert_ffn = self.hidden_size_per_layer_input or 0, self.moe_intermediate_size or 0
        return super().sizes() | {
            "scalar": 1,
            "full_head": head,
            "full_queries": self.num_attention_heads * head,
            "full_keys": kv_heads * head,
            "layer_input": layer_input,
            "all_layer_inputs": self.num_hidden_layers * layer_input,
            "experts": self.num_experts or 0,
            "expert_ffn": expert_ffn,
            "two_expert_ffns": 2 * expert_ffn,
        }

    def metadata(self) -> dict[str, object]:
        (head, kv_heads), layers = self._full_heads(), range(self.num_hidden_layers)
        keys = super().metadata() | {
            "attention.head_count_kv": [self.kv_heads if self.is_windowed(layer) else kv_heads for layer in layers],
            "attention.shared_kv_layers": self.num_kv_shared_layers,
            "embedding_length_per_layer_input": self.hidden_size_per_layer_input or 0,
            "feed_forward_length": [self.intermediate_size * (1 + self._is_wide(layer)) for layer in layers],
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: head, f"{key}_swa": self.head_width}
        if self.enable_moe_block:
            keys |= {"expert_count": self.num_experts, "expert_used_count": self.top_k_experts}
            keys["expert_feed_forward_length"] = self.moe_intermediate_size
        return keys

    def rope(self) -> Rope:
        usual = {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_theta": 1e4},
        }
        ropes, head = msgspec.convert(self._given_rope() or usual, _Ropes), self._full_heads()[0]
        full = msgspec.convert(ropes.full_attention, _ProportionalRope)
        require_implied("the rope_type of full_attention", full.rope_type, "proportional")
        turns = np.arange(head // 2) < int(full.partial_rotary_factor * head // 2)
        return Rope(
            {"rope.freq_base": full.rope_theta, "rope.freq_base_swa": self._window_base(ropes.sliding_attention or {})},
            np.where(turns, 1, NEVER_TURNS).astype(np.float32),
        )

    def more_parts(self) -> Parts:
        return PER_LAYER_EMBEDDING if self.hidden_size_per_layer_input else ()

    def layer_parts(self, usual: Parts, layer: int) -> Parts:
        absent = ["attn_k", "attn_v", "attn_k_norm"] if layer >= self._first_shared_layer else []
        axes = {"ffn": "two_ffns"} if self._is_wide(layer) else {}
        if not self.is_windowed(layer):
            axes |= {axis: f"full_{axis}" for axis in ("head", "queries", "keys")}
            absent += ["attn_v"] if self.attention_k_eq_v else []
        kept = [part for part in usual if part.target not in absent]
        return (
            *(replace(part, axes=tuple(axes.get(axis, axis) for axis in part.axes)) for part in kept),
            LAYER_SCALE,
            *(EXPERTS if self.enable_moe_block else ()),
            *(PER_LAYER_INPUT if self.hidden_size_per_layer_input else ()),
        )

    def is_unused(self, name: str) -> bool:
        found = KV_TENSOR.fullmatch(name)
        return found is not None and self._first_shared_layer <= int(found[1]) < self.num_hidden_layers

    def _check_shared_caches(self) -> None:
        owners = self.windowed_layers()[: max(self._first_shared_layer, 0)]
        if self.num_kv_shared_layers and owners[-2:] != [True, False]:
            raise Defect("GGUF implies that the last two layers with a KV cache are one with a window and one without")

    @property
    def _first_shared_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _is_wide(self, layer: int) -> bool:
        return self.use_double_wide_mlp and layer >= self._first_shared_layer

    def _is_usually_windowed(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def _full_heads(self) -> tuple[int, int]:
        """Return the head size and the number of KV heads of the layers without a window."""
        if self.per_layer_config is None:
            return self.global_head_dim, (self.attention_k_eq_v and self.num_global_key_value_heads) or self.kv_heads
        by_layer = {key.lstrip("0") or "0": heads for key, heads in self.per_layer_config.items()}
        kinds = {(True, self.head_width, self.kv_heads)}
        for layer in range(self.num_hidden_layers):
            own = by_layer.get(str(layer), _Heads())
            kinds.add(
                (self.is_windowed(layer), own.head_dim or self.head_width, own.num_key_value_heads or self.kv_heads)
            )
        if len(kinds) != 2:
            raise Defect("per_layer_config gives layers of one kind different heads, which GGUF cannot describe")
        return min(kinds)[1:]


class Gemma4Assistant(Gemma4):
    """A draft for Gemma 4, all of whose layers read the target's KV cache."""

    backbone_hidden_size: Size = 1536

    def __post_init__(self) -> None:
        self.num_kv_shared_layers = self.num_kv_shared_layers or self.num_hidden_layers
        super().__post_init__()

    def sizes(self) -> dict[str, int]:
        width = self.backbone_hidden_size
        return super().sizes() | {"target_width": width, "two_target_widths": 2 * width}

    def metadata(self) -> dict[str, object]:
        own = {"embedding_length_out": self.backbone_hidden_size, "nextn_predict_layers": self.num_hidden_layers}
        return super().metadata() | own

    def more_parts(self) -> Parts:
        return ASSISTANT_PROJECTIONS

    def is_unused(self, name: str) -> bool:
        return name.startswith("masked_embedding.") or super().is_unused(name)

    def _check_shared_caches(self) -> None:
        require_implied("num_kv_shared_layers", self.num_kv_shared_layers, self.num_hidden_layers)
