"""Assigns each weight an offset in a lease, and each layer an offset in a KV page or in the recurrent state."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from engine.errors import ModelFileError, StartupError
from engine.files import ModelFile, Tensor
from engine.files.blocks import I32, I64, BlockType
from engine.models.page_layout import PageLayout
from engine.models.rotation import Rotations
from engine.programs.kv_config import CACHE_BLOCK_VALUES, TILE_TOKENS, KVConfig
from engine.programs.operands import ALIGNMENT_BYTES, PANEL_ROWS, Matrix, PagedKV, Recurrent, Vector, Weight
from engine.units import round_up

MIN_F32, MAX_F32 = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)
# NVFP4 files carry scales for rounding activations and KV to short floats, which Parkade does not do.
UNUSED_SCALES = r".*\.(input|k|v)_scale$"
MAX_WINDOW_TOKENS = 2**31 - 1  # Kernels hold it in 32 bits.


class Role(Enum):
    """The part of a model that a group of weights holds, which decides how the group is placed and parked.

    It is the embedding, a layer, a layer's routed experts, the output head, or a part of the draft model.
    """

    EMBEDDING = auto()  # A table whose rows are only looked up. One that is also the output matrix is OUTPUT.
    LAYER = auto()  # All of one layer except its routed experts.
    EXPERTS = auto()
    OUTPUT = auto()
    DRAFT_CONTEXT = auto()  # The draft weights that run on every token of the target, and so are never parked.
    DRAFT = auto()

    @property
    def is_draft(self) -> bool:
        """Whether a group with this role belongs to the draft model."""
        return self in (Role.DRAFT_CONTEXT, Role.DRAFT)


@dataclass
class WeightGroup:
    """A set of weights that share one lease, and so are loaded and parked together."""

    file: ModelFile
    index: int  # Its place in the model's list of groups.
    role: Role
    layer: int | None = None
    weights: list[Weight] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """The size of the lease that holds these weights, including padding."""
        return round_up(self.weights[-1].offset + self.weights[-1].nbytes, ALIGNMENT_BYTES) if self.weights else 0

    @property
    def tensor_bytes(self) -> int:
        """The total size of the group's weights, without padding."""
        return sum((each.tensor if isinstance(each, Matrix) else each).nbytes for each in self.weights)


