"""Implements the Device interface in NumPy, so that the oracle can run the same programs as the kernels."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import Batch, Row, Run
from engine.backends.device import Bindings, HostDevice
from engine.backends.oracle import attention, deepseek, dflash
from engine.backends.oracle.cache import hadamard
from engine.backends.oracle.delta_net import convolve, delta_rule, sigmoid
from engine.backends.oracle.sampling import sample
from engine.files.decoding import dequantise
from engine.memory.host import HostBuffer
from engine.memory.ledger import Buffer
from engine.programs import ops
from engine.programs.activations import Activation, Function, Ungated
from engine.programs.deepseek_ops import DeepSeekOp
from engine.programs.dflash_ops import DFlashOp
from engine.programs.operands import (
    ACTIVATION_BLOCK,
    BLOCK_VALUES,
    Extent,
    Format,
    Matrix,
    Paged,
    PagedKV,
    Recurrent,
    Rows,
    Vector,
    Weight,
)
from engine.programs.program import Program

Array = NDArray[Any]


class OracleDevice(HostDevice):
    """A device that runs each operation in NumPy, and keeps weights in the file's layout."""

    description = numerics = "the NumPy oracle"

    def upload(self, weight: Weight, slices: Iterable[NDArray[np.uint8]], buffer: Buffer) -> None:
        offset = weight.offset
        for rows in slices:
            buffer.write(offset, rows.ravel())
            offset += rows.size

    def run(self, program: Program, bindings: Bindings, batch: Batch) -> None:
        step = OracleStep(program, bindings, batch)
        for op in program.ops:
            step.run(op)

    def abandon(self) -> None: ...

    def close(self) -> None: ...


def quantise(x: Array, terms: int = 1) -> Array:
    """Quantise each row of x to blocks of 32 integers with one scale, and return them as ACTIVATION_BLOCK records.

    `terms` is the bytes for each integer. A block's largest magnitude becomes 127 with one, and 127 × 256 with two.
    """
    values = x.reshape(len(x), -1, BLOCK_VALUES)
    scales = np.abs(values).max(axis=-1) / np.float32(127 * 256 ** (terms - 1))
    scales[scales <= 1e-30] = 0  # This avoids subnormals, which a GPU flushes to zero.
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
    return in_terms(np.rint(values * inverse[..., None]), scales, terms)


def in_terms(integers: Array, scales: Array, terms: int) -> Array:
    """Pack quantised integers and their scales into activation blocks of signed bytes.

    With two terms, each integer is split in two bytes, and a row's blocks of high bytes come before the low ones.
    """
    blocks = np.zeros((len(scales), terms, scales.shape[1]), ACTIVATION_BLOCK)
    for place, term in enumerate(blocks.swapaxes(0, 1)[::-1]):
        integers, low = np.divmod(integers + 128, 256)
        term["values"], term["scale"] = low - 128, scales * 256**place
    blocks["half_sums"] = blocks["values"].reshape(*blocks.shape, 2, -1).sum(axis=-1)
    blocks["scaled_sum"] = blocks["scale"] * blocks["half_sums"].sum(axis=-1).astype(np.float32)
    return blocks.reshape(len(scales), -1)


def _table_row(op: ops.Embed, row: Row) -> int:
    if op.lookup is ops.Lookup.TOKEN:
        return row.token & ~ops.SECOND_TEXT
    return min(row.position if op.lookup is ops.Lookup.POSITION else row.token // ops.SECOND_TEXT, op.table.rows - 1)


def _heads(x: Array, head_dim: int) -> Array:
    return x.reshape(len(x), -1, head_dim)


def _normed(x: Array, weight: Array | float, epsilon: float) -> Array:
    normed: Array = weight * x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
    return normed


def _silu(x: Array) -> Array:
    activated: Array = x * sigmoid(x)
    return activated


def _ungated(x: Array, function: Ungated) -> Array:
    result: Array
    match function:
        case Ungated.GELU_ERF:
            result = x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2)))
        case Ungated.GELU_TANH:
            result = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        case Ungated.TANH:
            result = np.tanh(x)
    return result


