"""A program, as the array of records that the C side walks."""

import ctypes
from collections.abc import Iterator

from engine.backends.records import Op, record
from engine.programs import ops
from engine.programs.program import Program


def lower(program: Program) -> ctypes.Array[Op]:
    records = (Op * len(program.ops))(*(record(program, op) for op in program.ops))
    for each, waits in zip(records, _must_wait(program), strict=True):
        each.waits = waits
    return type(records).from_buffer_copy(records)  # ctypes keeps five times its size in notes on how it was made.


def _must_wait(program: Program) -> Iterator[bool]:
    """Products of one input are the bulk of a step, and need not wait for each other: threads flow on to the next."""
    previous: ops.Op | None = None
    for op in program.ops:
        siblings = isinstance(op, ops.Product) and isinstance(previous, ops.Product) and op.x is previous.x
        yield not siblings or any(product.accumulate for product in (op, previous) if isinstance(product, ops.Product))
        previous = op
