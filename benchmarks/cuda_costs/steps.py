"""Defines the steps whose times are projected, and lays out the memory that their kernels read."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import cast

import numpy as np

from benchmarks.cuda_costs.interpreter import Region, Span
from engine.backends.batch import Batch, SamplingRow
from engine.backends.cuda.footprint import CudaFootprint
from engine.backends.cuda.matmuls import EXPERT_TILE_ROWS
from engine.memory.ledger import Lease
from engine.memory.pages import Page, Window
from engine.models.model import Model
from engine.programs import ops
from engine.programs.kv_config import PAGE_TOKENS, CacheType, KVConfig
from engine.programs.operands import PANEL_ROWS
from engine.programs.program import Program, Purpose, Shape
from engine.speculation.likely_tokens import WHOLE_PANEL
from engine.units import ceil_div, round_up

PREFILL_ROWS, DEEP_TOKENS, KVARN_TOKENS = 512, 100_000, 116_000
# The tree that `make gpu-check` times: a likely line of 8, and less likely branches from its first nodes.
TREE_PARENTS = (-1, 0, 1, 2, 3, 4, 5, 6, 0, 0, 1, 1, 2, 8, 10, 3)
LIKELY_SHARE = 1 / 3  # How much of a large vocabulary a draft's head is assumed to read.
GROUP_BYTES = 1 << 32  # Between the addresses of two groups of weights, or of two recurrent states.
STEP = struct.Struct("9Q4i")  # As in kernels/step.cuh.


@dataclass(frozen=True)
class Step:
    """A step to project: `streams` sequences, each of which adds `rows_each` rows to a context of `depth` tokens."""

    name: str
    streams: int = 1
    rows_each: int = 1
    depth: int = 0  # The tokens that each stream already holds.
    outputs: int | None = None  # How many of the last rows are sampled, greedily. By default, all.
    cache_type: CacheType = CacheType.f16
    tail_tokens: int | None = None  # By default, the cache type's own.
    parents: tuple[int, ...] | None = None  # Each row's parent, if the rows are a draft tree to verify.
    program_rows: int = 0  # The rows that its program is laid out for, if that is more than it needs.
    is_draft: bool = False  # Whether it is a pass of the model's draft.
    accepted: tuple[int, ...] | None = None  # If given, the step is the tree's followup, which keeps these rows.

    @property
    def rows(self) -> int:
        return self.streams * self.rows_each

    @property
    def sampled_rows(self) -> int:
        return self.rows if self.outputs is None else self.outputs

    @property
    def kv_config(self) -> KVConfig:
        return KVConfig.of(self.cache_type, self.cache_type, self.tail_tokens)

    @property
    def shape(self) -> Shape:
        purpose = Purpose.DRAFT if self.is_draft else Purpose.VERIFY if self.parents else Purpose.PLAIN
        return Shape.holding(max(self.rows, self.program_rows), self.sampled_rows, purpose)

    def program(self, model: Model) -> Program:
        program = model.program(self.shape)
        return replace(program, ops=model.op_list(self.shape).followup) if self.accepted else program


def usual_steps(depth: int) -> list[Step]:
    """Return the steps that the report covers: decoding, a batch, a draft tree, prefill and long contexts."""
    return [
        Step("1 row", depth=depth),
        Step("16 rows", rows_each=16, depth=depth),
        Step("16 streams", streams=16, depth=depth),
        Step("tree of 16", rows_each=len(TREE_PARENTS), depth=depth, parents=TREE_PARENTS),
        Step(f"prefill of {PREFILL_ROWS}", rows_each=PREFILL_ROWS, outputs=1),
        Step("1 row at 100K", depth=DEEP_TOKENS, cache_type=CacheType.q4_0),
        Step("16 rows at 100K", rows_each=16, depth=DEEP_TOKENS, cache_type=CacheType.q4_0),
        Step("1 row at 116K", depth=KVARN_TOKENS, cache_type=CacheType.kvarn4),
        Step("12 rows at 116K", rows_each=12, depth=KVARN_TOKENS, cache_type=CacheType.kvarn4),
    ]


def memory_of(model: Model, program: Program, step: Step) -> list[Span]:
    """Return the interpreter's allocations for a step. Only the inputs have contents, since they steer the kernels."""
    # All kinds of page get the same addresses, since a launch is counted alone and reads only one kind.
    page_bytes = max(model.page_bytes.values())
    pages_each = ceil_div(step.depth + step.rows_each, PAGE_TOKENS)
    batch = Batch(
        sampling_rows=[SamplingRow(0, row, 0, 0, 1, 0, 0, 0) for row in range(step.rows - step.sampled_rows, step.rows)]
    )
    if step.is_draft and model.draft and model.draft.masked_tokens:
        panels = ceil_div(model.draft.masked_tokens, PANEL_ROWS)
        batch.masks = [np.where(np.arange(panels) < LIKELY_SHARE * panels, WHOLE_PANEL, 0).astype(np.uint32)]
        batch.sampling_rows = [each._replace(mask=0) for each in batch.sampling_rows]
    for stream in range(step.streams):
        numbers = range(stream * pages_each, (stream + 1) * pages_each)
        pages = [cast(Page, SimpleNamespace(address=Region.PAGES.address + n * page_bytes)) for n in numbers]
        state = SimpleNamespace(buffer=SimpleNamespace(address=Region.RECURRENT.address + stream * GROUP_BYTES))
        recurrent = cast(Lease, state) if model.recurrent_bytes else None
        windows = {kind: Window(pages) for kind in model.page_bytes if kind.table}
        tokens, advances = [0] * step.rows_each, step.shape.purpose is Purpose.PLAIN
        batch.add_sequence(pages, step.depth, tokens, step.parents, recurrent, advances=advances, windows=windows)
    if step.accepted:
        batch = batch.with_accepted([step.accepted] * step.streams, [0] * step.rows)

    groups = len(model.weight_groups)
    leases = [Region.SCRATCH.address, *(Region.WEIGHTS.address + group * GROUP_BYTES for group in range(groups))]
    body, addresses = bytes(STEP.size) + struct.pack(f"{len(leases)}Q", *leases), []
    for section in batch.packed():
        body = body.ljust(round_up(len(body), 16), b"\0")
        addresses.append(Region.INPUTS.address + len(body))
        body += section
    counts = len(batch.rows), len(batch.runs), len(batch.sampling_rows), batch.table_pages
    inputs = STEP.pack(*addresses, *counts) + body[STEP.size :]
    return [
        Span(Region.WEIGHTS.address, groups * GROUP_BYTES),
        Span(Region.SCRATCH.address, program.scratch_bytes + CudaFootprint().workspace_bytes(program)),
        Span(Region.PAGES.address, len(batch.pages) * page_bytes),
        Span(Region.RECURRENT.address, (step.streams - 1) * GROUP_BYTES + model.recurrent_bytes),
        Span(Region.INPUTS.address, len(inputs), inputs),
    ]


def expert_plans(sources: Sequence[ops.Op], program: Program, step: Step) -> Iterator[Span]:
    """Yield the routing plan for each expert matmul in `sources`, as if every row had chosen its experts at random."""
    for op in sources:
        if isinstance(op, ops.ExpertProduct):
            rng, used = np.random.default_rng(0), op.plan.width
            chosen = np.concatenate([rng.choice(op.experts, used, replace=False) for _ in range(step.rows)])
            plan, first, tiles = np.zeros((program.shape.rows * used, 4), np.int32), 0, []  # As in kernels/plan.cuh.
            for expert, count in enumerate(np.bincount(chosen)):
                starts = range(0, count, EXPERT_TILE_ROWS)
                tiles += [(expert, first + start, min(count - start, EXPERT_TILE_ROWS)) for start in starts]
                first += count
            plan[: len(chosen), 0], plan[: len(tiles), 1:] = np.argsort(np.argsort(chosen, kind="stable")), tiles
            yield Span(Region.SCRATCH.address + program.offsets[op.plan], plan.nbytes, plan.tobytes())
