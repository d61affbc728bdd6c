"""Counts the work in a step, by running a sample of each distinct launch's blocks on the interpreter and scaling up."""

import math
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.cuda_costs.cards import SCHEDULERS, Card
from benchmarks.cuda_costs.compiler import CostError, compiled
from benchmarks.cuda_costs.counts import LaunchCounts, Phase
from benchmarks.cuda_costs.interpreter import SECTOR_BYTES, BlockRun, EarlyUse, Interpreter, Region, Span
from benchmarks.cuda_costs.sass import Pipe
from benchmarks.cuda_costs.steps import Step, expert_plans, memory_of
from engine.backends import records
from engine.backends.cuda.footprint import CudaFootprint
from engine.backends.cuda.launch import Launch
from engine.backends.cuda.launches import launches_of
from engine.models.model import Model
from engine.programs import ops
from engine.programs.operands import PagedKV, Weight
from engine.programs.program import Program

MAX_PROBED_BLOCKS, PROBE_INSTRUCTIONS = 512, 400
MIN_SAMPLED_BLOCKS, MAX_SAMPLED_BLOCKS, SAMPLED_INSTRUCTIONS = 4, 64, 1_500_000
IDLE_SHARE = 0.25  # A short block is idle if it issues less than this share of the busiest block's instructions.


class Counted(NamedTuple):
    """A launch with its estimated counts, and the sampled blocks from which they were scaled."""

    launch: Launch
    counts: LaunchCounts
    runs: list[BlockRun]  # The blocks that were sampled.
    early_uses: list[EarlyUse]


def count_step(model: Model, step: Step, card: Card) -> list[Counted]:
    """Return the counts for each distinct launch in a model's step. Launches that differ only in layer count once."""
    program = step.program(model)
    memory, alike = memory_of(model, program, step), defaultdict(list)
    for launch in launches_of(program):
        alike[_without_addresses(launch)].append(launch)
    return [_count(launches[0], len(launches), program, step, memory, card) for launches in alike.values()]


def count_programs(model: Model, step: Step, card: Card, programs: Sequence[Program]) -> list[list[Counted]]:
    """Return the counts for every launch of each of `programs`, which are consecutive parts of a model's step."""
    whole = model.program(step.shape)
    memory, known = memory_of(model, whole, step), dict[Hashable, Counted]()

    def count(launch: Launch) -> Counted:
        if (key := _without_addresses(launch)) not in known:
            known[key] = _count(launch, 1, whole, step, memory, card)
        return known[key]

    return [list(map(count, launches_of(program))) for program in programs]


def interpreter_of(launch: Launch, memory: Sequence[Span], card: Card) -> Interpreter:
    """Return an interpreter that is set up to run this launch's machine code on `memory`."""
    arguments = b"".join(map(bytes, launch.ops)) + struct.pack("Q", Region.INPUTS.address)
    kernel = compiled(launch.module, card.target)[launch.kernel]
    return Interpreter(kernel, card, launch.grid, launch.threads, arguments, memory)


def _without_addresses(launch: Launch) -> Hashable:
    """Return a key for a launch that omits addresses, so that the same launch in two layers compares equal."""

    def settings(op: records.Op) -> Iterator[object]:
        for name, *_ in op._fields_:
            if not name.endswith("_offset"):
                value = getattr(op, name)
                yield value.lease == records.ABSENT if isinstance(value, records.Operand) else value

    return launch.module, launch.kernel, launch.grid, launch.threads, *(tuple(settings(op)) for op in launch.ops)


def _count(launch: Launch, launches: int, program: Program, step: Step, memory: list[Span], card: Card) -> Counted:
    kernel, blocks = compiled(launch.module, card.target)[launch.kernel], math.prod(launch.grid)
    interpreter = interpreter_of(launch, [*expert_plans(launch.sources, program, step), *memory], card)
    try:
        runs, weights = _sample(interpreter, blocks)
    except CostError as error:
        raise CostError(f"{launch.kernel} could not be counted: {error}") from error

    working = sum(weights)
    l2_bytes = SECTOR_BYTES * working * np.average([run.l2_sectors for run in runs], axis=0, weights=weights)
    operand_bytes = _operand_bytes(launch, program, step)
    moved = {region: min(l2_bytes[region], nbytes) for region, nbytes in operand_bytes.items()}
    # A matmul reads all its weights, whatever the sampled blocks read.
    if any(isinstance(op, ops.MatMul) for op in launch.sources):
        moved[Region.WEIGHTS] = operand_bytes[Region.WEIGHTS]
    cycles = [float(run.phase_cycles[:, 1].sum()) for run in runs]

    def total(counter: str) -> int:
        return round(float(np.dot([run.warps[counter].sum() for run in runs], weights)))

    counts = LaunchCounts(
        kernel=launch.kernel,
        launches=launches,
        blocks=round(working),
        idle_blocks=blocks - round(working),
        warps=len(runs[0].warps),
        registers=kernel.registers,
        shared_bytes=kernel.shared_bytes,
        phases=_mean_phases(runs, weights),
        longest_block=round(max(cycles) / float(np.average(cycles, weights=weights)), 2),
        dram_idle_cycles=round(float(np.average([run.dram_idle_cycles for run in runs], weights=weights))),
        l2_bytes=round(l2_bytes.sum()),
        model_bytes=round(sum(moved.values()) - moved[Region.SCRATCH]),
        scratch_bytes=round(moved[Region.SCRATCH]),
        sectors=total("sectors"),
        shared_wavefronts=total("shared_wavefronts"),
        bank_conflicts=total("bank_conflicts"),
    )
    return Counted(launch, counts, runs, interpreter.early_uses())


