"""The models that `make bench` knows by name."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.models import NARROW, SIXTH_OF_30B, WEIGHT_TYPES, dense_of, experts_of
from engine.files import cache, locate
from engine.units import GIB, round_up
from testkit.models.deepseek import DEEPSEEK_V4_FLASH
from testkit.models.stand_ins import (
    GEMMA4_26B_A4B,
    GEMMA4_31B,
    GPT_OSS_20B,
    LLAMA3_8B,
    QWEN35_0_8B,
    QWEN36_27B,
    StandIn,
)


@dataclass(frozen=True)
class Case:
    """One model to benchmark, and how. `find` downloads or writes the model if need be, and returns its path."""

    title: str
    find: Callable[[], Path]
    budget_bytes: int | None = None  # For a model too large to be in memory twice.
    speculates: bool = False  # Compare the settings for speculation, on real prompts.
    find_to_start: Callable[[], Path] | None = None  # If set, time the host's overhead and this model's start-up.
    find_narrow: Callable[[], Path] | None = None  # If set, compare checkouts, on this model too.
    is_one_type: bool = False  # Its matrices have one weight type, which is timed at each number of rows.


def _q4_k_m(checkpoint: str) -> Path:
    from benchmarks.peer import q4_k_m  # Saved results can be shown without llama.cpp.

    return q4_k_m(checkpoint)


def _written(stand_in: StandIn) -> Path:
    """Return the path of a stand-in model in the cache, writing the file on first use."""
    folder = cache.root() / "stand-ins" / hashlib.sha256(repr(stand_in).encode()).hexdigest()[:12]
    if not (path := stand_in.paths(folder)[0]).exists():
        cache.require_space(folder, sum(tensor.nbytes for tensor in stand_in.tensors()), "XDG_CACHE_HOME")
        folder.mkdir(parents=True, exist_ok=True)
        stand_in.write(folder)
    return path


def _first_layers(title: str, stand_in: StandIn, layers: int) -> Case:
    """Return a case for a stand-in's first layers. The vocabulary shrinks with them, as it does for `moe`."""
    whole = stand_in.blueprint
    part = replace(whole, layers=layers, vocabulary=round_up(whole.vocabulary * layers // whole.layers, 64))
    title = f"Random weights in the shapes of {title}, with {layers} of its {whole.layers} layers"
    return Case(title, partial(_written, replace(stand_in, blueprint=part)))


_360M = partial(locate, "hf:HuggingFaceTB/SmolLM2-360M-Instruct")
_1_7B = partial(_q4_k_m, "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct")
# Its first three layers become one of each kind, since each takes 2 GiB.
_DEEPSEEK = replace(
    DEEPSEEK_V4_FLASH, blueprint=replace(DEEPSEEK_V4_FLASH.blueprint, ratios=(0, 4, 128), hashed_layers=1), parts=1
)

_DENSE = {
    each.name.lower(): Case(f"{each.name}, dense", partial(_written, dense_of(each)), is_one_type=True)
    for each in WEIGHT_TYPES
}
_EXPERTS = {
    f"{each.name.lower()}-experts": Case(f"{each.name}, experts", partial(_written, experts_of(each)), is_one_type=True)
    for each in WEIGHT_TYPES
}

CASES = {
    "360m": Case("SmolLM2-360M, Q8_0", _360M),
    "1.7b": Case("SmolLM2-1.7B, Q4_K_M", _1_7B),
    "drafts": Case("Speculation on SmolLM2-1.7B, Q4_K_M", _1_7B, speculates=True),
    "host": Case("The host: steps of the 360M and of the 27B's layers, starts of the 1.7B", _360M, find_to_start=_1_7B),
    "checkouts": Case("A plain request to SmolLM2-360M, by checkout", _360M, find_narrow=partial(_written, NARROW)),
    "hybrid": Case("Random weights in Qwen3.5-0.8B's shapes, Q4_K_M", partial(_written, QWEN35_0_8B)),
    "moe": Case(
        "Random weights in Qwen3-30B-A3B's shapes, with a sixth of its layers and vocabulary, Q4_K_M",
        partial(_written, SIXTH_OF_30B),
    ),
    "gemma4": _first_layers("Gemma 4 31B, Q4_K_M", GEMMA4_31B, 6),
    "gemma4-moe": _first_layers("Gemma 4 26B-A4B, Q4_K_M", GEMMA4_26B_A4B, 6),
    "gpt-oss": _first_layers("gpt-oss-20b, MXFP4", GPT_OSS_20B, 4),
    "deepseek4": _first_layers("DeepSeek-V4-Flash, UD-Q2_K_XL", _DEEPSEEK, 3),
    "8b": Case("Random weights in Llama-3-8B's shapes, Q4_K_M", partial(_written, LLAMA3_8B)),
    "27b": Case("Random weights in Qwen3.6-27B's shapes, Q4_K_M", partial(_written, QWEN36_27B), 16 * GIB + GIB // 2),
    **_DENSE,
    **_EXPERTS,
}
GROUPS = {"dense": list(_DENSE), "experts": list(_EXPERTS)}
USUAL = ["360m", "1.7b", "hybrid", "host"]
USUAL_ON_CARD = ["360m", "8b", "27b"]


def case_for(name: str) -> Case:
    """Return the case with this name. Any other name is taken as a model's path or `hf:` name."""
    return CASES.get(name) or Case(name, partial(locate, name))
