"""Each operation in plain NumPy: the twin that every kernel is tested against. It is not a serving path.

Sums are taken in float64, so a kernel's distance from the oracle is the kernel's own rounding.
"""

from collections.abc import Iterable
from typing import Any, assert_never

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from engine.backends.device import Bindings, HostDevice
from engine.memory.host import HostBuffer
from engine.memory.ledger import Buffer
from engine.programs import ops
from engine.programs.batch import Batch, Draw, Row
from engine.programs.operands import (
    ACTIVATION_BLOCK,
    BLOCK_VALUES,
    PAGE_TOKENS,
    Extent,
    Format,
    Matrix,
    PagedKV,
    Rows,
    Vector,
    Weight,
)
from engine.programs.program import Program

Array = NDArray[Any]

F16_MAX = 65504
CERTAIN_ODDS = 2**30


class OracleDevice(HostDevice):
    description = "the NumPy oracle"

    def upload(self, weight: Weight, slices: Iterable[NDArray[np.uint8]], buffer: Buffer) -> None:
        offset = weight.offset
        for rows in slices:
            buffer.write(offset, rows.ravel())
            offset += rows.size

    def run(self, program: Program, bindings: Bindings, batch: Batch) -> None:
        step = _Step(program, bindings, batch)
        for op in program.ops:
            step.run(op)

    def abandon(self) -> None: ...

    def close(self) -> None: ...


def quantise(x: Array) -> Array:
    values = x.reshape(len(x), -1, BLOCK_VALUES)
    blocks = np.zeros(values.shape[:2], ACTIVATION_BLOCK)
    blocks["scale"] = np.abs(values).max(axis=-1) / np.float32(127)
    blocks["scale"][blocks["scale"] <= 1e-30] = 0  # Clear of the subnormals, which a GPU takes for zero.
    inverse = np.divide(1, blocks["scale"], out=np.zeros_like(blocks["scale"]), where=blocks["scale"] > 0)
    blocks["values"] = np.rint(values * inverse[..., None])
    blocks["half_sums"] = blocks["values"].reshape(*blocks.shape, 2, -1).sum(axis=-1)
    blocks["scaled_sum"] = blocks["scale"] * blocks["half_sums"].sum(axis=-1).astype(np.float32)
    return blocks