def _activated(gate: Array, up: Array, activation: Activation) -> Array:
    """Return the gated activation of a gate and an up projection. `Function` has the formulas."""
    gate, up = np.minimum(gate, activation.limit), np.clip(up, -activation.limit, activation.limit)
    result: Array
    match activation.function:
        case Function.SILU:
            result = _silu(gate) * up
        case Function.GELU:
            result = _ungated(gate, Ungated.GELU_TANH) * up
        case Function.SIGMOID:
            result = sigmoid(gate) * up
        case Function.GPT_OSS:
            result = gate * sigmoid(1.702 * gate) * (up + 1)
    return result


def _rope(a: Array, b: Array, angles: Array) -> None:
    """Apply RoPE in place: rotate each pair of an element of `a` and the same element of `b` by its angle.

    Both are [rows, heads, pairs]. `angles` holds each row's cosines and then its sines, which all heads share.
    """
    cos, sin = np.split(angles[:, None, :], 2, axis=-1)
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos


def _rope_positions(op: ops.Angles, rows: list[Row]) -> Array:
    """Return the position by which each pair of each row turns."""
    positions = np.array([[row.position + row.rope_shift] * op.frequencies.length for row in rows])
    positions[:, 1 : 3 * op.row_pairs : 3] += [[max(row.image_row, 0)] for row in rows]
    positions[:, 2 : 3 * op.column_pairs : 3] += [[row.image_column] for row in rows]
    return positions


def _view(buffer: Buffer, offset: int, nbytes: int) -> Array:
    assert isinstance(buffer, HostBuffer)
    return buffer.bytes[offset : offset + nbytes]


