"""Groups the CUDA kernels other than attention's into compilation units, so that a model compiles only what it uses."""

from functools import cache
from typing import NamedTuple

from engine.backends.cuda.module import Module, max_shared_bytes
from engine.files.blocks import (
    IQ1_M,
    IQ1_S,
    IQ4_XS,
    NVFP4,
    PQ2_0,
    PTQ1_0,
    Q1_0,
    Q2_0,
    Q2_K,
    Q3_K,
    Q5_0,
    Q5_1,
    BlockType,
)
from engine.files.decoding import grid_of
from engine.programs.operands import PANEL_ROWS

COMMON = Module(
    "common",
    ("norm.cuh", "rowwise.cu", "elementwise.cu", "sample.cu"),
    dict.fromkeys(("rms_norm", "gate", "quantise", "select_outputs", "angles", "sample"), 0)
    | dict.fromkeys(("norm_groups", "add_and_norm", "scale_rows", "soft_cap", "gather_columns"), 0)
    | dict.fromkeys(("clamp_rows", "insert_images"), 0),
)
DELTA_NET = Module(
    "delta_net",
    ("convolution.cuh", "delta_net.cu"),
    dict.fromkeys(("convolve", "delta_rule<32>", "delta_rule<128>", "gated_norm"), 0),
)
ROUTING = Module("routing", ("plan.cuh", "routing.cu"), dict.fromkeys(("route_and_dispatch", "mix"), 0))
RANK = Module("rank", ("rank.cu",), {"rank": 0})
HADAMARD = Module("hadamard", ("hadamard.cu",), {"hadamard": 0})
LAYER_NORM = Module("layer_norm", ("layer_norm.cu",), dict.fromkeys(("layer_norm", "activate_rows"), 0))

PIPELINED = "product_pipelined"
PIPELINED_FILES = (
    "matmul.cuh",
    "norm.cuh",
    "convolution.cuh",
    "thin_matmuls.cu",
    "matmul_slices.cuh",
    "half_slices.cuh",
    "matmul_epilogues.cuh",
    "pipelined_matmul.cu",
)
PIPELINED_WARPS = STRETCHES = 8
STAGE_ROW_BYTES = 264  # Room for 64 values of x as two f16 terms each, with their scales. Quantised x needs less.
# Decoding these types takes so many registers that the pipelined matmul would spill in its most demanding tilings.
CROWDED_TYPES = frozenset((Q5_0, Q5_1, Q2_K, Q3_K, IQ4_XS, Q1_0, Q2_0, PQ2_0, PTQ1_0, NVFP4))


class Tiling(NamedTuple):
    """One thread block's work in the fused matmul kernel: `rows` rows of input by `panels` panels of 32 outputs."""

    rows: int
    panels: int

    @property
    def splits(self) -> int:
        """The number of warps that divide each panel's columns among them (split-K)."""
        return PIPELINED_WARPS // self.panels

    @property
    def shared_bytes(self) -> int:
        """The bytes of shared memory that one block needs. This must match TileMemory in pipelined_matmul.cu."""
        stages_bytes = self.splits * 2 * self.rows * STAGE_ROW_BYTES
        sums_bytes = self.panels * self.rows * PANEL_ROWS * 4
        if self.splits == 1:
            return stages_bytes + sums_bytes
        return max(stages_bytes + 4 * self.rows, STRETCHES * sums_bytes)


def is_crowded(block_type: BlockType) -> bool:
    """Whether this weight type needs so many registers that the fused matmul kernel must do less at once.

    A thread block then cannot take 64 rows, and two blocks cannot share an SM.
    """
    return block_type.is_float or block_type.has_grid or block_type in CROWDED_TYPES


@cache
def pipelined_module(tiling: Tiling, types: tuple[BlockType, ...], thin_type: BlockType | None = None) -> Module:
    """Return the compilation unit with the fused tensor-core matmul kernel for one block shape and these weight types.

    At most one of `types` may be an IQ type with a codebook. `thin_type` is the type of any float matrices with few
    outputs, such as a router, that share the launch.
    """
    names = [thin_type.name if thin_type else "void", *(each.name for each in types)]
    kernel = f"{PIPELINED}<{tiling.rows // 8}, {tiling.panels}, {tiling.splits}, {', '.join(names)}>"
    # A second block on the SM keeps memory busy while the first starts or ends. Only 8-row tiles leave enough registers
    # for two.
    resident_blocks = 2 if tiling.rows == 8 and not any(map(is_crowded, types)) else 1
    type_ids = ", ".join(str(each.gguf_id) for each in types)
    fits_turing = tiling.shared_bytes <= max_shared_bytes(75)
    return Module(
        f"{'_'.join(names).removeprefix('void_')}_{tiling.rows}x{tiling.panels * PANEL_ROWS}",
        (*_decoders(*types), *PIPELINED_FILES),
        {kernel: tiling.shared_bytes},
        _grid_source(*types) + f"constexpr int TYPE_IDS[] = {{{type_ids}}}, RESIDENT_BLOCKS = {resident_blocks};\n",
        min_compute_capability=75 if fits_turing else 80,
    )


@cache
def plain_matmuls_module(block_type: BlockType) -> Module:
    """Return the compilation unit with the plain (unfused) matmul kernels for one weight type."""
    if block_type.is_float:
        variants = ["product_float<{}, 1>", "product_float<{}, 8>", "product_thin<{}, 1>", "product_thin<{}, 8>"]
    else:
        variants = ["product_dp4a<{}, 1>", "product_dp4a<{}, 2>", "product_tiled<{}>"]
        variants += ["product_mma<{}, 1>", "product_mma<{}, 2>", "product_mma<{}, 4>"]
    files = (*_decoders(block_type), "matmul.cuh", "norm.cuh", "plain_matmuls.cu", "thin_matmuls.cu")
    kernels = {variant.format(block_type.name): 0 for variant in variants}
    return Module(block_type.name, files, kernels, _grid_source(block_type))


@cache
def masked_matmul_module(block_type: BlockType) -> Module:
    files = (*_decoders(block_type), "matmul.cuh", "plain_matmuls.cu", "masked_matmul.cu")
    kernels = {f"product_masked<{block_type.name}>": 0}
    return Module(f"masked_{block_type.name}", files, kernels, _grid_source(block_type))


@cache
def embedding_module(block_type: BlockType) -> Module:
    files, kernels = (*_decoders(block_type), "embed.cu"), {f"embed<{block_type.name}>": 0}
    return Module(f"{block_type.name}_embedding", files, kernels, _grid_source(block_type))


@cache
def experts_module(block_type: BlockType) -> Module:
    files = (*_decoders(block_type), "matmul.cuh", "plain_matmuls.cu", "plan.cuh", "expert_matmuls.cu")
    kernels = {
        f"expert_product<{block_type.name}, {octets}>": 0 for octets in ((1,) if block_type.is_float else (1, 2))
    }
    return Module(f"{block_type.name}_experts", files, kernels, _grid_source(block_type))


def _decoders(*types: BlockType) -> tuple[str, ...]:
    return ("decoders.cuh", "grid_decoders.cuh") if any(each.has_grid for each in types) else ("decoders.cuh",)


def _grid_source(*types: BlockType) -> str:
    grids = [", ".join(map(hex, _grid_words(each))) for each in types if each.has_grid]
    return "".join(f"__device__ const unsigned GRID[] = {{{grid}}};\n" for grid in grids)


def _grid_words(block_type: BlockType) -> list[int]:
    """Return a type's lookup table, packed as kernels/grid_decoders.cuh describes."""
    grid = grid_of(block_type)
    if block_type in (IQ1_S, IQ1_M):
        grid = (grid[:, ::2] + 1 | grid[:, 1::2] + 1 << 4).astype(grid.dtype)
    return list(map(int, grid.view("<u4").flat))
