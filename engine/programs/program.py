"""A model's operations at one shape, with their scratch laid out by lifetime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from engine.programs.operands import ALIGNMENT_BYTES, Extent, Rows
from engine.programs.ops import GatedNorm, Op, Quantise, scratch_of
from engine.units import round_up


def bucket(count: int) -> int:
    """The least of 0, 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... that holds `count`, so that programs are few."""
    if count <= 1:
        return count
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power >= 32 and count <= power * 3 // 4 else power


class Shape(NamedTuple):
    """The most that a program has room for. How many rows are live is data."""

    rows: int
    outputs: int

    @classmethod
    def holding(cls, rows: int, outputs: int) -> Self:
        return cls(bucket(rows), bucket(outputs))

    def rows_of(self, scratch: Rows) -> int:
        return self.rows if scratch.extent is Extent.ROWS else self.outputs

    def nbytes(self, scratch: Rows) -> int:
        return round_up(self.rows_of(scratch) * scratch.row_bytes, ALIGNMENT_BYTES)


@dataclass(frozen=True, eq=False)
class Program:
    shape: Shape
    ops: Sequence[Op]
    offsets: Mapping[Rows, int]
    scratch_bytes: int
    resumes: bool = False  # A later segment of a step, on a device that has been given the batch already.


def lay_out(ops: Sequence[Op], shape: Shape) -> Program:
    """Give each piece of scratch the lowest offset that is free from its first use to its last.

    Nothing is placed after the last operation, so that one's operands can be read once the step has run.
    """
    last_use = {scratch: _fusion_end(ops, index) for index, op in enumerate(ops) for scratch in scratch_of(op)}
    offsets: dict[Rows, int] = {}
    live: dict[Rows, tuple[int, int]] = {}
    scratch_bytes = 0
    for index, op in enumerate(ops):
        for scratch in scratch_of(op):
            if scratch not in offsets:
                nbytes = shape.nbytes(scratch)
                start = offsets[scratch] = _first_gap(sorted(live.values()), nbytes)
                live[scratch] = (start, start + nbytes)
                scratch_bytes = max(scratch_bytes, start + nbytes)
        live = {scratch: span for scratch, span in live.items() if last_use[scratch] > index}
    return Program(shape, ops, offsets, scratch_bytes)


def _fusion_end(ops: Sequence[Op], index: int) -> int:
    """A backend may fuse these into the operation before them, whose inputs must then outlive them all."""
    while index + 1 < len(ops) and isinstance(ops[index + 1], Quantise | GatedNorm):
        index += 1
    return index


def _first_gap(taken: Sequence[tuple[int, int]], nbytes: int) -> int:
    offset = 0
    for start, end in taken:
        if offset + nbytes <= start:
            break
        offset = end
    return offset
