"""How a model's makers say that it should be sampled."""

from typing import Any

from engine.files.model_file import ModelFile
from engine.request import Sampling

_KEYS = {  # For each field, its key and the values that make sense.
    "temperature": ("temp", 0, 100),
    "top_k": ("top_k", 0, 2**31 - 1),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repeat_penalty": ("penalty_repeat", 0.01, 100),
}


def sampling_of(file: ModelFile) -> Sampling:
    """It is only advice, so a value that makes no sense is passed over."""
    given: dict[str, Any] = {}
    for name, (key, least, most) in _KEYS.items():
        value = file.metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float) and least <= value <= most:
            given[name] = int(value) if name == "top_k" else float(f"{value:.6g}")  # It was stored in 32 bits.
    return Sampling(**given)
