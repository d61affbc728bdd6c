"""A program, as the array of records that the C side walks."""

import ctypes
from collections.abc import Iterator
from typing import assert_never

from engine.backends.cpu import abi
from engine.backends.cpu.abi import Kind
from engine.programs import ops
from engine.programs.operands import Extent, PagedKV, Rows, Weight
from engine.programs.program import Program

SCRATCH_LEASE, FIRST_WEIGHT_LEASE = 0, 1


def lower(program: Program) -> ctypes.Array[abi.Op]:
    records = (abi.Op * len(program.ops))(*(_record(program, op) for op in program.ops))
    for record, waits in zip(records, _must_wait(program), strict=True):
        record.waits = waits
    return records


def _record(program: Program, op: ops.Op) -> abi.Op:
    def place(operand: Rows | Weight | None) -> abi.Operand:
        if operand is None:
            return abi.Operand(-1, 0)
        if isinstance(operand, Rows):
            return abi.Operand(SCRATCH_LEASE, program.offsets[operand])
        return abi.Operand(FIRST_WEIGHT_LEASE + operand.group, operand.offset)

    def record(
        kind: Kind,
        x: Rows | None = None,
        other: Rows | Weight | None = None,
        weight: Weight | None = None,
        kv: PagedKV | None = None,
        **settings: float,
    ) -> abi.Op:
        made = abi.Op(kind, x=place(x), other=place(other), weight=place(weight), **settings)
        if x:
            made.x_width = x.width
        if isinstance(op.out, Rows):
            made.out, made.out_width, made.on_outputs = place(op.out), op.out.width, op.out.extent is Extent.OUTPUTS
        if kv:
            made.kv_heads, made.head_dim, made.kv_offset = kv.heads, kv.head_dim, kv.offset
        return made

    match op:
        case ops.Embed():
            return record(Kind.EMBED, weight=op.table, type=op.table.type.gguf_id)
        case ops.Angles():
            return record(Kind.ANGLES, other=op.divisors, weight=op.frequencies, scalar=op.magnitude)
        case ops.Norm():
            return record(Kind.NORM, op.x, weight=op.weight, scalar=op.epsilon)
        case ops.Quantise():
            return record(Kind.QUANTISE, op.x, terms=op.out.terms)
        case ops.Product():
            settings = {"type": op.weight.type.gguf_id, "terms": op.x.terms, "accumulate": op.accumulate}
            return record(Kind.PRODUCT, op.x, op.bias, op.weight, None, **settings)
        case ops.Rotate():
            return record(Kind.ROTATE, op.angles, head_dim=op.head_dim)
        case ops.Store():
            return record(Kind.STORE, op.keys, op.values, kv=op.out)
        case ops.Attend():
            return record(Kind.ATTEND, op.queries, kv=op.kv, scalar=op.scale)
        case ops.Gate():
            return record(Kind.GATE, op.up)
        case ops.Select():
            return record(Kind.SELECT, op.x)
        case ops.Sample():
            return record(Kind.SAMPLE, op.logits, op.work)
        case _:
            assert_never(op)


def _must_wait(program: Program) -> Iterator[bool]:
    """Products of one input are the bulk of a step, and need not wait for each other: threads flow on to the next."""
    previous: ops.Op | None = None
    for op in program.ops:
        siblings = isinstance(op, ops.Product) and isinstance(previous, ops.Product) and op.x is previous.x
        yield not siblings or any(product.accumulate for product in (op, previous) if isinstance(product, ops.Product))
        previous = op
