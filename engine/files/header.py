"""Parses the header of a GGUF file, which holds its metadata and its table of tensors. No weights are read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from engine.files.blocks import BLOCK_TYPES, I32, I64, PQ2_0, Q2_0, BlockType
from engine.files.cursor import Cursor
from engine.files.defects import Defect, blamed_on, quoted
from engine.files.open_file import Readable

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT_BYTES = 32
MAX_DIMENSIONS = 4
MAX_ENTRIES = 1 << 20  # The limit on keys, and on tensors. The largest models have a few thousand.

TYPES_BY_ID = {block_type.gguf_id: block_type for block_type in (*BLOCK_TYPES, I32, I64)}


@dataclass(frozen=True)
class Tensor:
    """One entry of a GGUF tensor table: the tensor's name, type, shape and location, but not its data."""

    name: str
    type: BlockType
    shape: tuple[int, ...]  # In NumPy's order, [out, in]. Blocks run along the last axis.
    offset: int  # In bytes, from the start of its file.
    part: int = 0  # Which file of a split model holds it.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.type.row_bytes(self.shape[-1])


class Metadata(Mapping[str, object]):
    """A read-only mapping of a GGUF file's metadata, which decodes a value from the file at each look-up.

    Values are not cached, so a large one such as the vocabulary takes no memory once the caller drops it.
    """

    def __init__(self, file: Readable, positions: Mapping[str, int]) -> None:
        self._file = file
        self._positions = positions

    def __getitem__(self, key: str) -> object:
        with blamed_on(self._file.path):
            return Cursor(self._file, self._positions[key], key).value()

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


def read_header(file: Readable) -> tuple[Metadata, dict[str, Tensor]]:
    """Return a GGUF file's metadata and its tensors by name, after checking that every tensor fits in the file.

    Tensors of type id 42 are given the type PQ2_0 instead of Q2_0 if their sizes show that Prism's blocks are meant.
    """
    if not (start := file.read(0, 256)).startswith(MAGIC):
        raise Defect(f"not a GGUF file: {_guess_contents(start)}")
    cursor = Cursor(file, len(MAGIC), "the header")
    _check_version(cursor.u32())
    tensor_count, key_count = cursor.u64(), cursor.u64()
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise Defect(f"corrupt metadata: the header claims {key_count:,} keys and {tensor_count:,} tensors")

    metadata = Metadata(file, _index_keys(cursor, key_count))
    alignment = _alignment(metadata)
    listed = _read_tensors(cursor, tensor_count, alignment)
    data_start = cursor.position + -cursor.position % alignment
    tensors = {name: replace(tensor, offset=data_start + tensor.offset) for name, tensor in listed.items()}
    if _has_prism_layout(tensors, file.size_bytes, alignment):
        tensors |= {name: replace(tensor, type=PQ2_0) for name, tensor in tensors.items() if tensor.type is Q2_0}
    _check_extents(tensors, file.size_bytes)
    return metadata, tensors


def _guess_contents(start: bytes) -> str:
    """Describe what a file that is not GGUF seems to be, from its first bytes, for the error message."""
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<") and b"\0" not in start:
        return "it is a web page; download the file itself, not the page that shows it"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull` to fetch the model"
    if start[8:10] == b'{"':
        return "it looks like safetensors; give the folder that holds it and its config.json"
    return f"it starts with {start[:8]!r}"


def _check_version(version: int) -> None:
    if int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS:
        raise Defect("a big-endian GGUF file; only little-endian files are supported")
    if version not in VERSIONS:
        raise Defect(f"GGUF version {version} is not supported (only versions 2 and 3 are)")


def _index_keys(cursor: Cursor, count: int) -> dict[str, int]:
    """Check and skip `count` metadata entries, and return, by key, the file position of each value's type tag."""
    positions: dict[str, int] = {}
    for number in range(1, count + 1):
        cursor.subject = f"key {number} of {count}"
        key = cursor.name()
        if key in positions:
            raise Defect(f"key {quoted(key)} appears twice")
        positions[key] = cursor.position
        cursor.subject = f"key {quoted(key)}"
        cursor.skip_value()
    return positions


def _alignment(metadata: Metadata) -> int:
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT_BYTES)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise Defect(f"general.alignment is {quoted(alignment)}, not a power of two")
    return alignment


def _read_tensors(cursor: Cursor, count: int, alignment: int) -> dict[str, Tensor]:
    """Read and check the table of tensors. The returned offsets are relative to the start of the tensor data."""
    tensors: dict[str, Tensor] = {}
    for number in range(1, count + 1):
        cursor.subject = f"tensor {number} of {count}"
        name = cursor.name()
        cursor.subject = subject = f"tensor {quoted(name)}"
        if name in tensors:
            raise Defect(f"{subject} appears twice")
        dimensions = cursor.u32()
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise Defect(f"{subject} has {dimensions:,} dimensions, not 1 to {MAX_DIMENSIONS}")
        shape = tuple(cursor.u64() for _ in range(dimensions))[::-1]
        block_type = _block_type(cursor.u32(), subject)
        offset = cursor.u64()
        if 0 in shape:
            raise Defect(f"{subject} has the empty shape {list(shape)}")
        if shape[-1] % block_type.block_weights:
            raise Defect(
                f"{subject} has rows of {shape[-1]:,} weights, "
                f"not a whole number of {block_type.name} blocks of {block_type.block_weights}"
            )
        if offset % alignment:
            raise Defect(f"{subject} is misaligned: its offset {offset:,} is not a multiple of {alignment}")
        tensors[name] = Tensor(name, block_type, shape, offset)
    return tensors


def _block_type(type_id: int, subject: str) -> BlockType:
    if type_id in TYPES_BY_ID:
        return TYPES_BY_ID[type_id]
    from gguf import GGMLQuantizationType  # Slow to import, and wanted only for the name.

    names = {known.value: known.name for known in GGMLQuantizationType}
    kind = f"unsupported type {names[type_id]}" if type_id in names else f"unknown type {type_id}"
    supported = ", ".join(block_type.name for block_type in BLOCK_TYPES)
    raise Defect(f"{subject} has the {kind}; the supported types are {supported}")


def _has_prism_layout(tensors: Mapping[str, Tensor], file_bytes: int, alignment: int) -> bool:
    """Whether the file's tensors of type id 42 use Prism's PQ2_0 blocks rather than the standard Q2_0.

    No key says which. Prism's blocks take fewer bytes for each weight, so the gaps between tensor offsets decide.
    """
    starts = sorted(tensor.offset for tensor in tensors.values())
    room_bytes = {start: end - start for start, end in pairwise([*starts, file_bytes])}
    disputed = [(tensor, room_bytes[tensor.offset]) for tensor in tensors.values() if tensor.type is Q2_0]
    return any(room < tensor.nbytes for tensor, room in disputed) and not any(
        tensor.shape[-1] % PQ2_0.block_weights or room >= replace(tensor, type=PQ2_0).nbytes + alignment
        for tensor, room in disputed
    )


def _check_extents(tensors: Mapping[str, Tensor], file_bytes: int) -> None:
    """Raise a Defect if two tensors overlap, or if the last one runs past the end of the file."""
    in_order = sorted(tensors.values(), key=lambda tensor: tensor.offset)
    for first, second in pairwise(in_order):
        if first.offset + first.nbytes > second.offset:
            raise Defect(f"tensors {quoted(first.name)} and {quoted(second.name)} overlap")
    if in_order and (needed := in_order[-1].offset + in_order[-1].nbytes) > file_bytes:
        raise Defect(f"cut short in the tensor data: it needs {needed:,} bytes, but has {file_bytes:,}")