def uniform(seed: int, position: int) -> float:
    """Output number `position` of a SplitMix64 generator, in [0, 1)."""
    state = (seed + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return ((state ^ state >> 31) >> 11) / 2**53


def sample(logits: Array, draw: Draw, batch: Batch) -> int:
    logits = logits.copy()
    for token, penalty, shift in batch.adjustments[draw.first_adjustment :][: draw.adjustment_count]:
        logits[token] = (logits[token] / penalty if logits[token] > 0 else logits[token] * penalty) + shift
    if draw.temperature == 0:
        return int(logits.argmax())
    odds = (np.exp((logits.astype(np.float64) - logits.max()) / draw.temperature) * CERTAIN_ODDS).astype(np.int64)
    if 0 < draw.top_k < len(odds):
        odds[odds < np.sort(odds)[-draw.top_k]] = 0
    if draw.top_p < 1:
        ranked = np.sort(odds)[::-1]
        odds[odds < ranked[np.searchsorted(ranked.cumsum(), draw.top_p * ranked.sum())]] = 0
    odds[odds < int(draw.min_p * CERTAIN_ODDS)] = 0
    target = int(uniform(draw.seed, batch.rows[draw.row].position) * odds.sum())
    return int(np.searchsorted(odds.cumsum(), target, side="right"))


def _view(buffer: Buffer, offset: int, nbytes: int) -> Array:
    assert isinstance(buffer, HostBuffer)
    return buffer.bytes[offset : offset + nbytes]


class _Step:
    def __init__(self, program: Program, bindings: Bindings, batch: Batch) -> None:
        self.program, self.bindings, self.batch = program, bindings, batch

    def run(self, op: ops.Op) -> None:
        rows = self.batch.rows
        if isinstance(op, ops.Store):
            pairs = np.stack([self.scratch(op.keys), self.scratch(op.values)], axis=1).clip(-F16_MAX, F16_MAX)
            for row, pair in zip(rows, pairs, strict=True):
                page, index = divmod(row.slot, PAGE_TOKENS)
                self.page(op.out, row, page)[index] = pair.reshape(2, op.out.heads, -1)
            return

        out = self.scratch(op.out)
        match op:
            case ops.Embed():
                out[:] = self.matrix(op.table, [row.token for row in rows])
            case ops.Angles():
                frequencies = self.vector(op.frequencies) / (self.vector(op.divisors) if op.divisors else 1)
                angles = np.outer(np.array([row.position for row in rows], np.float32), frequencies)
                out[:] = op.magnitude * np.hstack([np.cos(angles, dtype=float), np.sin(angles, dtype=float)])
            case ops.Norm():
                x = self.values(op.x)
                out[:] = self.vector(op.weight) * x / np.sqrt((x * x).mean(axis=1, keepdims=True) + op.epsilon)
            case ops.Quantise():
                residue = self.scratch(op.x)
                for term in np.split(out, op.out.terms, axis=1):
                    term[:] = quantise(residue)
                    residue = residue - (term["values"] * term["scale"][..., None]).reshape(residue.shape)
            case ops.Product():
                y = self.values(op.x) @ self.matrix(op.weight).T + (self.vector(op.bias) if op.bias else 0)
                out[:] = out + y if op.accumulate else y
            case ops.Rotate():
                cos, sin = np.split(self.values(op.angles)[:, None, :], 2, axis=-1)
                turning = out.reshape(len(out), -1, op.head_dim)[..., : op.angles.width]
                a, b = turning[..., 0::2], turning[..., 1::2]
                a[:], b[:] = a * cos - b * sin, a * sin + b * cos
            case ops.Attend():
                out[:] = [self.attend(op, *pair) for pair in zip(rows, self.values(op.queries), strict=True)]
            case ops.Gate():
                x = self.values(op.out)
                out[:] = x * np.exp(-np.logaddexp(0, -x)) * self.values(op.up)
            case ops.Select():
                out[:] = self.scratch(op.x)[[draw.row for draw in self.batch.draws]]
            case ops.Sample():
                draws = zip(self.scratch(op.logits), self.batch.draws, strict=True)
                out[:, 0] = [sample(logits, draw, self.batch) for logits, draw in draws]
            case _:
                assert_never(op)

    def attend(self, op: ops.Attend, row: Row, queries: Array) -> Array:
        line = [row]
        while line[-1].parent >= 0:
            line.append(self.batch.rows[line[-1].parent])
        slots = [*range(line[-1].position), *(ancestor.slot for ancestor in reversed(line))]
        held = np.concatenate([self.page(op.kv, row, page) for page in range(row.slot // PAGE_TOKENS + 1)])
        keys, values = held[slots].astype(np.float64).transpose(1, 2, 0, 3)
        scores = op.scale * queries.reshape(op.kv.heads, -1, op.kv.head_dim) @ keys.mT
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Array = odds @ values / odds.sum(axis=-1, keepdims=True)
        return mixed.ravel()

    def scratch(self, rows: Rows) -> Array:
        count = len(self.batch.rows if rows.extent is Extent.ROWS else self.batch.draws)
        raw = _view(self.bindings.scratch, self.program.offsets[rows], count * rows.row_bytes)
        dtype: np.dtype[Any] = rows.format.value
        return raw.view(dtype).reshape(count, -1)

    def values(self, rows: Rows) -> Array:
        held = self.scratch(rows)
        if rows.format is Format.BLOCKS:
            held = (held["values"] * held["scale"][..., None].astype(np.float64)).reshape(len(held), rows.terms, -1)
            held = held.sum(axis=1)
        return held.astype(np.float64)

    def vector(self, vector: Vector) -> Array:
        return _view(self.bindings.weights[vector.group], vector.offset, vector.nbytes).view(np.float32)

    def matrix(self, matrix: Matrix, chosen_rows: list[int] | None = None) -> Array:
        raw = _view(self.bindings.weights[matrix.group], matrix.offset, matrix.tensor.nbytes).reshape(matrix.rows, -1)
        return dequantize(raw if chosen_rows is None else raw[chosen_rows], GGMLQuantizationType(matrix.type.gguf_id))

    def page(self, kv: PagedKV, row: Row, index: int) -> Array:
        """[token, key or value, head, dimension]"""
        page = self.batch.pages[row.first_page + index]
        raw = _view(page.slab.lease.buffer, page.offset + kv.offset, kv.nbytes)
        return raw.view(np.float16).reshape(PAGE_TOKENS, 2, kv.heads, kv.head_dim)
