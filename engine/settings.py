"""The engine's part of the one typed configuration. It is parsed once, at start-up, and never changes."""

from dataclasses import dataclass
from typing import Literal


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
    max_running: int = 16
    max_queue: int = 256
    queue_timeout: float = 240.0  # Seconds; under the 300 after which common clients give up.
