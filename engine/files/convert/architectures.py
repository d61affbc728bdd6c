"""What a checkpoint of each architecture holds, and what GGUF calls it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from engine.files.convert.checkpoint import CONFIG, read_json, reading
from engine.files.convert.config import Config, Identity
from engine.files.convert.rope import Rope, convert_rope
from engine.files.defects import Defect, quoted

MAX_HEAD_WIDTH = 1 << 16  # Far beyond any model's. Arrays are sized by it before the weights can confirm it.


@dataclass(frozen=True)
class Part:
    """A weight, with a bias if the checkpoint has one. Names lack their `.weight` or `.bias`."""

    source: str
    target: str
    axes: tuple[str, ...]  # Keys of Model.sizes.
    paired: bool = False  # Rope pairs a head's rows (i, i + D/2) in the checkpoint, but (2i, 2i + 1) in GGUF.


@dataclass(frozen=True)
class Architecture:
    gguf_name: str
    layer: tuple[Part, ...]


EMBEDDINGS = Part("model.embed_tokens", "token_embd", ("vocab", "width"))
OUTPUT_NORM = Part("model.norm", "output_norm", ("width",))
OUTPUT = Part("lm_head", "output", ("vocab", "width"))

# By the model_type of config.json.
ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        (
            Part("input_layernorm", "attn_norm", ("width",)),
            Part("self_attn.q_proj", "attn_q", ("queries", "width"), paired=True),
            Part("self_attn.k_proj", "attn_k", ("keys", "width"), paired=True),
            Part("self_attn.v_proj", "attn_v", ("keys", "width")),
            Part("self_attn.o_proj", "attn_output", ("width", "queries")),
            Part("post_attention_layernorm", "ffn_norm", ("width",)),
            Part("mlp.gate_proj", "ffn_gate", ("ffn", "width")),
            Part("mlp.up_proj", "ffn_up", ("ffn", "width")),
            Part("mlp.down_proj", "ffn_down", ("width", "ffn")),
        ),
    ),
}


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    config: Config
    rope: Rope

    def parts(self) -> Iterator[Part]:
        yield EMBEDDINGS
        for index in range(self.config.num_hidden_layers):
            for part in self.architecture.layer:
                yield replace(part, source=f"model.layers.{index}.{part.source}", target=f"blk.{index}.{part.target}")
        yield OUTPUT_NORM
        if not self.config.tie_word_embeddings:
            yield OUTPUT

    @property
    def sizes(self) -> Mapping[str, int]:
        config = self.config
        return {
            "vocab": config.vocab_size,
            "width": config.hidden_size,
            "ffn": config.intermediate_size,
            "queries": config.num_attention_heads * config.head_width,
            "keys": config.kv_heads * config.head_width,
        }

    @property
    def metadata(self) -> dict[str, object]:
        config = self.config
        settings = {
            "vocab_size": config.vocab_size,
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_width,
            "attention.value_length": config.head_width,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            **self.rope.metadata,
        }
        return {f"{self.architecture.gguf_name}.{key}": value for key, value in settings.items()}


def describe_model(folder: Path) -> Model:
    """Read config.json, and refuse a model that GGUF would not describe faithfully."""
    identity = read_json(folder, CONFIG, Identity)
    if identity.model_type not in ARCHITECTURES:
        raise Defect(
            f"a checkpoint of architecture {quoted(identity.model_type)} cannot be converted "
            f"(supported: {', '.join(ARCHITECTURES)})"
        )
    if identity.quantization_config:
        raise Defect("this checkpoint is already quantised and cannot be converted; use the original, or a GGUF file")
    config = read_json(folder, CONFIG, Config)
    with reading(CONFIG):
        if config.hidden_act != "silu":
            raise Defect(f"hidden_act is {quoted(config.hidden_act)}, but GGUF implies 'silu'")
        if config.head_width not in range(2, MAX_HEAD_WIDTH, 2):
            raise Defect(f"heads of {config.head_width} values are not supported")
        return Model(ARCHITECTURES[identity.model_type], config, convert_rope(config))
