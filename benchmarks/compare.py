"""`make bench`: Parkade beside llama.cpp, on the same files and threads.

llama.cpp is given whichever of its two attention paths is faster for each measure.
"""

import argparse
import statistics
import sys
from collections.abc import Iterable, Sequence

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from api.errors import CommandError
from benchmarks import peer, speculation
from benchmarks.cases import CASES, USUAL, Case, case_for
from benchmarks.trials import BATCHED, DECODE, PARKADE, PEERS, PREFILL, STREAMS, Runs, one_at_a_time, side_by_side
from engine.backends.cpu.device import usable_cores
from engine.errors import ModelFileError
from engine.files.defects import Defect
from engine.units import GIB

CONSOLE = Console(width=120, markup=False, highlight=False)


def summary(speeds: Sequence[float]) -> str:
    digits = 1 if min(speeds) >= 10 else 2
    return f"{statistics.median(speeds):.{digits}f} ({min(speeds):.{digits}f} to {max(speeds):.{digits}f})"


def speculation_table(outcomes: Iterable[speculation.Outcome]) -> Table:
    result = Table("draft", "task", "tok/s: median (range)", "plain", "ratio", "tokens a step", box=box.MARKDOWN)
    for each in outcomes:
        ratio = statistics.median(each.drafted) / statistics.median(each.plain)
        speeds, length = map(summary, (each.drafted, each.plain)), statistics.median(each.tokens_per_step)
        result.add_row(each.draft.rpartition("/")[2], each.task, *speeds, f"{ratio:.2f}×", f"{length:.2f}")
    return result


def table(runs: Runs) -> Table:
    result = Table("tok/s: median (range)", PARKADE, "llama.cpp", "ratio", box=box.MARKDOWN)
    medians = {}
    for name in (name for name in (PREFILL, DECODE, BATCHED) if (name, PARKADE) in runs):
        ours, theirs = runs[name, PARKADE], max((runs[name, each] for each in PEERS), key=statistics.median)
        medians[name] = statistics.median(ours), statistics.median(theirs)
        result.add_row(name, summary(ours), summary(theirs), f"{medians[name][0] / medians[name][1]:.2f}×")
    if BATCHED in medians:
        step_costs = (STREAMS * one / many for one, many in zip(medians[DECODE], medians[BATCHED], strict=True))
        result.add_row(f"time of {STREAMS}-row step / 1-row step", *(f"{cost:.2f}" for cost in step_costs), "")
    return result


def report(case: Case, threads: int, rounds: int) -> None:
    CONSOLE.print(f"\n{case.title}")
    if case.speculates:
        CONSOLE.print(speculation_table(speculation.outcomes(case.find(), threads, rounds)))
        return
    if case.budget_bytes is None:
        CONSOLE.print(table(side_by_side(case.find(), threads, rounds)))
        return
    if (available_bytes := psutil.virtual_memory().available) < case.budget_bytes:
        raise CommandError(
            f"it needs {case.budget_bytes / GIB} GiB of memory, but {available_bytes / GIB:.1f} are free"
        )
    runs, memory = one_at_a_time(case.find(), threads, rounds, case.budget_bytes)
    CONSOLE.print(table(runs))
    CONSOLE.print(
        f"Within a budget of {memory.budget_bytes / GIB:.2f} GiB, Parkade's ledger peaked at "
        f"{memory.ledger_peak_bytes / GIB:.2f} GiB and its resident size at {memory.resident_peak_bytes / GIB:.2f} GiB."
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    choices = f"any MODEL, or one of {', '.join(CASES)}; by default {', '.join(USUAL)}"
    parser.add_argument("cases", nargs="*", default=USUAL, metavar="CASE", help=choices)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    CONSOLE.print(f"{options.threads} threads, {options.rounds} rounds, beside {peer.description()}")
    try:
        for name in options.cases:
            report(case_for(name), options.threads, options.rounds)
    except (CommandError, Defect, ModelFileError) as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
