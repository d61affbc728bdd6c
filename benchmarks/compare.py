"""`make bench`: Parkade beside llama.cpp and any further peers, on the same files and threads.

llama.cpp is given whichever of its two attention paths is faster for each measure.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from api.errors import CommandError
from benchmarks import machine, overhead, plot, speculation, tables
from benchmarks.cases import CASES, USUAL, Case, case_for
from benchmarks.llama_bench import LlamaBench
from benchmarks.measures import DEPTH_TOKENS, LLAMA_CPP, PARKADE, all_measures
from benchmarks.results import Overhead, Result, Results, Speculation, load, save
from benchmarks.trials import Setup, one_at_a_time, side_by_side
from engine.backends.cpu.device import usable_cores
from engine.errors import ModelFileError
from engine.files.defects import Defect

LEAST_DEPTH_TOKENS = 64  # Recurrent state is not saved much sooner.


def main(arguments: Sequence[str] | None = None) -> None:
    options = _options(arguments)
    try:
        results = _show(options.load) if options.load else _measure(options)
        if options.plot:
            options.plot.write_text(plot.svg(results), encoding="utf-8")
    except (CommandError, Defect, ModelFileError, OSError) as error:
        sys.exit(f"bench: {error}")


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    choices = f"any MODEL, or one of {', '.join(CASES)}; by default {', '.join(USUAL)}"
    names = [measure.name for measure in all_measures()]
    parser.add_argument("cases", nargs="*", default=USUAL, metavar="CASE", help=choices)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3, help="after a short warm-up; by default %(default)s")
    parser.add_argument(
        "--measures",
        type=lambda text: text.split(","),
        default=names,
        metavar="A,B",
        help=f"some of {', '.join(names)}; by default all",
    )
    parser.add_argument(
        "--depth", type=int, default=DEPTH_TOKENS, metavar="TOKENS", help="of the deep measures; by default %(default)s"
    )
    parser.add_argument(
        "--llama-bench",
        action="append",
        default=[],
        metavar="'[NAME=]PATH [ARGUMENTS]'",
        help="a further peer, such as 'ik_llama.cpp=bin/llama-bench -rtr 1'; may be repeated",
    )
    saved = parser.add_mutually_exclusive_group()
    saved.add_argument("--json", type=Path, metavar="FILE", help="save all runs")
    saved.add_argument("--load", type=Path, metavar="FILE", help="measure nothing, and show what --json saved")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the speeds over llama.cpp's")
    options = parser.parse_intermixed_args(arguments)
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if options.depth < LEAST_DEPTH_TOKENS:
        parser.error(f"--depth must be at least {LEAST_DEPTH_TOKENS}")
    if unknown := [name for name in options.measures if name not in names]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(names)}")
    for path in filter(None, [options.json, options.plot]):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"{path} is not a file in a folder that exists")
    return options


def _show(path: Path) -> Results:
    results = load(path)
    print(tables.heading(results))
    for result in results.each():
        print(tables.section(result))
    return results


def _measure(options: argparse.Namespace) -> Results:
    further_peers = [LlamaBench.parse(text) for text in options.llama_bench]
    names = [PARKADE, LLAMA_CPP, *(each.name for each in further_peers)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise CommandError(f"two engines are called {repeated[0]}; name a peer with --llama-bench NAME=PATH")

    from benchmarks import peer  # Saved results can be shown without llama.cpp.

    peers = {LLAMA_CPP: peer.description()} | {each.name: each.description for each in further_peers}
    measures = [measure for measure in all_measures(options.depth) if measure.name in options.measures]
    with machine.compiled_probe(options.threads) as probe:
        results = Results(machine.processor_name(), options.threads, options.rounds, probe(), peers)
        print(tables.heading(results), flush=True)
        setup = Setup(options.threads, options.rounds, measures, further_peers, probe)
        for name in options.cases:
            results.add(result := _run(case_for(name), setup))
            print(tables.section(result), flush=True)
            if options.json:
                save(results, options.json)  # After every case, so that a failure loses only its own.
    return results


def _run(case: Case, setup: Setup) -> Result:
    print(f"\nMeasuring {case.title}", file=sys.stderr)
    if case.speculates:
        return Speculation(case.title, list(speculation.outcomes(case.find(), setup.threads, setup.rounds)))
    if case.find_to_start:
        figures = overhead.figures(case.find(), case.find_to_start(), setup.threads, setup.rounds)
        return Overhead(case.title, list(figures))
    if case.budget_bytes is None:
        return side_by_side(case.title, case.find(), setup)
    return one_at_a_time(case.title, case.find(), setup, case.budget_bytes)


if __name__ == "__main__":
    main()