class OracleStep:
    """Runs a program's operations one at a time, on one batch."""

    def __init__(self, program: Program, bindings: Bindings, batch: Batch) -> None:
        self.program, self.bindings, self.batch = program, bindings, batch

    def run(self, op: ops.Op) -> None:
        rows = self.batch.rows
        if isinstance(op, DeepSeekOp):
            deepseek.run(self, op)
            return
        if isinstance(op, DFlashOp):
            dflash.run(self, op)
            return
        if isinstance(op, ops.StoreKV):
            attention.store_kv(self, op)
            return
        if isinstance(op, ops.CodeTiles):
            attention.code_tiles(self, op)
            return

        out = self.scratch(op.out)
        match op:
            case ops.Embed():
                out[:] = self.matrix(op.table, [_table_row(op, row) for row in rows])
            case ops.Angles():
                frequencies = self.vector(op.frequencies) / (self.vector(op.divisors) if op.divisors else 1)
                positions = np.array([[row.position] for row in rows])
                angles = _rope_positions(op, rows).astype(np.float32) * frequencies
                magnitudes = op.magnitude * (1 + op.temperature * np.log1p(positions // op.temperature_tokens))
                out[:] = magnitudes * np.hstack([np.cos(angles, dtype=float), np.sin(angles, dtype=float)])
            case ops.InsertImages():
                is_image = [row.image_row >= 0 for row in rows]
                out[is_image] = self.scratch(op.x)[is_image]
            case ops.Clamp():
                out[:] = np.clip(self.values(op.x), op.low, op.high)
            case ops.Norm():
                out[:] = _normed(self.values(op.x), self.vector(op.weight), op.epsilon)
            case ops.LayerNorm():
                x = self.values(op.x)
                y = _normed(x - x.mean(axis=-1, keepdims=True), self.vector(op.weight), op.epsilon)
                out[:] = y + (self.vector(op.bias) if op.bias else 0)
            case ops.Activate():
                out[:] = _ungated(self.values(op.out), op.function)
            case ops.NormGroups():
                groups = _heads(self.values(op.x), op.group_width)
                y = _normed(groups, self.vector(op.weight) if op.weight else 1, op.epsilon).reshape(out.shape)
                out[:] = out + y if op.accumulate else y
            case ops.Scale():
                y = op.factor * self.values(op.x) * (self.vector(op.weight) if op.weight else 1)
                y = y + (self.vector(op.bias) if op.bias else 0)
                out[:] = out + y if op.accumulate else y
            case ops.Hadamard() if op.is_inverse:
                out[:] = self.vector(op.signs) * hadamard(self.values(op.x), op.block_width)
            case ops.Hadamard():
                out[:] = hadamard(self.vector(op.signs) * self.values(op.x), op.block_width)
            case ops.SoftCap():
                out[:] = op.cap * np.tanh(self.values(op.out) / op.cap)
            case ops.Gather():
                picked = self.values(op.x)[:, self.vector(op.columns).astype(int)]
                out[:] = picked + (self.vector(op.bias) if op.bias else 0)
            case ops.GLU():
                out[:] = _activated(self.values(op.out), self.values(op.up), op.activation)
            case ops.Quantise():
                out[:] = quantise(self.scratch(op.x), op.out.terms)
            case ops.MatMul():
                y = self.values(op.x) @ self.matrix(op.weight).T + (self.vector(op.bias) if op.bias else 0)
                out[:] = out + y if op.accumulate else y
            case ops.MaskedMatMul():
                out[:] = self.values(op.x) @ self.matrix(op.weight).T + (self.vector(op.bias) if op.bias else 0)
                for logits, sampling in zip(out, self.batch.sampling_rows, strict=True):
                    if sampling.mask >= 0:
                        mask = self.batch.masks[sampling.mask].view(np.uint8)
                        logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -np.inf
            case ops.Rope():
                pairs = _heads(out, op.head_dim)[..., : op.angles.width]
                _rope(pairs[..., 0::2], pairs[..., 1::2], self.values(op.angles))
            case ops.Attend():
                attention.attend(self, op)
            case ops.SwiGLU():
                share = sigmoid(self.values(op.share)) if op.share else 1
                out[:] = _silu(self.values(op.out)) * self.values(op.up) * share
            case ops.Select():
                # In a followup, these index the rows of the step that it follows, which may outnumber its own.
                chosen = [sampling.row for sampling in self.batch.sampling_rows]
                out[:] = self.scratch(op.x, max(chosen, default=0) + 1)[chosen]
            case ops.Sample():
                outputs = zip(self.scratch(op.logits), self.batch.sampling_rows, strict=True)
                out[:, 0] = [sample(logits, sampling, self.batch) for logits, sampling in outputs]
            case ops.TopK():
                logits = self.values(op.logits)
                out["token"] = np.argsort(-logits, axis=1, kind="stable")[:, : op.out.width]
                exps = np.exp(logits - logits.max(axis=1, keepdims=True))
                out["probability"] = np.take_along_axis(exps / exps.sum(axis=1, keepdims=True), out["token"], axis=1)
            case ops.NormRope():
                x = self.values(op.x).reshape(len(out), op.out.width // op.head_dim, -1)[..., : op.head_dim]
                x = _normed(x, self.vector(op.weight), op.epsilon) if op.weight else x
                first_half, second_half = np.split(x[..., : op.angles.width], 2, axis=-1)
                _rope(first_half, second_half, self.values(op.angles))
                _heads(out, op.head_dim)[:] = x
            case ops.GateHeads():
                _heads(out, op.head_dim)[:] *= sigmoid(_heads(self.values(op.x), op.head_dim)[:, 1::2])
            case ops.GatedNorm():
                x = _normed(_heads(self.values(op.out), op.weight.length), self.vector(op.weight), op.epsilon)
                out[:] = x.reshape(out.shape) * _silu(self.values(op.gates))
            case ops.Convolve():
                x = self.values(op.x)
                for path, history in self.paths(op.history, -1, op.x.width):
                    out[path] = convolve(x[path], self.matrix(op.taps), history)
            case ops.DeltaRule():
                x, betas, alphas = _heads(self.values(op.x), op.head_dim), self.values(op.betas), self.values(op.alphas)
                for path, memory in self.paths(op.memory, -1, op.head_dim, op.head_dim):
                    rates = self.vector(op.rates)
                    out[path] = delta_rule(x[path], betas[path], alphas[path], rates, memory, op.is_grouped)
            case ops.Route():
                scores = self.values(op.scores)
                out["expert"] = np.argsort(-scores, axis=1, kind="stable")[:, : op.out.width]
                exps = np.exp(np.take_along_axis(scores - scores.max(axis=1, keepdims=True), out["expert"], axis=1))
                out["weight"] = exps / exps.sum(axis=1, keepdims=True)
            case ops.Dispatch():  # The oracle does not sort the rows by expert.
                self.scratch(op.plan)["expert"] = self.scratch(op.choices)["expert"]
                out[:] = np.tile(self.scratch(op.x), op.choices.width)
            case ops.ExpertProduct():
                y = self.expert_product(op)
                y = _activated(self.values(op.gate), y, op.activation) if op.gate else y
                out[:] = quantise(y.astype(np.float32)) if op.out.format is Format.BLOCKS else y
            case ops.Mix():
                weights = self.scratch(op.choices)["weight"]
                y = (weights[..., None] * _heads(self.values(op.x), op.out.width)).sum(axis=1)
                out[:] = out + y if op.accumulate else y
            case _:
                assert_never(op)

    def expert_product(self, op: ops.ExpertProduct) -> Array:
        chosen, x = self.scratch(op.plan)["expert"], _heads(self.values(op.x), op.weight.columns)
        y = np.empty((*chosen.shape, op.out.width // op.plan.width))
        for expert in np.unique(chosen):
            first = expert * (op.weight.rows // op.experts) + op.first_row
            y[chosen == expert] = x[chosen == expert] @ self.matrix(op.weight, [*range(first, first + y.shape[-1])]).T
        if op.scales:
            y *= self.vector(op.scales)[chosen, None]
        if op.bias:
            y += self.vector(op.bias).reshape(op.experts, -1)[chosen]
        return y.reshape(len(y), -1)

    def paths(self, state: Recurrent, *shape: int) -> Iterator[tuple[Array, Array]]:
        """Yield the row indices of each path through a recurrent layer, with the layer's starting state in `shape`.

        A sequence has one path, or one for each leaf of a draft tree that is being verified. Its stored state is zeroed
        first if it starts at position 0. The state is a writable view if the step is to update it, and otherwise a
        copy.
        """
        for run in self.batch.runs:
            stored = self.state(state, run).reshape(shape)
            if run.computed_tokens == 0:
                stored[:] = 0
            visited = np.array(self.batch.visited(run))
            for path in np.split(visited, np.flatnonzero(visited == run.first_row)[1:]):
                yield path, stored if run.advances else stored.copy()

    def state(self, state: Recurrent, run: Run) -> Array:
        """Return a writable view of one layer's recurrent state, for the sequence of `run`."""
        assert run.recurrent is not None
        return _view(run.recurrent.buffer, state.offset, state.nbytes).view(np.float32)

    def write(self, rows: Rows, values: Array) -> None:
        """Write a row of floats to each row that the batch uses of a scratch operand, quantised if necessary."""
        out, values = self.scratch(rows), values.reshape(-1, rows.width)
        out[:] = quantise(values.astype(np.float32)) if rows.format is Format.BLOCKS else values

    def scratch(self, rows: Rows, count: int | None = None) -> Array:
        """Return a writable view of the scratch operand `rows`: its first `count` rows, or else all the batch uses."""
        count = count or len(self.batch.rows if rows.extent is Extent.ROWS else self.batch.sampling_rows)
        raw = _view(self.bindings.scratch, self.program.offsets[rows], count * rows.row_bytes)
        dtype: np.dtype[Any] = rows.format.value
        return raw.view(dtype).reshape(count, -1)

    def values(self, rows: Rows) -> Array:
        """Return a float64 copy of the rows that the batch uses of a scratch operand, dequantised if necessary."""
        stored = self.scratch(rows)
        if rows.format is Format.BLOCKS:
            stored = (stored["values"] * stored["scale"][..., None].astype(np.float64)).reshape(
                len(stored), rows.terms, -1
            )
            stored = stored.sum(axis=1)
        return stored.astype(np.float64)

    def vector(self, vector: Vector) -> Array:
        return _view(self.bindings.weights[vector.group], vector.offset, vector.nbytes).view(np.float32)

    def matrix(self, matrix: Matrix, chosen_rows: list[int] | None = None) -> Array:
        """Return a weight matrix, or only its chosen rows, dequantised."""
        raw = _view(self.bindings.weights[matrix.group], matrix.offset, matrix.tensor.nbytes).reshape(matrix.rows, -1)
        return dequantise(raw if chosen_rows is None else raw[chosen_rows], matrix.type)

    def page(self, kv: Paged, row: Row, index: int) -> Array:
        """Return a view of one layer's cache in page `index` of the row's sequence, as [token or entry, bytes].

        KVarN's is flat. A page that has left its window reads as bytes of 0xFF, which are not-a-number in f16.
        """
        page = self.batch.page(kv.kind.table, row.first_page + index)
        if page is None:
            raw: Array = np.full(kv.nbytes, 0xFF, np.uint8)
        else:
            raw = _view(page.slab.lease.buffer, page.offset + kv.offset, kv.nbytes)
        if not isinstance(kv, PagedKV):
            return raw.reshape(-1, 2 * kv.width)
        return raw if kv.kv_config.is_kvarn else raw.reshape(kv.kind.page_tokens, -1)
