"""What layers are written against: each call records an operation, and returns the scratch for its result."""

from dataclasses import replace

from engine.programs import ops
from engine.programs.operands import Extent, Format, Matrix, PagedKV, Rows, Vector


class Builder:
    def __init__(self) -> None:
        self.ops: list[ops.Op] = []
        self._quantised: dict[Rows, Rows] = {}  # So that products with one input share its blocks.

    def embed(self, table: Matrix) -> Rows:
        return self._record(ops.Embed(table, Rows(Extent.ROWS, table.columns)))

    def angles(self, frequencies: Vector, divisors: Vector | None, magnitude: float) -> Rows:
        return self._record(ops.Angles(frequencies, divisors, magnitude, Rows(Extent.ROWS, 2 * frequencies.length)))

    def norm(self, x: Rows, weight: Vector, epsilon: float) -> Rows:
        return self._record(ops.Norm(x, weight, epsilon, replace(x)))

    def product(
        self, weight: Matrix, x: Rows, bias: Vector | None = None, add_to: Rows | None = None, terms: int = 1
    ) -> Rows:
        if not weight.type.is_float:
            if x not in self._quantised or self._quantised[x].terms != terms:
                self._quantised[x] = self._record(ops.Quantise(x, replace(x, format=Format.BLOCKS, terms=terms)))
            x = self._quantised[x]
        return self._record(ops.Product(weight, x, bias, add_to is not None, add_to or Rows(x.extent, weight.rows)))

    def rotate(self, x: Rows, angles: Rows, head_dim: int) -> None:
        self._record(ops.Rotate(angles, head_dim, x))

    def attend(self, queries: Rows, keys: Rows, values: Rows, kv: PagedKV, scale: float) -> Rows:
        self.ops.append(ops.Store(keys, values, kv))
        return self._record(ops.Attend(queries, kv, scale, replace(queries)))

    def gate(self, gate: Rows, up: Rows) -> Rows:
        return self._record(ops.Gate(up, gate))

    def select_outputs(self, x: Rows) -> Rows:
        return self._record(ops.Select(x, replace(x, extent=Extent.OUTPUTS)))

    def sample(self, logits: Rows) -> Rows:
        return self._record(ops.Sample(logits, replace(logits), Rows(logits.extent, 1, Format.I32)))

    def _record(self, op: ops.Op) -> Rows:
        assert isinstance(op.out, Rows)
        self.ops.append(op)
        self._quantised.pop(op.out, None)  # Blocks made before this write are stale.
        return op.out
