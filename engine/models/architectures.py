"""The architectures that are supported, by the name that a GGUF file gives."""

from collections.abc import Callable

from engine.models.layers import Decoder
from engine.models.llama import llama
from engine.models.parts import Parts
from engine.models.qwen import qwen2, qwen3, qwen3moe
from engine.models.qwen35 import qwen35, qwen35moe

ARCHITECTURES: dict[str, Callable[[Parts], Decoder]] = {
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3moe,
    "qwen35": qwen35,
    "qwen35moe": qwen35moe,
}
