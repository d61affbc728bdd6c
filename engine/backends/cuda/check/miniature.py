"""Shrinks operations to small sizes, so that NumPy can compute their results in milliseconds.

Weight types, head sizes, cache types and the number of query heads for each KV head stay as they are. The numbers of
heads and experts shrink, and so do the rows and columns of each matrix.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from engine.files import Tensor
from engine.programs import ops
from engine.programs.activations import Activation
from engine.programs.deepseek_ops import DeepSeekOp, RouteBySoftplus
from engine.programs.dflash_ops import ConvolveBlock, EmbedCandidates, MapTokens
from engine.programs.operands import (
    ALIGNMENT_BYTES,
    BLOCK_VALUES,
    Format,
    Matrix,
    PagedKV,
    PagedVectors,
    Recurrent,
    Rows,
    Vector,
    Weight,
)
from engine.units import ceil_div, round_up

MAX_BLOCK_WEIGHTS = 256
MIN_VOCABULARY = 4400  # More tokens than the sampler's shortlist holds.
MAX_TABLE_ROWS = 70  # Two panels and a part of a third.
SPARE_EXPERTS = 2
# These are small enough for a trial's positions and values to pass them.
MAX_TEMPERATURE_TOKENS, MAX_ACTIVATION_LIMIT, MAX_TAIL_TOKENS = 50, 1.0, 130

Sized = Rows | PagedKV | PagedVectors | Recurrent
Router = ops.Route | RouteBySoftplus


class Scale(NamedTuple):
    """The widths that the start-up check shrinks tensors towards: `columns` for a matmul's input, `width` for others.

    A tensor that is already narrower keeps its width.
    """

    columns: int
    width: int  # For operands that are not the input of a matmul.


# Nine blocks of a K-quant give split-K uneven shares, and nine panels leave a tile partly empty. The larger scales are
# for the kernels that are only chosen for larger matrices.
SCALES = (Scale(2304, 288), Scale(2304, 1056), Scale(8192, 8192))


class Miniature:
    """A shrunken copy of some operations, with the layout of their weights, KV page and recurrent state.

    All the weights share one lease. The layers' KV is packed into one page, and their state into one buffer.
    """

    def __init__(self, operations: Sequence[ops.Op], scale: Scale) -> None:
        self.weights: list[Weight] = []
        self.weight_bytes = self.page_bytes = self.recurrent_bytes = 0
        self.copies: dict[Any, Any] = {}  # Maps each real piece of scratch or state to its shrunken copy.
        has_experts = any(isinstance(op, ops.ExpertProduct) for op in operations)
        for group in _groups(operations):
            numerator, denominator = _ratio(group, operations, scale, has_experts)
            for operand in sorted(group, key=lambda each: bool(_tails([each]))):  # A tail comes before its cache.
                self.copies[operand] = self._shrunk(operand, numerator, denominator)
        self._experts = next((self.copies[op.scores].width for op in operations if isinstance(op, Router)), 0)
        self._vocabulary = next((self.copies[op.logits].width for op in operations if isinstance(op, ops.TopK)), 0)
        self.ops = [self._copy(op) for op in operations]

    def _shrunk(self, operand: Sized, numerator: int, denominator: int) -> Sized:
        if isinstance(operand, Rows):
            return replace(operand, width=operand.width * numerator // denominator)
        if isinstance(operand, PagedKV):
            heads = operand.heads * numerator // denominator
            kv_config = replace(operand.kv_config, tail_tokens=min(operand.kv_config.tail_tokens, MAX_TAIL_TOKENS))
            tail = operand.tail and self.copies[operand.tail]
            kv = replace(operand, heads=heads, offset=self.page_bytes, kv_config=kv_config, tail=tail)
            self.page_bytes += round_up(kv.nbytes, ALIGNMENT_BYTES)
            return kv
        if isinstance(operand, PagedVectors):
            vectors = replace(operand, offset=self.page_bytes)
            self.page_bytes += round_up(vectors.nbytes, ALIGNMENT_BYTES)
            return vectors
        state = Recurrent(operand.length * numerator // denominator, self.recurrent_bytes)
        self.recurrent_bytes += round_up(state.nbytes, ALIGNMENT_BYTES)
        return state

    def _copy(self, real: ops.Op) -> ops.Op:
        changes: dict[str, Any] = {name: self.copies[each] for name, each in vars(real).items() if _is_sized(each)}
        op = replace(real, **changes)
        match op:
            case RouteBySoftplus():  # Some rows of a random table repeat an expert, as a pruned model's do.
                experts = np.random.default_rng(0).integers(0, op.scores.width, MAX_TABLE_ROWS * op.out.width)
                table = op.table and self._vector(replace(op.table, source=experts.astype(np.float32)))
                return replace(op, bias=op.bias and self._vector(op.bias, op.scores.width), table=table)
            case _ if isinstance(op, DeepSeekOp):
                changes = {name: self._vector(each) for name, each in vars(op).items() if isinstance(each, Vector)}
                return replace(op, **changes)
            case ops.Scale() if op.weight and op.bias:
                return replace(op, weight=self._vector(op.weight), bias=self._vector(op.bias, op.out.width))
            case ops.Embed():
                return replace(op, table=self._matrix(op.table, min(op.table.rows, MAX_TABLE_ROWS), op.out.width))
            case EmbedCandidates():
                return replace(op, table=self._matrix(op.table, self._vocabulary, op.table.columns))
            case MapTokens():
                shuffled = np.random.default_rng(0).permutation(self._vocabulary).astype(np.float32)
                return replace(op, table=self._vector(replace(op.table, source=shuffled)))
            case ConvolveBlock():
                return replace(op, base=self._vector(op.base, 2 * op.taps * op.out.width))
            case ops.Angles():
                divisors = op.divisors and self._vector(op.divisors)
                tokens = min(op.temperature_tokens, MAX_TEMPERATURE_TOKENS)
                return replace(
                    op, frequencies=self._vector(op.frequencies), divisors=divisors, temperature_tokens=tokens
                )
            case ops.NormGroups():
                assert isinstance(real, ops.NormGroups)
                width = op.out.width if real.group_width == real.out.width else op.group_width
                return replace(op, weight=op.weight and self._vector(op.weight, width), group_width=width)
            case ops.Gather():
                assert not isinstance(op.columns.source, Tensor)
                columns = self._vector(replace(op.columns, source=op.columns.source % op.x.width), op.out.width)
                return replace(op, columns=columns, bias=op.bias and self._vector(op.bias, op.out.width))
            case ops.Clamp():
                return replace(op, low=-MAX_ACTIVATION_LIMIT, high=MAX_ACTIVATION_LIMIT / 2)
            case ops.GLU():
                return replace(op, activation=_tightened(op.activation))
            case ops.Attend():
                # Gemma 4 has small queries instead of a scale. Random ones would magnify the tensor cores' rounding.
                sinks = op.sinks and self._vector(op.sinks, op.out.width // op.kv.head_dim)
                return replace(op, scale=min(op.scale, op.kv.head_dim**-0.5), sinks=sinks)
            case ops.Norm():
                return replace(op, weight=self._vector(op.weight, op.out.width))
            case ops.LayerNorm():
                bias = op.bias and self._vector(op.bias, op.out.width)
                return replace(op, weight=self._vector(op.weight, op.out.width), bias=bias)
            case ops.NormRope() | ops.GatedNorm() | ops.Scale() if op.weight:
                return replace(op, weight=self._vector(op.weight))
            case ops.MatMul() | ops.MaskedMatMul():
                bias = op.bias and self._vector(op.bias, op.out.width)
                return replace(op, weight=self._matrix(op.weight, op.out.width, op.x.width), bias=bias)
            case ops.Hadamard():
                return replace(op, signs=self._vector(op.signs, op.out.width))
            case ops.Convolve():
                return replace(op, taps=self._matrix(op.taps, op.x.width, op.taps.columns))
            case ops.DeltaRule():
                return replace(op, rates=self._vector(op.rates, op.betas.width))
            case ops.Dispatch():
                return replace(op, experts=self._experts)
            case ops.ExpertProduct():
                assert isinstance(real, ops.ExpertProduct)
                real_rows, rows = real.out.width // op.plan.width, op.out.width // op.plan.width
                stacked_rows = self._experts * rows * (op.weight.rows // op.experts // real_rows)
                weight = self._matrix(op.weight, stacked_rows, op.x.width // op.plan.width)
                return replace(
                    op,
                    weight=weight,
                    experts=self._experts,
                    first_row=op.first_row // real_rows * rows,
                    activation=_tightened(op.activation),
                    bias=op.bias and self._vector(op.bias, self._experts * rows),
                    scales=op.scales and self._vector(op.scales, self._experts),
                )
        return op

    def _matrix(self, real: Matrix, rows: int, columns: int) -> Matrix:
        self._place(matrix := Matrix(replace(real.tensor, shape=(rows, columns)), 0, self.weight_bytes))
        return matrix

    def _vector(self, real: Vector, length: int | None = None) -> Vector:
        source = real.source
        if isinstance(source, Tensor) and length:
            source = replace(source, shape=(length,))
        self._place(vector := Vector(source if isinstance(source, Tensor) else source[:length], 0, self.weight_bytes))
        return vector

    def _place(self, weight: Weight) -> None:
        self.weights.append(weight)
        self.weight_bytes += round_up(weight.nbytes, ALIGNMENT_BYTES)


def _tightened(activation: Activation) -> Activation:
    has_limit = math.isfinite(activation.limit)
    return activation._replace(limit=min(activation.limit, MAX_ACTIVATION_LIMIT)) if has_limit else activation


def _is_sized(operand: object) -> bool:
    return isinstance(operand, Sized)


def _tails(operands: Iterable[Sized]) -> list[PagedKV]:
    return [each.tail for each in operands if isinstance(each, PagedKV) and each.tail]


def _ties(op: ops.Op) -> Iterator[list[Sized]]:
    """Yield groups of the operation's scratch, KV and state operands, such that a group must shrink by one ratio.

    A test's small copy of the operation is otherwise not valid. Each such operand is in one group, and weights are in
    none.
    """
    apart = {"angles", "share", "choices", "plan"}
    if isinstance(op, ops.MatMul | ops.MaskedMatMul | ops.ExpertProduct | ops.Gather):
        apart.add("x")
    if isinstance(op, ops.Sample | ops.TopK | Router):
        apart.add("out")
    operands = {name: operand for name, operand in vars(op).items() if _is_sized(operand)}
    yield [*(operand for name, operand in operands.items() if name not in apart), *_tails(operands.values())]
    yield from ([operand] for name, operand in operands.items() if name in apart)


def _groups(operations: Sequence[ops.Op]) -> list[list[Sized]]:
    groups: list[list[Sized]] = []
    for tied in (tied for op in operations for tied in _ties(op)):
        joined = [each for group in groups if not set(group).isdisjoint(tied) for each in group]
        groups = [*(group for group in groups if set(group).isdisjoint(tied)), list(dict.fromkeys([*joined, *tied]))]
    return groups


def _ratio(group: Sequence[Sized], operations: Sequence[ops.Op], scale: Scale, has_experts: bool) -> tuple[int, int]:
    """Return the fraction (numerator, denominator) by which to multiply a group of operands' sizes for a small test.

    It brings the widest down to about `scale`, keeping whole heads, at least two, and any partial quantisation block.
    Rope's angles, tensors of indices and the operands of DeepSeek-V4's operations keep their size. With `has_experts`,
    a router's scores shrink to a few more than it chooses.
    """
    widths = {rows: rows.width for rows in group if isinstance(rows, Rows)}
    head_counts, multiplied, target = [], set(), scale.width
    for op in operations:
        match op:
            case ops.Angles(out=rows) | ops.Rope(angles=rows) | ops.NormRope(angles=rows) if rows in widths:
                return 1, 1
            case ops.Route() | RouteBySoftplus() if op.scores in widths and has_experts:
                return min(op.out.width + SPARE_EXPERTS, op.scores.width), op.scores.width
            case _ if isinstance(op, DeepSeekOp) and any(each in group for each in vars(op).values()):
                return 1, 1
            case ops.Sample() | ops.TopK() if op.logits in widths:
                target = max(target, MIN_VOCABULARY)
            case ops.Rope() | ops.NormRope() | ops.GateHeads() if op.out in widths:
                head_counts.append(op.out.width // op.head_dim)
            case ops.NormGroups() if op.out in widths and op.group_width < op.out.width:
                head_counts.append(op.out.width // op.group_width)
            case ConvolveBlock() if op.out in widths:
                head_counts.append(op.out.width // op.group_width)
            case ops.GatedNorm() if op.out in widths:
                head_counts.append(op.out.width // op.weight.length)
            case ops.Hadamard() if op.out in widths:
                head_counts.append(op.out.width // op.block_width)
            case ops.DeltaRule() if op.out in widths:
                head_counts.append(op.key_heads)
            case ops.Embed() if op.out in widths:
                multiplied.add(op.out)
            case ops.Dispatch() | ops.ExpertProduct() if op.out in widths:
                widths[op.out] = op.out.width // op.plan.width
        if isinstance(op, ops.MatMul | ops.MaskedMatMul | ops.ExpertProduct) and op.x in widths:
            multiplied.add(op.x)
    if any(rows.format not in (Format.F32, Format.BLOCKS) for rows in widths):
        return 1, 1
    head_counts += [kv.heads for kv in group if isinstance(kv, PagedKV)]
    if multiplied or any(rows.format is Format.BLOCKS for rows in widths):
        target = max(target, scale.columns)

    def keeps_remainder(rows: Rows, width: int) -> bool:
        has_blocks = rows.format is Format.BLOCKS or not head_counts
        if rows in multiplied:
            return (width - widths[rows]) % MAX_BLOCK_WEIGHTS == 0
        return not has_blocks or (width - widths[rows]) % BLOCK_VALUES == 0

    units = math.gcd(*head_counts, *widths.values())
    # Keep at least two heads, or a wrong head index would go unnoticed.
    fewest = min(max(ceil_div(target * units, max(widths.values())), 2), units)
    counts = range(fewest, units + 1)
    return next(n for n in counts if all(keeps_remainder(*each) for each in _scaled(widths, n, units))), units


def _scaled(widths: dict[Rows, int], numerator: int, denominator: int) -> Iterator[tuple[Rows, int]]:
    return ((rows, width * numerator // denominator) for rows, width in widths.items())
