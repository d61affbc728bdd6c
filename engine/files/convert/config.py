"""The parts of config.json that a conversion reads, with transformers' defaults."""

from typing import Annotated, Any

import msgspec

Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]


class Identity(msgspec.Struct):
    """Read first, since another architecture's file need not have the fields of Config."""

    model_type: str
    quantization_config: dict[str, Any] | None = None


class Config(msgspec.Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # Transformers 5 gathers all the rope settings here.

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads
