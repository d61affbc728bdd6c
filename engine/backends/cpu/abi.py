"""Loads the compiled C kernels, and declares their interface for ctypes."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_uint16, c_void_p
from importlib.util import find_spec

import numpy as np

from engine.backends.records import Op
from engine.errors import StartupError
from engine.files.blocks import BlockType
from engine.files.decoding import grid_of

INSTRUCTION_SETS = ("avx512", "avx_vnni", "avx2", "neon", "portable")  # Fastest first.


class Step(ctypes.Structure):
    """A step's inputs, as the C kernels read them. This mirrors Step in native/program.h."""

    _fields_ = (
        *(
            (name, c_char_p)
            for name in ("leases", "rows", "runs", "visits", "sampling_rows", "pages", "biases", "masks", "penalties")
        ),
        ("recent_tokens", c_char_p),
        *((name, c_int32) for name in ("row_count", "run_count", "output_count", "table_pages", "threads")),
        ("beside_card", c_int32),
        ("workspace", c_void_p),
    )


def load_library(path: str | None = None) -> ctypes.CDLL:
    """Load the kernels' shared library from `path`, or by default the one built when the package was installed.

    Raises StartupError if the default one has not been built.
    """
    if path is None:
        spec = find_spec("engine.backends.cpu._kernels")
        if spec is None:
            raise StartupError("the CPU kernels are not built: run `make` or `pip install .` with a C compiler present")
        path = spec.origin
    library = ctypes.CDLL(path)
    library.kernels_for.argtypes, library.kernels_for.restype = [c_char_p], c_void_p
    library.pool_open.argtypes, library.pool_open.restype = [c_void_p, c_int], c_void_p
    library.pool_run.argtypes, library.pool_run.restype = [c_void_p, POINTER(Op), c_int, POINTER(Step)], c_bool
    library.pool_abandon.argtypes, library.pool_abandon.restype = [c_void_p], None
    library.pool_close.argtypes, library.pool_close.restype = [c_void_p], None
    library.interleave.argtypes, library.interleave.restype = [c_int, c_void_p, c_void_p, c_int, c_int], None
    library.quantise_q8_0.argtypes, library.quantise_q8_0.restype = [c_void_p, c_int, c_void_p, c_int], None
    return library


def instruction_sets(library: ctypes.CDLL) -> list[str]:
    """Return the instruction sets whose kernels this processor can run, fastest first."""
    return [name for name in INSTRUCTION_SETS if library.kernels_for(name.encode())]


def fill_grid(library: ctypes.CDLL, block_type: BlockType) -> None:
    """Copy an I-quant's codebook (its grid) into the library, packed as native/grid_decoders.h describes."""
    grid = grid_of(block_type)
    ranks, places = np.searchsorted(np.unique(grid), grid), np.arange(grid.shape[1])
    entries = (ranks << (places % 2 * 8 + places // 2 * (16 // len(places)))).sum(axis=1)
    (c_uint16 * len(grid)).in_dll(library, f"grid_{block_type.name.lower()}")[:] = entries.tolist()
