"""The architectures that are supported, by the name that a GGUF file gives."""

from collections.abc import Callable

from engine.models.layers import Decoder
from engine.models.llama import llama
from engine.models.parts import Parts

ARCHITECTURES: dict[str, Callable[[Parts], Decoder]] = {"llama": llama}