class ModelLayout:
    """Hands a file's tensors to an architecture, and records where each weight and each layer's state will lie.

    Each tensor can be claimed once. Its shape is checked then, so that no kernel meets a wrong one. Only the file's
    header is read. Unless `frees_pages` is false, a layer with a sliding window gives back the pages behind it.
    """

    is_draft = False
    # Whether an image's tokens all attend to each other in the layers without a window, and in those with one.
    bidirectional_images = (False, False)

    def __init__(self, file: ModelFile, architecture: str, kv_config: KVConfig, *, frees_pages: bool = True) -> None:
        self.file = file
        self.architecture = architecture
        self.kv_config = kv_config
        self.groups: list[WeightGroup] = []
        self.frees_pages = frees_pages
        self.context_tokens = file.integer(f"{architecture}.context_length", MAX_WINDOW_TOKENS)
        self.pages = PageLayout.empty(kv_config.page_tokens)
        self.recurrent_bytes = 0
        self._unclaimed = dict(file.tensors)
        self._claimed: set[str] = set()
        self.rotations = Rotations(self)

    def size(self, key: str, default: int | None = None) -> int:
        """Return the metadata integer `ARCHITECTURE.key`, or `default` if it is absent.

        Raises ModelFileError if there is neither, or if the value is not positive.
        """
        key = f"{self.architecture}.{key}"
        value = self.file.integer(key) if default is None else self.file.integer(key, default)
        self.require(value > 0, f"{key} is {value}, but must be positive")
        return value

    def layer_size(self, key: str, layer: int, default: int | None = None) -> int:
        """Like `size`, for a key that has either one value or an array with a value for each layer."""
        name = f"{self.architecture}.{key}"
        if not isinstance(self.file.metadata.get(name), np.ndarray):
            return self.size(key, default)
        values = self.file.integers(name)
        self.require(layer < len(values) and values[layer] > 0, f"{name} has no positive value for layer {layer}")
        return int(values[layer])

    def layer_number(self, key: str, layer: int) -> float | None:
        """Like `optional_number`, for a key that must be present, with one value or an array of one for each layer."""
        name = f"{self.architecture}.{key}"
        if not isinstance(values := self.file.metadata.get(name), np.ndarray):
            return self.number(key) if self.file.number(name) else None
        fits = values.dtype.kind in "fiu" and layer < len(values) and 0 <= values[layer] <= MAX_F32
        self.require(fits, f"{name} has no finite value of 0 or more for layer {layer}")
        return float(values[layer]) or None

    def layer_flags(self, key: str) -> list[bool] | None:
        """Return the metadata array `ARCHITECTURE.key` with a flag for each block, or None if there is no array."""
        name = f"{self.architecture}.{key}"
        if not isinstance(flags := self.file.metadata.get(name), np.ndarray | list):
            return None
        # The first entry gives the type. Converting a list of strings would pad each to the length of the longest.
        fits = len(flags) == self.size("block_count") and np.asarray(flags[0]).dtype.kind in "biu"
        self.require(fits, f"{name} is not one flag for each block")
        return list(map(bool, flags))

    def optional_number(self, key: str, default: float = 0.0) -> float | None:
        """Like `number`, but return None for a value of 0, which is how files turn a setting off."""
        return self.number(key, default) if self.file.number(f"{self.architecture}.{key}", default) else None

    def number(self, key: str, default: float | None = None) -> float:
        """Return the metadata number `ARCHITECTURE.key`, or `default` if it is absent.

        Raises ModelFileError if there is neither, or if the value is not a positive, normal f32. Kernels hold such
        numbers in 32 bits, and divide by them.
        """
        key = f"{self.architecture}.{key}"
        value = self.file.number(key) if default is None else self.file.number(key, default)
        self.require(MIN_F32 <= value <= MAX_F32, f"{key} is {value}, but must be positive and finite in 32 bits")
        return value

    def require(self, condition: bool, defect: str) -> None:
        """Raise a ModelFileError with the message `defect` unless the condition holds."""
        if not condition:
            raise ModelFileError(self.file.path, defect)

    def require_shape(self, name: str, *shape: int | None) -> None:
        """Raise a ModelFileError unless the tensor `name` is unclaimed and has this shape. None matches any rows."""
        self.require(self.has(name), f"tensor {name} is missing")
        tensor = self._unclaimed[name]
        expected = [tensor.shape[0] if size is None else size for size in shape]
        self.require(
            list(tensor.shape) == expected and 0 not in expected,
            f"tensor {name} has shape {list(tensor.shape)}, but the metadata calls for {expected}",
        )

    def has(self, name: str) -> bool:
        """Whether the file has a tensor of this name that no layer has claimed yet, and that is not being ignored."""
        return name in self._unclaimed

    def next_group(self, role: Role, layer: int | None = None) -> None:
        """Start a new group of weights that share one lease. The tensors that layers claim from now on join it."""
        self.groups.append(WeightGroup(self.file, len(self.groups), role, layer))

    def unfuse(self, name: str, rows_of: Mapping[str, int], *columns: int) -> None:
        """Split the file's fused tensor `name` by rows, so that layers can claim each part as a tensor of its own.

        `rows_of` maps the parts' names to their row counts, in order. Nothing happens if the file lacks the fused
        tensor, or already has one of the parts. The parts of a matrix share its `.scale` tensor and its rotation.
        """
        if not self.has(name) or any(map(self.has, rows_of)):
            return
        fused = self._claim(name, (sum(rows_of.values()), *columns))
        offset = fused.offset
        for part, rows in rows_of.items():
            self._unclaimed[part] = replace(fused, name=part, shape=(rows, *columns), offset=offset)
            offset += self._unclaimed[part].nbytes
        self.rotations.unfuse(name, rows_of)
        scale_name, *part_scales = (f"{each.removesuffix('.weight')}.scale" for each in (name, *rows_of))
        if self.has(scale_name) and not any(map(self.has, part_scales)):
            scale = self._claim(scale_name, (1,))
            self._unclaimed |= {each: replace(scale, name=each) for each in part_scales}

    def ignore(self, pattern: str) -> None:
        """Skip the unclaimed tensors whose names start with a regex match, so they are neither loaded nor refused."""
        for name in list(filter(re.compile(pattern).match, self._unclaimed)):
            del self._unclaimed[name]

    def ignore_blocks(self, blocks: range) -> None:
        """Skip the unclaimed tensors `blk.N.*` for each N in `blocks`, so they are neither loaded nor refused."""
        for name in list(self._unclaimed):
            if (found := re.match(r"blk\.([0-9]{1,9})\.", name)) and int(found[1]) in blocks:
                del self._unclaimed[name]

    def matrix(self, name: str, rows: int | None, columns: int) -> Matrix:
        """Mark the file's matrix `name` as used, and give it an offset in the lease of the current group of weights.

        Raises ModelFileError if it is missing or has another shape. If `rows` is None, any row count is accepted.
        """
        return self._matrix(self._claim(name, (rows, columns)))

    def split_columns(self, name: str, rows: int, widths: Sequence[int]) -> list[Matrix]:
        """Add the file's matrix `name` to the model's weights as one matrix for each of the column ranges `widths`.

        The sum of their matmuls equals the whole matrix's on concatenated inputs, so nothing need be concatenated.
        Raises ModelFileError if it is missing, has another shape, or a cut would fall inside a quantisation block.
        """
        whole = self._claim(name, (rows, sum(widths)))
        whole_blocks = all(width % whole.type.block_weights == 0 for width in widths)
        self.require(whole_blocks, f"the {whole.type.name} blocks of {name} straddle its inputs of {list(widths)}")
        firsts = accumulate(widths, initial=0)
        return [self._matrix(replace(whole, shape=(rows, width)), (whole, next(firsts))) for width in widths]

    def row(self, name: str, columns: int) -> Matrix:
        """Add the file's tensor `name` to the model's weights as a matrix of one row. It may be stored as a vector."""
        flat = self.has(name) and len(self._unclaimed[name].shape) == 1
        return self._matrix(self._claim(name, (columns,) if flat else (1, columns)))

    def stack(self, name: str, count: int, rows: int, columns: int) -> Matrix:
        """Add the file's tensor of `count` matrices, such as experts, to the weights as one of `count * rows` rows.

        Raises ModelFileError unless `rows` is a multiple of 32. Backends interleave rows in panels of 32, and each
        matrix must start a panel to be used alone.
        """
        tensor = self._claim(name, (count, rows, columns))
        self.require(rows % PANEL_ROWS == 0, f"the matrices of {name} have {rows} rows, not a multiple of {PANEL_ROWS}")
        return self._matrix(tensor)

    def vector(self, name: str, *shape: int) -> Vector:
        """Add the file's tensor `name` to the model's weights, as one vector of f32.

        Raises ModelFileError if it is missing, misshapen or quantised.
        """
        tensor = self._claim(name, shape)
        self.require(tensor.type.is_float, f"tensor {name} is {tensor.type.name}, but a vector must be a float type")
        return self.constant(replace(tensor, shape=(math.prod(shape),)))

    def indices(self, name: str, limit: int, *shape: int) -> Vector:
        """Add the file's I32 tensor `name` to the weights, as an f32 vector of whole numbers, each below `limit`."""
        return self.constant(replace(self._claim(name, shape, as_indices=True), shape=(math.prod(shape),)), limit)

    def optional_vector(self, name: str, *shape: int) -> Vector | None:
        return self.vector(name, *shape) if self.has(name) else None

    def constant(self, source: Tensor | NDArray[np.float32], index_limit: int = 0, name: str = "rope") -> Vector:
        """Give an f32 vector an offset in the lease of the current group of weights.

        `source` is a tensor of the file, or values computed on the host, which are grouped as if they had `name`.
        """
        group = self._group_for(source.name if isinstance(source, Tensor) else name)
        vector = Vector(source, group, self.groups[group].nbytes, index_limit)
        self.groups[group].weights.append(vector)
        return vector

    def columns(self, indices: Iterable[int]) -> Vector:
        """Return a constant for `Builder.gather` that picks these columns."""
        return self.constant(np.fromiter(indices, np.float32))

    def paged_kv(self, heads: int, head_dim: int, window_tokens: int = 0) -> PagedKV:
        """Reserve room in every page of a kind for one attention layer's keys and values, and return its place there.

        The layer sees the shorter of its own window, if it has one, and the window of the KV config. Raises
        StartupError if the KV cache is quantised and `head_dim` is not a multiple of 32.
        """
        if not self.kv_config.supports(head_dim):
            raise StartupError(
                f"{self.file.path}: a quantised KV cache needs heads that are a multiple of {CACHE_BLOCK_VALUES} wide, "
                f"and these are {head_dim}; leave --cache-type-k and --cache-type-v at f16"
            )
        sees_ahead = self.kv_config.sees_ahead or self.bidirectional_images[window_tokens > 0]
        window_tokens = min(filter(None, (window_tokens, self.kv_config.window_tokens)), default=0)
        self.require(window_tokens <= MAX_WINDOW_TOKENS, f"a window of {window_tokens} tokens is too long")
        fits = self.pages.unwindowed.page_tokens <= TILE_TOKENS
        self.require(fits, "its attention cannot share pages with a compressed KV cache")
        # A window that covers the model's whole context frees nothing, and would only make the cache need snapshots.
        frees_pages = self.frees_pages and window_tokens < self.context_tokens
        kv_config = replace(self.kv_config, window_tokens=window_tokens, sees_ahead=sees_ahead)
        return self.pages.kv(heads, head_dim, kv_config, frees_pages=frees_pages, is_draft=self.is_draft)

    def recurrent(self, *shape: int) -> Recurrent:
        """Reserve room for an array of this shape in each sequence's recurrent state, and return its place there."""
        state = Recurrent(math.prod(shape), self.recurrent_bytes)
        self.recurrent_bytes += round_up(state.nbytes, ALIGNMENT_BYTES)
        return state

    def refuse_leftovers(self) -> None:
        """Raise a ModelFileError if the file has a tensor that no layer has claimed, and that is not marked as ignored.

        An unknown tensor could change the mathematics, so skipping it would give wrong answers with no error. So would
        a rotated tensor that was claimed by a layer which does not rotate its input.
        """
        self.ignore(UNUSED_SCALES)
        for name in sorted(self.rotations.untaken & self._claimed):
            raise ModelFileError(self.file.path, f"prism.hadamard.weight_names has {name}, which cannot be rotated")
        for name in self._unclaimed:
            raise ModelFileError(self.file.path, f"unknown tensor {name!r} for the {self.architecture} architecture")

    def _matrix(self, tensor: Tensor, cut_from: tuple[Tensor, int] | None = None) -> Matrix:
        group, flat = self._group_for(tensor.name), (math.prod(tensor.shape[:-1]), tensor.shape[-1])
        stored = replace(tensor, shape=flat)
        loaded = replace(stored, type=self._loaded_type(stored))
        matrix = Matrix(
            loaded, group, self.groups[group].nbytes, cut_from or (None if loaded == stored else (stored, 0))
        )
        self.groups[group].weights.append(matrix)
        return matrix

    def _loaded_type(self, matrix: Tensor) -> BlockType:
        """Return the type that a matrix of the file has in memory: by default, its own."""
        return matrix.type

    def _group_for(self, name: str) -> int:
        """Return the index of the group of weights that the named tensor joins: by default, the newest."""
        return len(self.groups) - 1

    def _claim(self, name: str, shape: tuple[int | None, ...], *, as_indices: bool = False) -> Tensor:
        self.require_shape(name, *shape)
        tensor = self._unclaimed.pop(name)
        self._claimed.add(name)
        wanted = "I32" if as_indices else "a type for weights"
        fits = tensor.type is I32 if as_indices else tensor.type not in (I32, I64)
        self.require(fits, f"tensor {name} is {tensor.type.name}, but must be {wanted}")
        return tensor
