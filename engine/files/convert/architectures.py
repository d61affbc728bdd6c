"""Lists the architectures whose checkpoints can be converted, each with its layers' tensors and its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from engine.files.convert import families, gemma, parts
from engine.files.convert.config import Dense, Experts, PlainExperts
from engine.files.convert.parts import EXPERTS, LLAMA_ATTENTION, MLP, NORMED_ATTENTION, Parts, stream_norms
from engine.files.convert.transforms import Transform, add_one, unchanged

USUAL_NORMS = stream_norms(input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")


@dataclass(frozen=True)
class Architecture:
    """The rules for converting one architecture's checkpoints to GGUF.

    It lists the tensors of a layer, the classes that read config.json, and the defaults for fields that it omits.
    """

    gguf_name: str
    attention: Parts
    feed_forward: Parts
    delta_net: Parts = ()
    norms: Parts = USUAL_NORMS
    output_norm: Transform = unchanged
    family: type[families.Family] = families.Family
    mlp_settings: type[Dense | Experts] = Dense
    # The defaults in transformers that differ from those in Config.
    defaults: Mapping[str, object] = field(default_factory=dict)

    @property
    def takes_mxfp4(self) -> bool:
        return any(part.mxfp4_rows for part in self.feed_forward)


_BIASED_ATTENTION = (parts.Q, parts.K, parts.V, parts.OUT)
_POST_ATTENTION = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}

_QWEN = {"max_position_embeddings": 32768}
_LONG = {"max_position_embeddings": 131072}
_MISTRAL = _LONG | {"num_key_value_heads": 8}
_EPSILON = {"rms_norm_eps": 1e-5}
# The text_config of a Gemma checkpoint leaves out every field that has its default.
_GEMMA = _LONG | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}

_QWEN35 = Architecture(
    "qwen35",
    parts.GATED_ATTENTION,
    MLP,
    parts.DELTA_NET,
    stream_norms(add_one, **_POST_ATTENTION),
    add_one,
    families.Qwen35,
    defaults=_QWEN | {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
)
_QWEN35_MOE = replace(_QWEN35, gguf_name="qwen35moe", feed_forward=EXPERTS + parts.SHARED_EXPERT, mlp_settings=Experts)
_GEMMA4 = Architecture(
    "gemma4",
    NORMED_ATTENTION,
    MLP,
    norms=parts.sandwich_norms(unchanged),
    family=gemma.Gemma4,
    defaults=_GEMMA | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512},
)
_GEMMA4_UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
_ASSISTANT = replace(_GEMMA4, gguf_name="gemma4-assistant", family=gemma.Gemma4Assistant)

# Keyed by the model_type in config.json, without any `_text` suffix.
ARCHITECTURES = {
    "llama": Architecture("llama", LLAMA_ATTENTION, MLP),
    "mistral": Architecture(
        "llama", LLAMA_ATTENTION, MLP, family=families.Mistral, defaults=_MISTRAL | {"sliding_window": 4096}
    ),
    "mixtral": Architecture(
        "llama",
        LLAMA_ATTENTION,
        EXPERTS,
        family=families.Mistral,
        mlp_settings=PlainExperts,
        defaults=_MISTRAL | _EPSILON | {"rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "ministral3": Architecture(
        "mistral3",
        LLAMA_ATTENTION,
        MLP,
        family=families.Ministral3,
        defaults=_MISTRAL | _EPSILON | {"head_dim": 128, "max_position_embeddings": 262144},
    ),
    "smollm3": Architecture(
        "smollm3",
        LLAMA_ATTENTION,
        MLP,
        family=families.SmolLM3,
        defaults=_QWEN | {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True},
    ),
    "granite": Architecture("granite", LLAMA_ATTENTION, MLP, family=families.Granite),
    "phi3": Architecture(
        "phi3",
        parts.FUSED_ATTENTION,
        parts.FUSED_MLP,
        family=families.Phi3,
        defaults=_EPSILON | {"max_position_embeddings": 4096},
    ),
    "gemma3": Architecture(
        "gemma3",
        _BIASED_ATTENTION + parts.head_norms(add_one),
        MLP,
        norms=parts.sandwich_norms(add_one),
        output_norm=add_one,
        family=gemma.Gemma3,
        defaults=_GEMMA | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096, "rope_theta": 1e6},
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": replace(_GEMMA4, defaults={**_GEMMA4.defaults, **_GEMMA4_UNIFIED}),
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": replace(_ASSISTANT, defaults={**_GEMMA4.defaults, **_GEMMA4_UNIFIED}),
    "gpt_oss": Architecture(
        "gpt-oss",
        (*_BIASED_ATTENTION, parts.SINKS),
        parts.GPT_OSS_EXPERTS,
        norms=stream_norms(unchanged, **_POST_ATTENTION),
        family=families.GptOss,
        mlp_settings=PlainExperts,
        defaults=_MISTRAL
        | _EPSILON
        | {"head_dim": 64, "rope_theta": 150000.0, "sliding_window": 128, "num_experts_per_tok": 4},
    ),
    "muse_glimmer": Architecture(
        "muse-glimmer",
        (*LLAMA_ATTENTION, parts.OUTPUT_GATE),
        MLP,
        norms=parts.sandwich_norms(add_one),
        family=families.MuseGlimmer,
        defaults=_LONG | _EPSILON | {"num_key_value_heads": 2, "head_dim": 128, "sliding_window": 2048},
    ),
    "qwen2": Architecture("qwen2", _BIASED_ATTENTION, MLP, defaults=_QWEN),
    "qwen3": Architecture("qwen3", NORMED_ATTENTION, MLP, defaults=_QWEN | {"head_dim": 128}),
    "qwen3_moe": Architecture("qwen3moe", NORMED_ATTENTION, EXPERTS, mlp_settings=Experts, defaults=_QWEN),
    "qwen3_next": replace(
        _QWEN35_MOE, gguf_name="qwen3next", delta_net=parts.GROUPED_DELTA_NET, family=families.Qwen3Next
    ),
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": _QWEN35_MOE,
}
