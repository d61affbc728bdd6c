"""Checks limits on the default kernels' sm_86 machine code at Qwen3.6-27B's shapes, for `make cuda-compile`."""

import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.cuda_costs.cards import RTX_3090
from benchmarks.cuda_costs.counting import Counted, count_step
from benchmarks.cuda_costs.cycle import dflash_cycles
from benchmarks.cuda_costs.sass import Pipe
from benchmarks.cuda_costs.steps import PREFILL_ROWS, Step, usual_steps
from engine.files import ModelFile
from engine.models.model import Model
from engine.programs import ops
from engine.programs.operands import Extent
from testkit.models.stand_ins import QWEN36_27B

MAX_UNIT_INSTRUCTIONS = {"Q4_K": 18, "Q6_K": 25}
MAX_DECODE_LAUNCHES = 370
MAX_CYCLE_MS = 32
HOT_TIMES = 8  # A load counts as stalling a hot loop if one warp needs its result early this many times.
HOT_OPERATIONS = (ops.MatMul, ops.ExpertProduct, ops.Attend, ops.DeltaRule)


class Gate(NamedTuple):
    """A limit on the machine code, with the figure that was found for it."""

    name: str
    figure: float
    limit: float
    details: Sequence[str] = ()

    @property
    def passes(self) -> bool:
        return self.figure <= self.limit


def gates_of(counted: Mapping[Step, Sequence[Counted]]) -> list[Gate]:
    """Return a gate, with its figure, for each limit that can be measured on these counted steps."""
    gates: list[Gate] = []
    for step, launches in counted.items():
        if step.rows_each == PREFILL_ROWS and step.depth == 0:
            gates += _unit_gates(launches)
    if decodes := [launches for step, launches in counted.items() if step.rows == 1 and not step.kv_config.tail_tokens]:
        count = sum(each.counts.launches for each in decodes[0])
        gates.append(Gate("launches in a decode step", count, MAX_DECODE_LAUNCHES))
    waits = {name: wait for launches in counted.values() for each in launches for name, wait in _early_waits(each)}
    details = [f"{name}: {wait}" for name, wait in waits.items()]
    return [*gates, Gate("kernels with a hot loop that waits on a new load", len(waits), 0, details)]


def unit_instructions(counted: Counted) -> float | None:
    """Return the instructions issued for each unit of int8 matmul work, or None if the launch has no such work.

    A unit is 16 outputs by 8 rows by 32 columns. Instructions are counted from each warp's first mma to its last.
    """
    units = sum(run.uses[..., Pipe.MMA_S8_K32].sum() + run.uses[..., Pipe.MMA_S8_K16].sum() / 2 for run in counted.runs)
    return float(sum(run.warps["main_loop_instructions"].sum() for run in counted.runs) / units) if units else None


def _unit_gates(launches: Sequence[Counted]) -> Iterator[Gate]:
    """Yield a gate on the instructions for each unit of matmul work, for each weight type that has a limit.

    The figure is that of the worst launch whose matmuls all have that type. The output head has one row, so it is left
    out.
    """
    for name, limit in MAX_UNIT_INSTRUCTIONS.items():
        figures = []
        for each in launches:
            matmuls = [op for op in each.launch.sources if isinstance(op, ops.MatMul) and op.x.extent is Extent.ROWS]
            if {op.weight.type.name for op in matmuls} == {name} and (figure := unit_instructions(each)):
                figures.append((figure, each.launch.kernel))
        if figures:
            figure, kernel = max(figures)
            yield Gate(f"instructions a unit in prefill, {name}", round(figure, 2), limit, [kernel])


def _early_waits(counted: Counted) -> Iterator[tuple[str, str]]:
    hot = [use for use in counted.early_uses if use.times >= HOT_TIMES]
    if hot and any(isinstance(op, HOT_OPERATIONS) for op in counted.launch.sources):
        worst = min(hot, key=lambda use: (-use.times, use.min_distance))
        yield (
            f"{counted.launch.kernel} in {counted.launch.module.name}",
            f"{len(hot)} of its loads, such as `{worst.instruction}`, needed {worst.min_distance} instructions "
            f"later, {worst.times} times",
        )


def describe(gates: Sequence[Gate]) -> str:
    """Return the gates as a Markdown table, followed by the details of any that were missed."""
    lines = ["| gate | figure | limit | |", "| --- | --- | --- | --- |"]
    lines += [f"| {g.name} | {g.figure:g} | {g.limit:g} | {'passes' if g.passes else 'missed'} |" for g in gates]
    details = [f"- {detail}" for gate in gates if not gate.passes for detail in gate.details]
    return "\n".join([*lines, "", *details]).rstrip()


def check() -> list[Gate]:
    """Count the usual steps of Qwen3.6-27B for an RTX 3090, and return all the gates."""
    with tempfile.TemporaryDirectory() as folder:
        file = ModelFile(QWEN36_27B.write(Path(folder), header_only=True))
        gates = gates_of({step: count_step(Model(file, step.kv_config), step, RTX_3090) for step in usual_steps(100)})
    assert len(gates) == len(MAX_UNIT_INSTRUCTIONS) + 2, "no launch has products of only that type, to be measured"
    return gates


def check_cycles() -> list[Gate]:
    """Return a gate on the projected time of a cycle with each of Qwen3.6-27B's drafts, on an RTX 3090."""
    with tempfile.TemporaryDirectory() as folder:
        file = ModelFile(QWEN36_27B.write(Path(folder), header_only=True))
        cycles = dflash_cycles(file, Path(folder), RTX_3090, 100)
    return [Gate(f"projected ms of a cycle with {each.draft}", each.projected_ms, MAX_CYCLE_MS) for each in cycles]


if __name__ == "__main__":
    checked = [*check(), *check_cycles()]
    print(describe(checked))
    sys.exit(not all(gate.passes for gate in checked))
