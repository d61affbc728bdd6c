"""The kernels, grouped into modules, so that a model compiles only what it uses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import starmap

from engine.files.blocks import BLOCK_TYPES, Q4_K, Q5_K, Q6_K, Q8_0, BlockType
from engine.files.decoding import grid_of
from engine.programs.caching import EXACT, CacheType, Caching
from engine.programs.operands import PAGE_TOKENS
from engine.units import KIB

# The numerics contract depends on the compiler fusing no multiplication and addition by itself.
OPTIONS = ("--fmad=false",)
PADDED_HEAD_DIMS = (64, 128, 256)
# Attention has too many variants to check them all. These have each type for keys and for values.
ATTENTION_SAMPLES = (
    *((padded_dim, EXACT) for padded_dim in PADDED_HEAD_DIMS),
    (64, Caching(CacheType.q8_0, CacheType.q4_0, window_tokens=3)),
    (128, Caching(CacheType.tq3_0, CacheType.f16, window_tokens=64)),
    (128, Caching(sees_ahead=True)),
    (128, Caching(CacheType.q8_0, CacheType.q8_0, window_tokens=16, sees_ahead=True)),
    (256, Caching(CacheType.q4_0, CacheType.tq3_0)),
    (256, Caching(CacheType.q8_0, CacheType.q8_0)),
)
# What the commonest types may use instead of product_tiled's defaults: rows, groups at once, and resident blocks.
OTHER_TILINGS = {
    Q4_K: ((32, 2, 1), (32, 1, 3), (48, 1, 1), (64, 1, 1)),
    Q5_K: ((32, 2, 1), (32, 1, 3), (48, 1, 1)),
    Q6_K: ((32, 1, 1), (24, 1, 3)),
    Q8_0: ((32, 1, 1), (32, 1, 3)),
}


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    files: tuple[str, ...]
    kernels: Mapping[str, int]  # Each one's name expression, and its bytes of dynamic shared memory.
    preamble: str = ""

    @property
    def source(self) -> str:
        """Pasted together, because CuPy's cache does not notice a change in a file that is included."""
        folder = files(__package__) / "kernels"
        return self.preamble + "".join(
            f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in ("ptx.cuh", "step.cuh", *self.files)
        )


def kernel_texts() -> list[str]:
    folder = files(__package__) / "kernels"
    return sorted(file.read_text() for file in folder.iterdir() if re.fullmatch(r"\w+\.cuh?", file.name))


COMMON = Module(
    "common",
    ("rowwise.cu", "sample.cu"),
    dict.fromkeys(("rms_norm", "gate", "quantise", "select_outputs", "angles", "rotate_and_store", "sample"), 0),
)
HEADS = Module("heads", ("heads.cu",), dict.fromkeys(("turn_heads", "gate_heads"), 0))
DELTA_NET = Module(
    "delta_net", ("delta_net.cu",), dict.fromkeys(("convolve", "delta_rule<32>", "delta_rule<128>", "gated_norm"), 0)
)
ROUTING = Module("routing", ("plan.cuh", "routing.cu"), dict.fromkeys(("route_and_dispatch", "mix"), 0))
RANK = Module("rank", ("rank.cu",), {"rank": 0})
SHARED_MODULES = (COMMON, HEADS, DELTA_NET, ROUTING, RANK)  # The same for every weight type and size of head.


@cache
def weights_module(block_type: BlockType) -> Module:
    if block_type.is_float:
        variants = ["product_float<{}, 1>", "product_float<{}, 8>", "product_thin<{}, 1>", "product_thin<{}, 8>"]
    else:
        variants = ["product_dp4a<{}, 1>", "product_dp4a<{}, 2>", "product_tiled<{}>"]
        variants += ["product_mma<{}, 1>", "product_mma<{}, 2>", "product_mma<{}, 4>"]
    kernels = {variant.format(block_type.name): 0 for variant in ("embed<{}>", *variants)}
    decoders = ("decoders.cuh", "grid_decoders.cuh") if block_type.has_grid else ("decoders.cuh",)
    sources = (*decoders, "embed.cu", "products.cu", "thin_products.cu")
    return Module(block_type.name, sources, kernels, _grid_source(block_type))


def other_tilings(block_type: BlockType) -> dict[str, int]:
    """Each one's kernel, and its rows."""
    return {
        f"product_tiled<{block_type.name}, {rows}, {chunk}, {resident}>": rows
        for rows, chunk, resident in OTHER_TILINGS.get(block_type, ())
    }


@cache
def other_tiles_module(block_type: BlockType) -> Module:
    """Apart, so that a model too small to be tuned does not compile it. For most types it is empty."""
    ahead = [f"product_dp4a<{block_type.name}, {rows}, true>" for rows in (1, 2) if block_type in OTHER_TILINGS]
    kernels = dict.fromkeys([*ahead, *other_tilings(block_type)], 0)
    return replace(weights_module(block_type), name=f"{block_type.name}_tiles", kernels=kernels)


def _grid_source(block_type: BlockType) -> str:
    if not block_type.has_grid:
        return ""
    return f"__device__ const unsigned GRID[] = {{{', '.join(map(hex, grid_of(block_type).view('<u4').flat))}}};\n"


@cache
def experts_module(block_type: BlockType) -> Module:
    dense, octets = weights_module(block_type), (1,) if block_type.is_float else (1, 2)
    kernels = {f"expert_product<{block_type.name}, {count}>": 0 for count in octets}
    return replace(
        dense, name=f"{dense.name}_experts", files=(*dense.files, "plan.cuh", "expert_products.cu"), kernels=kernels
    )


def most_shared_bytes(compute_capability: int) -> int:
    """For one block. Larger cards have more, but consumer cards are what the kernels must fit."""
    return (64 if compute_capability < 80 else 99) * KIB


def padded_head_dim(head_dim: int) -> int:
    return next(padded for padded in PADDED_HEAD_DIMS if padded >= head_dim)


@cache
def attention_module(padded_dim: int, caching: Caching) -> Module:
    """Compiled for one choice of types, so that f16 pays nothing for the others."""
    keys, values, windowed = caching.keys, caching.values, caching.window_tokens > 0
    kernels = {f"attend<{padded_dim}>": 3 * PAGE_TOKENS * (padded_dim + 8) * 2}  # Queries, keys and values.
    kernels |= dict.fromkeys(
        ["merge_splits", *["encode_and_store"] * caching.is_quantised, *["undo_rotation"] * values.is_quantised], 0
    )
    manner = "_windowed" * windowed + "_ahead" * caching.sees_ahead
    suffix = "" if caching == EXACT else f"_{keys.name}_{values.name}{manner}"
    preamble = f"constexpr int KEY_BITS = {keys.value}, VALUE_BITS = {values.value}, WINDOWED = {windowed:d};\n"
    preamble += f"constexpr int SEES_AHEAD = {caching.sees_ahead:d};\n"
    return Module(f"attention{padded_dim}{suffix}", ("cache.cuh", "attention.cu"), kernels, preamble)


def all_modules() -> list[Module]:
    by_type = [module(block_type) for module in (weights_module, experts_module) for block_type in BLOCK_TYPES]
    tiles = map(other_tiles_module, OTHER_TILINGS)
    return [*SHARED_MODULES, *starmap(attention_module, ATTENTION_SAMPLES), *by_type, *tiles]
