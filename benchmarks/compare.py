"""`make bench`: Parkade beside llama.cpp and any further peers, on the same files, and the same card or threads.

llama.cpp is given whichever of its two attention paths is faster for each measure.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from api.client.llama_bench import LlamaBench
from api.errors import CommandError
from benchmarks import checkouts, machine, overhead, tables, tree_overhead
from benchmarks.cases import CASES, GROUPS, USUAL, USUAL_ON_CARD, Case, case_for
from benchmarks.measures import DEPTH_TOKENS, LLAMA_CPP, PARKADE, Measure, all_measures, step_measures
from benchmarks.results import Overhead, Result, Results, load, save
from benchmarks.speculation import run as speculation
from benchmarks.speculation.flags import add_flags
from benchmarks.speculation.records import Speculation
from benchmarks.trials import Setup, on_card, one_at_a_time, side_by_side
from engine.backends.choice import choose_device
from engine.backends.cpu.cores import usable_cores
from engine.errors import ModelFileError
from engine.files.defects import Defect
from engine.settings import EngineSettings

MIN_DEPTH_TOKENS = 64  # The prefix cache does not save recurrent state for much shorter prompts.
CARD_REPORT = Path("build/bench.json")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _options(arguments)
    try:
        draw = _plotter() if options.plot else None  # First, so that a missing library does not waste a long run.
        results = _show(options.load) if options.load else _measure(options)
        if draw:
            options.plot.write_text(draw(results), encoding="utf-8")
    except (CommandError, Defect, ModelFileError, OSError) as error:
        sys.exit(f"bench: {error}")


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    choices = f"any MODEL, or one of {', '.join([*CASES, *GROUPS])}; by default {', '.join(USUAL)}"
    choices += f", or on a card {', '.join(USUAL_ON_CARD)}"
    names = [measure.name for measure in all_measures() + step_measures()]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=choices)
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="by default the first card, if there is one"
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3, help="after a short warm-up; by default %(default)s")
    parser.add_argument(
        "--measures",
        type=lambda text: text.split(","),
        metavar="A,B",
        help=f"some of {', '.join(names)}; by default the case's own",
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
    parser.add_argument(
        "--checkout",
        action="append",
        default=[],
        metavar="FOLDER",
        help="for the case `checkouts`, another Parkade; if repeated, all are compared with the first",
    )
    add_flags(parser)
    saved = parser.add_mutually_exclusive_group()
    saved.add_argument("--json", type=Path, metavar="FILE", help=f"save all runs; on a card, {CARD_REPORT} by default")
    saved.add_argument("--load", type=Path, metavar="FILE", help="measure nothing, and show what --json saved")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the speeds over llama.cpp's")
    options = parser.parse_intermixed_args(arguments)
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if options.depth < MIN_DEPTH_TOKENS:
        parser.error(f"--depth must be at least {MIN_DEPTH_TOKENS}")
    if unknown := [name for name in options.measures or () if name not in names]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(names)}")
    for path in filter(None, [options.json, options.plot]):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"{path} is not a file in a folder that exists")
    return options


def _plotter() -> Callable[[Results], str]:
    """Return the function that draws results as SVG. It is imported here because only `--plot` needs matplotlib."""
    try:
        from benchmarks.plot import svg
    except ImportError as error:
        raise CommandError(f"{error}: `make bench` installs it") from None
    return svg


def _show(path: Path) -> Results:
    """Print the tables of a saved file, and return its results."""
    results = load(path)
    print(tables.heading(results))
    for result in results.each():
        print(tables.section(result))
    print(tables.overview(results), end="")
    return results


def _measure(options: argparse.Namespace) -> Results:
    """Run the chosen cases, and print each one's table as it finishes."""
    uses_card = choose_device(EngineSettings(model="", device=options.device)).name != "cpu"
    further_peers = [LlamaBench.parse(text, on_card=uses_card) for text in options.llama_bench]
    names = [PARKADE, *(each.name for each in further_peers), *([] if uses_card else [LLAMA_CPP])]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise CommandError(f"two engines are called {repeated[0]}; name a peer with --llama-bench NAME=PATH")
    asked = options.cases or (USUAL_ON_CARD if uses_card else USUAL)
    cases = [case_for(name) for each in asked for name in GROUPS.get(each, [each])]
    if uses_card and any(case.find_to_start or case.find_narrow for case in cases):
        raise CommandError("the cases `host` and `checkouts` run on the processor: give --device cpu")
    if not checkouts.parse(options.checkout) and any(case.find_narrow for case in cases):
        raise CommandError("the case `checkouts` needs --checkout FOLDER")

    reading = machine.read_card() if uses_card else None
    library = None if LLAMA_CPP in [each.name for each in further_peers] else _library(uses_card)
    if not library and not further_peers:
        further_peers = list(filter(None, [LlamaBench.on_path(LLAMA_CPP)]))
    peers = ({LLAMA_CPP: library} if library else {}) | {each.name: each.description for each in further_peers}
    if not peers:
        peers[LLAMA_CPP] = "absent: neither llama-cpp-python built for CUDA nor a llama-bench on PATH was found"
    if uses_card and not options.json:
        options.json = CARD_REPORT
        CARD_REPORT.parent.mkdir(exist_ok=True)

    with nullcontext() if uses_card else machine.compiled_probe(options.threads) as processor:
        probe, reads_per_s = (processor.limits, processor.reads_per_s) if processor else (machine.card_limits, None)
        card, free_bytes = (reading.card, reading.free_bytes) if reading else (None, None)
        threads, rounds = options.threads, options.rounds
        results = Results(machine.processor_name(), threads, rounds, probe(), peers, card=card, parkade=_version())
        print(tables.heading(results), flush=True)
        setup = Setup(threads, rounds, [], further_peers, probe, free_bytes, bool(library), reads_per_s=reads_per_s)
        for case in cases:
            if case.speculates:
                _speculate(case, setup, options, results)
            else:
                results.add(result := _run(case, setup, options))
                print(tables.section(result), flush=True)
                _save(results, options)
    print(tables.overview(results), end="")
    if changed := [line for each in results.speculations for line in each.changed_answers()]:
        raise CommandError(f"speculation changed {len(changed)} of Parkade's answers")
    if uses_card:
        print(f"\nThe report is {options.json}")
    return results


