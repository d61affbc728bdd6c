"""Cuts a program into short runs of operations that can each run alone, for the start-up check of the kernels.

Together, these excerpts launch every kernel that the whole program does.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from engine.programs import deepseek_ops, ops
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Format, Matrix, PagedKV, PagedVectors, Recurrent, Rows, Vector
from engine.programs.program import Program

RANKED_TOKENS = 70  # The vocabulary of made-up candidates: two panels of a table, and a part of a third.

_Norm = ops.Norm | ops.LayerNorm


def describe(op: ops.Op) -> tuple[object, ...]:
    """Return a key of an operation's kind, settings and operand types and sizes, equal in layers of the same form."""

    def of(operand: object) -> Hashable:
        match operand:
            case Rows():
                return operand.extent, operand.width, operand.format, operand.terms
            case Matrix():
                return operand.type, operand.rows, operand.columns
            case Vector() | Recurrent():
                return operand.length
            case PagedKV():
                return operand.heads, operand.head_dim, operand.kv_config, operand.kind.page_tokens
            case PagedVectors():
                return operand.width, operand.tokens_per_entry
        return operand

    return type(op), *map(of, vars(op).values())


def distinct_excerpts(program: Program) -> dict[Hashable, Program]:
    """Cut a program into a few short programs that together launch the same kernels as it does.

    Each runs from one norm up to the next but one, since a fusion may cross the norm between. Each is keyed by its
    operations' kinds, settings and sizes, and only one is kept for a key, so a deep model has no more than a shallow
    one.
    """
    operations = program.ops
    has_norms = any(isinstance(op, _Norm) for op in operations)  # A rollback program has no norms.
    openers = _Norm if has_norms else ops.StoreKV | ops.Convolve | deepseek_ops.StoreVectors
    opening = (index for index, op in enumerate(operations) if isinstance(op, openers) and not _follows_its_tail(op))
    starts = sorted({0, *opening})
    ends, uses = [*starts[2:], len(operations)], count_uses(operations)
    descriptions, found = list(map(describe, operations)), dict[Hashable, Program]()
    for start, end in zip(starts, ends, strict=False):
        excerpt = operations[start:end]
        temporaries = temporaries_of(excerpt, program, uses)
        key = (*descriptions[start:end], *(op.out in temporaries for op in excerpt))
        found.setdefault(key, replace(program, ops=excerpt, temporaries=temporaries))
    return found


def count_uses(operations: Sequence[ops.Op]) -> Counter[Rows]:
    """Return how many times these operations use each piece of scratch."""
    return Counter(rows for op in operations for rows in ops.scratch_of(op))


def temporaries_of(excerpt: Sequence[ops.Op], program: Program, uses: Counter[Rows]) -> set[Rows]:
    """Return the scratch tensors that only `excerpt` uses, and that nothing reads after the program.

    `excerpt` is a part of `program`, and `uses` counts each tensor's uses in the whole program.
    """
    return {rows for rows, count in count_uses(excerpt).items() if count >= uses[rows] and rows in program.temporaries}


def self_contained(operations: Sequence[ops.Op], start: int, end: int) -> list[ops.Op]:
    """Return operations[start:end], extended so that it runs on random float inputs and all its writes can be seen.

    Operations are added before it to quantise its inputs, rank them, route them to experts and store them in the KV
    cache. An Attend is added after it for any KV that it stores and does not read.
    """
    # A cache and its tail are only written together.
    start -= _follows_its_tail(operations[start])
    end += end < len(operations) and _follows_its_tail(operations[end])
    excerpt = list(operations[start:end])
    # Rows that are sorted by expert can only come from a Dispatch.
    for op in reversed(operations[:start]):
        if isinstance(op, ops.Dispatch | ops.ExpertProduct) and any(op.out in ops.scratch_of(each) for each in excerpt):
            excerpt.insert(0, op)

    before: list[ops.Op] = []
    written: set[object] = set()
    for op in excerpt:
        for rows in ops.scratch_of(op):
            if rows is op.out or rows in written:
                continue
            if rows.format is Format.BLOCKS:
                before.append(ops.Quantise(replace(rows, format=Format.F32, terms=1), rows))
            elif rows.format is Format.TOP_K:
                before.append(ops.TopK(Rows(rows.extent, RANKED_TOKENS), rows))
            elif rows.format is Format.CHOICES and isinstance(op, ops.Dispatch):
                before.append(route := ops.Route(Rows(rows.extent, op.experts), rows))
                if not any(isinstance(each, ops.Route) and each.out is rows for each in operations):
                    # The model's Dispatch is launched alone, so this keeps the Route from being fused with it.
                    before.append(ops.Scale(route.scores, 1.0, None, False, route.scores))
            written.add(rows)
        if isinstance(op, ops.Attend) and op.kv not in written:
            before += stores_into(op.kv)
        written.add(op.out)

    # A page's layout is private to the kernels, so a StoreKV is checked by attending to what it stored.
    attended = {op.kv for op in excerpt if isinstance(op, ops.Attend)}
    unseen = [kv for kv in caches_written(excerpt) if kv not in attended]
    return [*before, *excerpt, *map(_attend_to, unseen)]


def caches_written(operations: Sequence[ops.Op]) -> list[PagedKV]:
    """Return the KV caches that these operations write. A tail counts as a part of its cache."""
    caches = [op.out for op in operations if isinstance(op.out, PagedKV)]
    return [kv for kv in caches if not any(kv is other.tail for other in caches)]


def stores_into(kv: PagedKV) -> list[ops.Op]:
    """Return the operations that write keys and values from new scratch into this layer's KV cache."""
    step, keys = Builder(), Rows(Extent.ROWS, kv.heads * kv.head_dim)
    step.store_kv(keys, replace(keys), kv)
    return step.ops


def _follows_its_tail(op: ops.Op) -> bool:
    return isinstance(op.out, PagedKV) and op.out.tail is not None


def _attend_to(kv: PagedKV) -> ops.Attend:
    queries = Rows(Extent.ROWS, kv.heads * kv.head_dim)
    return ops.Attend(queries, kv, kv.head_dim**-0.5, replace(queries))
