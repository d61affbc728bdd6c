"""The list of what a model is made of: each weight's place in a lease, and each layer's place in a KV page."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.errors import ModelFileError
from engine.files import ModelFile, Tensor
from engine.programs.operands import ALIGNMENT_BYTES, Matrix, PagedKV, Vector, Weight
from engine.units import round_up


@dataclass
class WeightGroup:
    """Weights that share one lease, and so are loaded and parked together."""

    weights: list[Weight] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return round_up(self.weights[-1].offset + self.weights[-1].nbytes, ALIGNMENT_BYTES) if self.weights else 0


class Parts:
    """Hands a file's tensors to an architecture, checking each shape, so that no kernel meets a wrong one.

    Only the header is read.
    """

    def __init__(self, file: ModelFile, architecture: str) -> None:
        self.file = file
        self.architecture = architecture
        self.groups = [WeightGroup()]
        self.page_bytes = 0
        self._unclaimed = dict(file.tensors)

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer from the architecture's own metadata."""
        key = f"{self.architecture}.{key}"
        value = self.file.integer(key) if default is None else self.file.integer(key, default)
        self.require(value > 0, f"{key} is {value}, but must be positive")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive, finite number from the architecture's own metadata."""
        key = f"{self.architecture}.{key}"
        value = self.file.number(key) if default is None else self.file.number(key, default)
        self.require(0 < value < float("inf"), f"{key} is {value}, but must be positive and finite")
        return value

    def require(self, condition: bool, defect: str) -> None:
        if not condition:
            raise ModelFileError(self.file.path, defect)

    def has(self, name: str) -> bool:
        return name in self._unclaimed

    def next_group(self) -> None:
        self.groups.append(WeightGroup())

    def matrix(self, name: str, rows: int | None, columns: int) -> Matrix:
        """With `rows` None, the file decides how many."""
        matrix = Matrix(self._claim(name, (rows, columns)), *self._place())
        self.groups[-1].weights.append(matrix)
        return matrix

    def vector(self, name: str, length: int) -> Vector:
        tensor = self._claim(name, (length,))
        self.require(tensor.type.is_float, f"tensor {name} is {tensor.type.name}, but a vector must be a float type")
        return self.constant(tensor)

    def optional_vector(self, name: str, length: int) -> Vector | None:
        return self.vector(name, length) if self.has(name) else None

    def constant(self, source: Tensor | NDArray[np.float32]) -> Vector:
        vector = Vector(source, *self._place())
        self.groups[-1].weights.append(vector)
        return vector

    def paged_kv(self, heads: int, head_dim: int) -> PagedKV:
        kv = PagedKV(heads, head_dim, self.page_bytes)
        self.page_bytes += kv.nbytes
        return kv

    def refuse_leftovers(self) -> None:
        """A tensor that was ignored could change the mathematics, and give wrong answers with no error."""
        for name in self._unclaimed:
            raise ModelFileError(self.file.path, f"unknown tensor {name!r} for the {self.architecture} architecture")

    def _place(self) -> tuple[int, int]:
        return len(self.groups) - 1, self.groups[-1].nbytes

    def _claim(self, name: str, shape: tuple[int | None, ...]) -> Tensor:
        self.require(self.has(name), f"tensor {name} is missing")
        tensor = self._unclaimed.pop(name)
        expected = [tensor.shape[0] if size is None else size for size in shape]
        self.require(
            list(tensor.shape) == expected and 0 not in expected,
            f"tensor {name} has shape {list(tensor.shape)}, but the metadata calls for {expected}",
        )
        return tensor
