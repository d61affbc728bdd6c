"""The engine's settings. They are parsed once, at start-up, and never change."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.protocol.request import CompressionMode
from engine.units import GIB

CacheTypeName = Literal[
    "f16", "q8_0", "q4_0", "tq3_0", "kvarn2", "kvarn3", "kvarn4", "kvarn5", "kvarn6", "kvarn7", "kvarn8"
]
Pooling = Literal["mean", "cls", "last", "rank"]
AUTO, NGRAM, MTP = DRAFT_WORDS = "auto", "ngram", "mtp"
MOST_DRAFT_TOKENS = 255
USUAL_WIDTH, COPYING_WIDTH = 15, 63  # With the last sampled token, these make 16 and 64 rows.
MAX_TAIL_TOKENS = 2**20
CHUNK_TOKENS = 512
STREAMED_CHUNK_TOKENS = 2048  # A step copies all of the host's experts however few its rows, so it should have many.
ALL_LAYERS = 99  # llama.cpp's users write -ngl 99 to mean all layers, however many there are.


@dataclass(frozen=True)
class MemoryLimit:
    """One `--memory` value: the budget for one device, in bytes (an int) or as a share of its memory (a float)."""

    amount: int | float  # An int is bytes; a float is a share of the device's whole memory, above 0 and up to 1.
    device: str | None = None  # None is the main device.


class TensorOverride(NamedTuple):
    """One `--override-tensor` value: the device for the tensors in whose names a regular expression is found."""

    pattern: str
    device: str  # `cpu` or `cuda:N`.

    def __str__(self) -> str:
        return f"{self.pattern}={self.device.replace(':', '').upper()}"


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The settings that the engine is loaded with. Each field corresponds to the flag of the same name."""

    model: str  # A GGUF file, a safetensors folder or `hf:owner/repo[:QUANT]`.
    alias: str | None = None
    models_dir: str | None = None  # Set only for a model that was found there.
    convert_to: str | None = None  # The weight type that a safetensors checkpoint is stored as.
    pooling: Pooling | None = None  # How an embedding model makes one vector of its tokens. By default, the file says.
    mmproj: str | None = None  # An image encoder, in any form that `model` accepts. By default, the model's own.
    no_mmproj: bool = False
    image_min_tokens: int | None = None  # These two bound an image's tokens. By default, the encoder decides.
    image_max_tokens: int | None = None
    device: str = "auto"  # `auto`, `cpu`, `cuda`, `cuda:N`, or several cards joined by commas.
    memory: tuple[MemoryLimit, ...] = ()  # By default, what is free less a margin.
    threads: int | None = None  # By default, about one for each physical core: see backends/cpu/cores.py.
    max_ctx: int | Literal["fit"] | None = None  # By default, the model's own.
    ubatch_size: int | None = None  # The maximum number of prompt tokens that one step prefills.
    cache_type_k: CacheTypeName = "f16"
    cache_type_v: CacheTypeName = "f16"
    kv_tail_tokens: int | None = None  # How many of the latest tokens a quantised cache keeps in f16 too.
    fa_window: int = 0  # How many of the latest positions attention sees. 0 means all of them.
    rope_scaling: Literal["none", "linear", "yarn"] | None = None  # This and the next five override the file's values.
    rope_scale: float | None = None
    rope_freq_base: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None
    target_gpu: int | None = None  # The only card that the target may use, by its ordinal, as CUDA counts.
    main_gpu: int | None = None  # The card that the target uses first.
    split_mode: Literal["layer", "none", "row", "tensor", "graph"] = "layer"  # All but `none` split by layer.
    tensor_split: tuple[float, ...] = ()  # Each card's share of the layers. By default, for the longest context.
    override_tensor: tuple[TensorOverride, ...] = ()
    fit_ctx: int | None = None  # Tokens that automatic placement must leave room for, even if the model fits whole.
    n_gpu_layers: int | None = None  # How many layers run on cards, counting from the last.
    n_cpu_moe: int | None = None  # The routed experts of the first this many layers stay on the host.
    cpu_moe: bool = False  # The routed experts of all layers stay on the host.
    no_op_offload: bool = False  # The host's experts are never streamed to a card.
    no_expert_cache: bool = False
    draft: str = AUTO  # One of DRAFT_WORDS, or a draft model in any form that `model` accepts.
    no_draft: bool = False
    no_lookup: bool = False  # A draft model runs without the lookup beside it.
    budget: int | None = None  # The most draft tokens in a step. By default USUAL_WIDTH, and COPYING_WIDTH for a copy.
    draft_residency: Literal["auto", "persistent", "request-scoped"] = "auto"
    draft_device: str = "auto"  # `auto` means the target's device.
    draft_gpu: int | None = None
    draft_rope_base: float | None = None  # This and `draft_window` override the values in a block draft's file.
    draft_window: int | None = None
    prefill_drafter: str | None = None  # In any form that `model` accepts. Without it, nothing is compressed.
    prefill_compression: CompressionMode = "auto"
    prefill_threshold: int = 16_384
    prefill_keep_ratio: float = 0.05
    no_prefix_cache: bool = False
    cache_ram: int | float | None = None  # Bytes, or as a float a share of the host's budget. By default, half.
    cache_dir: str | None = None  # Without it, nothing is cached on the disk.
    cache_disk: int = 16 * GIB
    sleep_idle_seconds: float | None = None
    chat_template: str | None = None  # A template's text, or `chatml`.
    chat_template_file: str | None = None
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict, hash=False)
    reasoning: Literal["on", "off", "auto"] = "auto"
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # Tokens. By default, no limit.
    raw_reasoning: bool = False
    max_running: int = 16
    max_queue: int = 256
    request_memory: int | None = None  # Bytes that requests may hold on the host. By default, 40 to 512 MiB.
    queue_timeout: float = 240.0  # Seconds; under the 300 after which common clients give up.

    @property
    def is_optional(self) -> bool:
        """Whether the server starts without this model if it cannot be served, because no one asked for it by name."""
        return self.models_dir is not None

    @property
    def draft_width(self) -> int:
        """The draft width that a request starts with, unless it asks for another."""
        return USUAL_WIDTH if self.budget is None else self.budget

    @property
    def speculates(self) -> bool:
        return self.draft_width > 0 and not self.no_draft

    @property
    def has_draft_model(self) -> bool:
        """Whether a draft model is asked for."""
        return self.speculates and self.draft not in (AUTO, NGRAM)

    @property
    def chooses_draft(self) -> bool:
        """Whether the file's own MTP block may be used unasked. It is not if drafts are meant for another device."""
        return self.speculates and (self.draft, self.draft_device, self.draft_gpu) == (AUTO, "auto", None)

    @property
    def chunk_tokens(self) -> int:
        """The most prompt tokens in a step that does not stream experts."""
        return self.ubatch_size or CHUNK_TOKENS

    @property
    def streamed_chunk_tokens(self) -> int:
        return self.ubatch_size or STREAMED_CHUNK_TOKENS

    @property
    def compresses(self) -> bool:
        return self.prefill_drafter is not None and self.prefill_compression != "off"

    @property
    def asked_context_tokens(self) -> int | None:
        """The context length that the user asked for, if any. A numeric --max-ctx takes priority over --fit-ctx."""
        return self.max_ctx if isinstance(self.max_ctx, int) else self.fit_ctx

    @property
    def listed_cards(self) -> list[str]:
        """The cards that --device names by number, in its order."""
        return list(dict.fromkeys(self.device.split(","))) if self.device.startswith("cuda:") else []

    @property
    def placement_flags(self) -> list[str]:
        """Those of --n-gpu-layers, --n-cpu-moe and --cpu-moe that the user set. Any ends automatic placement."""
        given = {"--n-gpu-layers": self.n_gpu_layers, "--n-cpu-moe": self.n_cpu_moe, "--cpu-moe": self.cpu_moe or None}
        return [flag for flag, value in given.items() if value is not None]

    @property
    def lossy(self) -> dict[str, str | int]:
        """The lossy settings in use, by field name: quantised KV types, an attention window, and prompt compression."""
        chosen = {name: getattr(self, name) for name in ("cache_type_k", "cache_type_v", "fa_window")}
        changed = {name: value for name, value in chosen.items() if value != getattr(EngineSettings, name)}
        return changed | ({"prefill_compression": self.prefill_compression} if self.compresses else {})
