"""A program as kernel launches: which operations fuse, which kernel takes each, and on what grid.

Grids are sized for the program's shape. Blocks that find no live row return at once.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple, assert_never

from engine.backends import records
from engine.backends.cuda.footprint import SPLITS, splits_context
from engine.backends.cuda.modules import (
    COMMON,
    DELTA_NET,
    HEADS,
    RANK,
    ROUTING,
    Module,
    attention_module,
    experts_module,
    padded_head_dim,
    weights_module,
)
from engine.backends.cuda.tiles import FEW_ROWS, Task, Tile, candidates, measured_rows
from engine.programs import ops
from engine.programs.operands import BLOCK_VALUES, MAX_DELTA_DIM, PANEL_ROWS, Extent, Matrix, Rows
from engine.programs.program import Program
from engine.units import ceil_div

WARP, THREADS = 32, 256
NORM_THREADS, THIN_THREADS, SAMPLE_THREADS, RANK_THREADS = 512, 512, 1024, 1024
ATTENTION_THREADS, TILE_QUERIES = 128, 64
MOST_SIBLINGS = 3
LEAST_TUNED_WEIGHTS = 2**21  # A smaller product takes little longer than its launch, whatever its tile.
EXPERT_TILE_ROWS = 16
MOST_WHOLE_HEAD_ROWS = 16  # With more, sharing a DeltaNet's head among blocks is worth a launch for its norm.
MOST_RUNS_AT_ONCE = 8  # Enough to fill a card. Most steps have few, and even an idle block takes time.


class Launch(NamedTuple):
    module: Module
    kernel: str
    grid: tuple[int, ...]
    threads: int
    ops: tuple[records.Op, ...]  # The kernel's arguments, before the step.
    task: Task | None = None  # If it is a product that has a choice of tiles.

    def retiled(self, tile: Tile) -> "Launch":
        assert self.task is not None
        grid = tile.grid(self.task.rows, self.task.out_widths)
        return self._replace(module=tile.module, kernel=tile.kernel, grid=grid, threads=tile.threads)


def launches_of(program: Program, chosen: Mapping[Task, Tile] | None = None) -> list[Launch]:
    return list(_Lowering(program, chosen or {}))


def _is_thin(weight: Matrix) -> bool:
    return weight.rows <= 512 and weight.columns >= 1024


class _Lowering:
    def __init__(self, program: Program, chosen: Mapping[Task, Tile]) -> None:
        self.program, self.chosen = program, chosen
        self.pending = deque(program.ops)

    def __iter__(self) -> Iterator[Launch]:
        while self.pending:
            match op := self.pending.popleft():
                case ops.Embed():
                    module, kernel = weights_module(op.table.type), f"embed<{op.table.type.name}>"
                    yield Launch(module, kernel, (self.rows(op.out),), THREADS, (self.record(op),))
                case ops.Angles():
                    yield self.by_value(COMMON, "angles", op.out, self.record(op))
                case ops.Norm():
                    rows = self.rows(op.out)
                    grid = (rows, ceil_div(op.out.width, NORM_THREADS) if rows <= FEW_ROWS else 1)
                    yield Launch(COMMON, "rms_norm", grid, NORM_THREADS, (self.with_quantise(op),))
                case ops.Quantise():
                    yield self.by_value(COMMON, "quantise", op.x, self.record(op))
                case ops.Product():
                    yield self.product(op)
                case ops.Store() if op.out.caching.is_quantised:
                    module = attention_module(padded_head_dim(op.out.head_dim), op.out.caching)
                    yield self.by_value(module, "encode_and_store", op.keys, self.record(op))
                case ops.Rotate() | ops.Store():
                    yield self.rotate_and_store(op)
                case ops.Attend():
                    yield from self.attend(op)
                case ops.Gate():
                    yield self.by_value(COMMON, "gate", op.out, self.with_quantise(op))
                case ops.Select():
                    yield self.by_value(COMMON, "select_outputs", op.out, self.record(op))
                case ops.Sample():
                    yield Launch(COMMON, "sample", (self.rows(op.out),), SAMPLE_THREADS, (self.record(op),))
                case ops.Rank():
                    yield Launch(RANK, "rank", (self.rows(op.out),), RANK_THREADS, (self.record(op),))
                case ops.TurnHeads():
                    yield self.turn_heads(op)
                case ops.GateHeads():
                    yield self.by_value(HEADS, "gate_heads", op.out, self.with_quantise(op))
                case ops.Convolve():
                    yield self.by_value(DELTA_NET, "convolve", op.out, self.record(op))
                case ops.DeltaRule():
                    yield self.delta_rule(op)
                case ops.GatedNorm():
                    yield self.by_head(DELTA_NET, "gated_norm", self.gated_norm(op))
                case ops.Route() | ops.Dispatch():
                    yield self.route_and_dispatch(op)
                case ops.ExpertProduct():
                    yield self.expert_product(op)
                case ops.Mix():
                    yield self.by_value(ROUTING, "mix", op.out, self.record(op))
                case _:
                    assert_never(op)

    def rows(self, scratch: Rows) -> int:
        return self.program.shape.rows_of(scratch)

    def record(self, op: ops.Op) -> records.Op:
        return records.record(self.program, op)

    def by_value(self, module: Module, kernel: str, scratch: Rows, *fused: records.Op) -> Launch:
        return Launch(module, kernel, (self.rows(scratch), ceil_div(scratch.width, THREADS)), THREADS, fused)

    def by_head(self, module: Module, kernel: str, *fused: records.Op) -> Launch:
        heads = sum(op.out_width // op.head_dim for op in fused if op.head_dim)
        return Launch(module, kernel, (self.program.shape.rows, ceil_div(heads * WARP, THREADS)), THREADS, fused)

    def with_quantise(self, op: ops.Op) -> records.Op:
        """The record of `op`, which takes over the next operation if that quantises its result."""
        record = self.record(op)
        if self.pending and isinstance(self.pending[0], ops.Quantise) and self.pending[0].x is op.out:
            quantise = self.record(self.pending.popleft())
            record.blocks, record.terms = quantise.blocks, quantise.terms
        return record

    def product(self, op: ops.Product) -> Launch:
        block_type, rows, siblings = op.weight.type, self.rows(op.x) * op.x.terms, self.siblings(op)
        out_widths, task = tuple(each.weight.rows for each in siblings), None
        if block_type.is_float:
            module, block_rows = weights_module(block_type), 1 if rows == 1 else 8
            tile = Tile(module, f"product_float<{block_type.name}, {block_rows}>", block_rows)
            if all(_is_thin(each.weight) for each in siblings):
                tile = Tile(module, f"product_thin<{block_type.name}, {block_rows}>", block_rows, 1, THIN_THREADS, 4)
        else:
            tile, *others = candidates(block_type, rows)
            # The output head runs once a step and fills any card, and measuring it would need room for the logits.
            if others and op.x.extent is Extent.ROWS and sum(out_widths) * op.weight.columns >= LEAST_TUNED_WEIGHTS:
                task = Task(block_type, out_widths, op.weight.columns, measured_rows(rows))
                tile = self.chosen.get(task, tile)
        fused = (*map(self.record, siblings), *[records.absent()] * (MOST_SIBLINGS - len(siblings)))
        return Launch(tile.module, tile.kernel, tile.grid(rows, out_widths), tile.threads, fused, task)

    def siblings(self, first: ops.Product) -> list[ops.Product]:
        """`first`, and the products right after it that can share its launch."""
        found = [first]
        while len(found) < MOST_SIBLINGS and self.pending and isinstance(op := self.pending[0], ops.Product):
            if op.x is not first.x or op.weight.type is not first.weight.type or op.accumulate:
                break
            found.append(op)
            self.pending.popleft()
        return found

    def rotate_and_store(self, first: ops.Rotate | ops.Store) -> Launch:
        head_dim = first.head_dim if isinstance(first, ops.Rotate) else first.out.head_dim
        self.pending.appendleft(first)
        fused = [records.absent() for _ in range(3)]
        for index in range(3):
            match self.pending[0] if self.pending else None:
                case ops.Rotate() as op if index < 2 and op.head_dim == head_dim:
                    fused[index] = self.record(self.pending.popleft())
                case ops.Store() as op if (
                    index == 2 and op.out.head_dim == head_dim and not op.out.caching.is_quantised
                ):
                    fused[index] = self.record(self.pending.popleft())
        heads = max(fused[0].out_width, fused[1].out_width, fused[2].x_width) // head_dim
        grid = (self.program.shape.rows, ceil_div(heads * ceil_div(head_dim, 2), THREADS))
        return Launch(COMMON, "rotate_and_store", grid, THREADS, tuple(fused))

    def attend(self, op: ops.Attend) -> Iterator[Launch]:
        padded_dim, rows, split = padded_head_dim(op.kv.head_dim), self.rows(op.out), splits_context(self.program)
        module = attention_module(padded_dim, op.kv.caching)
        record, gate = self.record(op), records.absent()
        if split:
            match self.pending[0] if self.pending else None:
                case ops.GateHeads() as after if after.out is op.out and after.head_dim == op.kv.head_dim:
                    gate = self.record(self.pending.popleft())
            record = self.with_quantise(op)
            record.other = records.Operand(records.SCRATCH_LEASE, self.program.scratch_bytes)
        tiles = ceil_div(rows * op.out.width // (op.kv.heads * op.kv.head_dim), TILE_QUERIES)
        blocks = min(rows, 2) * SPLITS if split else tiles + SPLITS  # Each sequence may end in a part of a tile.
        yield Launch(module, f"attend<{padded_dim}>", (blocks, op.kv.heads), ATTENTION_THREADS, (record,))
        if split:
            yield self.by_value(module, "merge_splits", op.out, record, gate)
        elif op.kv.caching.values.is_quantised:
            yield self.by_value(module, "undo_rotation", op.out, self.with_quantise(op))

    def turn_heads(self, op: ops.TurnHeads) -> Launch:
        last, second, store = op, records.absent(), records.absent()
        match self.pending[0] if self.pending else None:
            case ops.TurnHeads() as other if other.out is other.x and other.x not in (op.x, op.out):
                last, second = other, self.record(self.pending.popleft())
        match self.pending[0] if self.pending else None:
            case ops.Store(keys, values, kv) if (
                keys is last.out
                and values not in (op.out, last.out)
                and kv.head_dim == last.head_dim
                and not kv.caching.is_quantised
            ):
                store = self.record(self.pending.popleft())
        return self.by_head(HEADS, "turn_heads", self.record(op), second, store)

    def gated_norm(self, op: ops.GatedNorm) -> records.Op:
        return self.record(op) if op.weight.length % BLOCK_VALUES else self.with_quantise(op)

    def delta_rule(self, op: ops.DeltaRule) -> Launch:
        rows, norm = self.rows(op.out), records.absent()
        values = MAX_DELTA_DIM if rows <= MOST_WHOLE_HEAD_ROWS else 32
        match self.pending[0] if self.pending and values == MAX_DELTA_DIM else None:
            case ops.GatedNorm() as after if after.out is op.out and after.weight.length == op.head_dim:
                self.pending.popleft()
                norm = self.gated_norm(after)
        grid = (ceil_div(op.head_dim, values), op.rates.length, min(rows, MOST_RUNS_AT_ONCE))
        return Launch(DELTA_NET, f"delta_rule<{values}>", grid, 4 * values, (self.record(op), norm))

    def route_and_dispatch(self, op: ops.Route | ops.Dispatch) -> Launch:
        rows = self.rows(op.out)
        if isinstance(op, ops.Dispatch):
            fused = (records.absent(), self.record(op))
        elif rows == 1 and self.pending and isinstance(self.pending[0], ops.Dispatch):
            fused = (self.record(op), self.record(self.pending.popleft()))
        else:
            fused = (self.record(op), records.absent())
        return Launch(ROUTING, "route_and_dispatch", (rows,), THREADS, fused)

    def expert_product(self, op: ops.ExpertProduct) -> Launch:
        block_type, record = op.weight.type, self.record(op)
        tile_rows, choices = min(self.rows(op.x), EXPERT_TILE_ROWS), self.rows(op.x) * op.plan.width
        octets = 1 if block_type.is_float else ceil_div(tile_rows, 8)
        stretches = next((count for count in (8, 4, 2) if op.weight.columns >= 256 * count), 1)
        grid = (
            ceil_div(tile_rows, 8 * octets),
            ceil_div(record.out_width // PANEL_ROWS * stretches * WARP, THREADS),
            min(choices, choices // EXPERT_TILE_ROWS + op.experts),
        )
        kernel = f"expert_product<{block_type.name}, {octets}>"
        return Launch(experts_module(block_type), kernel, grid, THREADS, (record,))
