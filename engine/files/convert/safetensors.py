"""Reads safetensors files, which hold the length of a JSON table, then the table, and then the tensors' bytes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.files.convert.checkpoint import reading
from engine.files.defects import Defect, quoted
from engine.files.open_file import OpenFile

# Older BERT checkpoints store the integers from 0 up, and some of Gemma 4's assistants their clusters of tokens.
UNUSED_INTEGERS = ("embeddings.position_ids", "masked_embedding.token_ordering")
LENGTH_BYTES = 8
TABLE_LIMIT_BYTES = 100_000_000  # The format's own limit.
SLICE_WEIGHTS = 1 << 18  # Quantising makes several temporaries of this size, which then stay in the processor's cache.
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # NumPy has no BF16.
BYTES = "U8"  # The type of MXFP4's blocks and scales.
INTEGERS = {"I32": "<i4", "I64": "<i8"}  # The types of a draft's table of tokens, `d2t`.

Count = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    """One tensor's entry in the JSON table of a safetensors file."""

    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


@dataclass(frozen=True)
class StoredTensor:
    """The location, type and shape of a tensor in a safetensors file. Its values are read only on demand."""

    file: OpenFile
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise a Defect that mentions `name` unless the tensor has this shape."""
        if self.shape != shape:
            raise Defect(f"tensor {quoted(name)} is {quoted(list(self.shape))}, but config.json implies {list(shape)}")

    def rows(self, first: int, count: int) -> Self:
        """Return a view of `count` entries along the first axis, starting at `first`."""
        return replace(self, offset=self.offset + first * self._row_bytes, shape=(count, *self.shape[1:]))

    def slices(self, multiple_of: int = 1) -> Iterator[NDArray[np.float32]]:
        """Read the tensor from its file, and yield it as consecutive f32 slices along the first axis, of about 1 MiB.

        Every slice but the last has a multiple of `multiple_of` rows.
        """
        storage, row_bytes = np.dtype(STORAGE[self.dtype]), self._row_bytes
        rows = max(1, SLICE_WEIGHTS // (math.prod(self.shape[1:]) * multiple_of)) * multiple_of
        end = self.offset + self.shape[0] * row_bytes
        for start in range(self.offset, end, rows * row_bytes):
            raw = np.empty(min(rows * row_bytes, end - start), np.uint8)
            with reading(self.file.path.name):
                self.file.read_once_into(raw, start)
            values = raw.view(storage).reshape(-1, *self.shape[1:])
            if self.dtype == "BF16":  # The upper half of an F32.
                yield (values.astype(np.uint32) << 16).view(np.float32)
            else:
                yield values.astype(np.float32)

    def read_bytes(self) -> NDArray[np.uint8]:
        """Read the whole of a tensor whose type is BYTES."""
        raw = np.empty(math.prod(self.shape), np.uint8)
        with reading(self.file.path.name):
            self.file.read_once_into(raw, self.offset)
        return raw.reshape(self.shape)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * _item_bytes(self.dtype)


def _item_bytes(dtype: str) -> int:
    return 1 if dtype == BYTES else np.dtype((STORAGE | INTEGERS)[dtype]).itemsize


def read_tensors(folder: Path, files: Iterable[str], *, is_mxfp4: bool = False) -> dict[str, StoredTensor]:
    """Read and check the tables of the named safetensors files, and return their tensors by name.

    With `is_mxfp4`, tensors whose names end in `_blocks` or `_scales` must be bytes. A draft's `d2t` must be
    integers, and all others must be floats.
    """
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        with reading(file):
            for name, tensor in _read_table(OpenFile(folder / file), is_mxfp4):
                if tensors.setdefault(name, tensor) is not tensor:
                    raise Defect(f"tensor {quoted(name)} is also in another shard")
    return tensors


def _read_table(file: OpenFile, is_mxfp4: bool) -> Iterator[tuple[str, StoredTensor]]:
    data_start = LENGTH_BYTES + int.from_bytes(file.read(0, LENGTH_BYTES), "little")
    if data_start > TABLE_LIMIT_BYTES:
        pointer = file.read(0, 23) == b"version https://git-lfs"
        raise Defect("a Git LFS pointer; run `git lfs pull` to fetch it" if pointer else "not a safetensors file")
    _require_length(file, data_start)
    table = msgspec.json.decode(file.read(LENGTH_BYTES, data_start), type=dict[str, object])
    table.pop("__metadata__", None)
    entries = msgspec.convert(table, dict[str, Entry])
    _require_length(file, data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0))
    for name, entry in entries.items():
        if name.endswith(UNUSED_INTEGERS):
            continue
        if name == "t2d":  # It marks the tokens that are in a draft's `d2t`, and so adds nothing.
            continue
        is_bytes = is_mxfp4 and name.endswith(("_blocks", "_scales"))
        dtypes = [BYTES] if is_bytes else list(INTEGERS if name == "d2t" else STORAGE)
        if entry.dtype not in dtypes:
            raise Defect(f"tensor {quoted(name)} is {quoted(entry.dtype)}; only {', '.join(dtypes)} can be converted")
        start, stop = entry.data_offsets
        if stop - start != math.prod(entry.shape) * _item_bytes(entry.dtype):
            raise Defect(f"tensor {quoted(name)} has {stop - start:,} bytes, which does not match its shape")
        yield name, StoredTensor(file, data_start + start, entry.dtype, entry.shape)


def _require_length(file: OpenFile, size_bytes: int) -> None:
    if file.size_bytes < size_bytes:
        raise Defect(f"cut short: it needs {size_bytes:,} bytes, but has {file.size_bytes:,}")