def _spread(count: int) -> Iterator[int]:
    """Yield every number below `count` once, in an order such that any prefix is spread evenly over the range."""
    stride = next(each for each in range(round(0.618 * count), 2 * count + 1) if math.gcd(each, count) == 1)
    return (index * stride % count for index in range(count))


def _sample(interpreter: Interpreter, blocks: int) -> tuple[list[BlockRun], list[float]]:
    """Run a sample of the blocks that have work. Return the runs, and how many of the grid's blocks each represents.

    A single block can decide whether a launch needs another wave, so every block of a small grid is probed to see
    whether it is idle.
    """
    probed = sorted(block for block, _ in zip(_spread(blocks), range(MAX_PROBED_BLOCKS), strict=False))
    probes = {block: interpreter.probe(block, PROBE_INSTRUCTIONS) for block in probed}
    short, long = [run for run in probes.values() if run], [block for block, run in probes.items() if not run]
    sampled: list[BlockRun] = []
    for index in _spread(len(long)) if long else ():
        sampled.append(interpreter.run(long[index]))
        is_enough = sum(run.instructions for run in sampled) > SAMPLED_INSTRUCTIONS
        if len(sampled) >= (MIN_SAMPLED_BLOCKS if is_enough else MAX_SAMPLED_BLOCKS):
            break
    busiest = max(run.instructions for run in (*short, *sampled))
    short = [run for run in short if run.instructions >= IDLE_SHARE * busiest]
    weights = [1.0] * len(short) + [len(long) / len(sampled) for _ in sampled]
    return short + sampled, [weight * blocks / len(probed) for weight in weights]


def _mean_phases(runs: Sequence[BlockRun], weights: Sequence[float]) -> list[Phase]:
    phases, warps = max(len(run.uses) for run in runs), len(runs[0].warps)
    uses, cycles = np.zeros((phases, warps, len(Pipe))), np.zeros((phases, runs[0].phase_cycles.shape[1]))
    for run, weight in zip(runs, weights, strict=True):
        uses[: len(run.uses)] += run.uses * (weight / sum(weights))
        cycles[: len(run.uses)] += run.phase_cycles * (weight / sum(weights))
    found = []
    for own_uses, own_cycles in zip(uses, cycles, strict=True):
        busiest = np.max([own_uses[first::SCHEDULERS].sum(axis=0) for first in range(SCHEDULERS)], axis=0)
        sharing = busiest[Pipe.ISSUE] / max(own_uses[:, Pipe.ISSUE].max(), 1)
        rounded = (list(map(round, each)) for each in (own_cycles, own_uses.sum(axis=0), busiest))
        found.append(Phase(next(rounded), next(rounded), next(rounded), round(float(sharing), 2)))
    return found


def _operand_bytes(launch: Launch, program: Program, step: Step) -> dict[Region, float]:
    """Return the bytes of the launch's operands in each region of memory.

    They bound the launch's DRAM traffic, since a byte is assumed to leave DRAM once however many blocks read it.
    """
    operands = {each for op in launch.sources for each in vars(op).values() if isinstance(each, Weight | PagedKV)}
    scratch = {rows for op in launch.sources for rows in ops.scratch_of(op)}
    caches = [each for each in operands if isinstance(each, PagedKV)]
    tokens = {kv: min(step.depth, kv.kv_config.window_tokens or step.depth) + step.rows_each for kv in caches}
    workspace_bytes = CudaFootprint().workspace_bytes(program) if caches else 0
    return {
        Region.WEIGHTS: sum(each.nbytes for each in operands if isinstance(each, Weight)),
        Region.PAGES: sum(step.streams * tokens[kv] * kv.nbytes // kv.kind.page_tokens for kv in caches),
        # No bound is needed: blocks share no state, and each both reads and writes its own.
        Region.RECURRENT: math.inf,
        Region.SCRATCH: sum(map(program.shape.nbytes, scratch)) + workspace_bytes,
    }
