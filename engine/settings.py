"""The engine's part of the one typed configuration. It is parsed once, at start-up, and never changes."""

from dataclasses import dataclass
from typing import Literal

ALL_LAYERS = 99  # As llama.cpp's users write it, however many there are.


@dataclass(frozen=True)
class MemoryLimit:
    """One `--memory` value."""

    amount: int | float  # An int is bytes; a float is a share of the device's whole memory, above 0 and up to 1.
    device: str | None = None  # None is the main device.


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: str  # A GGUF file, a safetensors folder or `hf:owner/repo[:QUANT]`.
    convert_to: str | None = None  # The weight type that a safetensors checkpoint is stored as.
    device: str = "auto"  # `auto`, `cpu`, `cuda` or `cuda:N`.
    memory: tuple[MemoryLimit, ...] = ()  # By default, what is free less a margin.
    threads: int | None = None  # By default, one for each physical core that the process may use.
    max_ctx: int | Literal["fit"] | None = None  # By default, the model's own.
    ubatch_size: int = 512  # The most prompt tokens that one step reads.
    target_gpu: int | None = None  # The card's ordinal, as CUDA counts.
    n_gpu_layers: int | None = None  # The last ones.
    n_cpu_moe: int | None = None  # The routed experts of this many layers stay on the host: the first ones.
    cpu_moe: bool = False  # All of them do.
    max_running: int = 16
    max_queue: int = 256
    queue_timeout: float = 240.0  # Seconds; under the 300 after which common clients give up.

    @property
    def placement_flags(self) -> list[str]:
        """Those that are set. With any of them the placement is the user's, and is kept."""
        given = {"--n-gpu-layers": self.n_gpu_layers, "--n-cpu-moe": self.n_cpu_moe, "--cpu-moe": self.cpu_moe or None}
        return [flag for flag, value in given.items() if value is not None]
