"""Quantises a matrix of floats to Q8_0 on the host while it loads, for any device."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu import abi
from engine.files.blocks import Q8_0, BlockType


def quantised_to_q8_0(slices: Iterable[NDArray[np.uint8]], source_type: BlockType) -> Iterator[NDArray[np.uint8]]:
    """Yield each slice [rows, row bytes] of F32, F16 or BF16 weights as Q8_0, in the layout of a GGUF file."""
    library = abi.load_library()
    for rows in map(np.ascontiguousarray, slices):
        blocks = np.empty((len(rows), Q8_0.row_bytes(rows.shape[1] // source_type.block_bytes)), np.uint8)
        library.quantise_q8_0(
            rows.ctypes.data, source_type.gguf_id, blocks.ctypes.data, blocks.size // Q8_0.block_bytes
        )
        yield blocks