def _library(uses_card: bool) -> str | None:
    """Return a description of llama-cpp-python. On a card, return None if it is absent or was built without CUDA."""
    try:
        from benchmarks import peer  # Saved results can be shown without llama.cpp.
    except ImportError as error:
        if uses_card:
            return None
        raise CommandError(f"{error}: `make bench` installs it") from None
    return peer.description() if peer.has_cuda() or not uses_card else None


def _version() -> str:
    parts = []
    with suppress(metadata.PackageNotFoundError):
        parts.append(metadata.version("parkade"))
    with suppress(OSError, subprocess.CalledProcessError):
        command, folder = ["git", "describe", "--always", "--dirty"], Path(__file__).parent
        commit = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
        parts.append(f"commit {commit}")
    return ", ".join(parts)


def _save(results: Results, options: argparse.Namespace) -> None:
    """Save the results so far, so that a failure or Ctrl-C loses little."""
    if options.json:
        save(results, options.json)


def _speculate(case: Case, setup: Setup, options: argparse.Namespace, results: Results) -> None:
    """Add the case's answers to `results` prompt by prompt, and print their tables even if the run is cut short."""
    results.add(result := Speculation(f"Speculation on {options.target}" if options.target else case.title))
    print(f"\nMeasuring {result.title}", file=sys.stderr)
    target = (case_for(options.target) if options.target else case).find()
    try:
        for _ in speculation.run(result, target, setup, options):
            _save(results, options)
    finally:
        print(tables.section(result), flush=True)


def _measures(case: Case, setup: Setup, options: argparse.Namespace) -> list[Measure]:
    """Return the measures that --measures names, or else those that suit the case."""
    whole, steps = all_measures(options.depth), step_measures()
    usual = ["prefill", "decode", *(each.name for each in steps)] if case.is_one_type else [each.name for each in whole]
    chosen = [each for each in whole + steps if each.name in (options.measures or usual)]
    return [each.as_level() for each in chosen] if setup.on_card or case.is_one_type else chosen


def _run(case: Case, setup: Setup, options: argparse.Namespace) -> Result:
    print(f"\nMeasuring {case.title}", file=sys.stderr)
    setup = replace(setup, measures=_measures(case, setup, options))
    if case.is_one_type:  # It has almost no attention, and a decode step too short to be held against the floor.
        setup = replace(setup, attention_paths=setup.attention_paths[:1], reads_per_s=None)
    if case.find_narrow:
        folders = checkouts.parse(options.checkout)
        added = checkouts.figures(case.find(), case.find_narrow(), folders, setup.threads, setup.rounds)
        return Overhead(case.title, list(added))
    if case.find_to_start:
        figures = overhead.figures(case.find(), case.find_to_start(), setup.threads, setup.rounds)
        return Overhead(case.title, [*figures, *tree_overhead.figures()])
    if setup.on_card:
        return on_card(case.title, case.find(), setup)
    if case.budget_bytes is None:
        return side_by_side(case.title, case.find(), setup)
    return one_at_a_time(case.title, case.find(), setup, case.budget_bytes)


if __name__ == "__main__":
    main()
