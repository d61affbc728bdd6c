"""Runs the trials in rounds. The engines alternate within a round, so that noise affects all of them alike."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from api.client.llama_bench import PeerFailed
from benchmarks.machine import Probe
from benchmarks.measures import Measure
from benchmarks.results import Comparison

OUTCLASSED_RATIO = 1.3  # Well beyond the machine's drift.


@dataclass(frozen=True)
class Trial:
    """One timed run of one engine, which gives a speed for each of its measures."""

    engine: str
    measures: Sequence[Measure]
    run: Callable[[], Sequence[float]]  # Tokens a second, for each of the measures.
    variant: str = ""


def run_rounds(comparison: Comparison, trials: Sequence[Trial], rounds: int, probe: Probe | None = None) -> None:
    """Run every trial `rounds` times, and record the speeds in `comparison`.

    With a `probe`, also record the machine's limits before the first round and after each round. A variant that is
    far slower than another of the same engine is not run again, since only the fastest counts.
    """
    # Trials of the same measure run close together. A trial of several measures runs between its first two measures.
    in_order = sorted(trials, key=lambda trial: (comparison.measures.index(trial.measures[0]), len(trial.measures)))
    if probe:
        comparison.limits.append(probe())
    for number in range(1, rounds + 1):
        for trial in in_order:
            if trial.engine not in comparison.failures and not _is_outclassed(comparison, trial):
                _run(comparison, trial, f"round {number} of {rounds}")
        if probe:
            comparison.limits.append(probe())


@contextmanager
def excusing(comparison: Comparison, peer: str) -> Iterator[None]:
    """Catch a PeerFailed from the block, and record it in `comparison` as this peer's failure."""
    try:
        yield
    except PeerFailed as failure:
        comparison.failures[peer] = str(failure)
        print(f"  {peer} failed: {failure}", file=sys.stderr)


@contextmanager
def announced(activity: str) -> Iterator[None]:
    """Print the activity to standard error, and then how long the block took."""
    print(f"  {activity}", end="", file=sys.stderr, flush=True)
    began = time.monotonic()
    try:
        yield
    finally:
        print(f" ({time.monotonic() - began:.1f} s)", file=sys.stderr)


def _is_outclassed(comparison: Comparison, trial: Trial) -> bool:
    same = (trial.measures[0].name, trial.engine)
    variants = {each.variant: each.tokens_per_s for each in comparison.runs if (each.measure, each.engine) == same}
    own = variants.pop(trial.variant, None)
    return own is not None and any(min(other) > OUTCLASSED_RATIO * max(own) for other in variants.values())


def _run(comparison: Comparison, trial: Trial, when: str) -> None:
    who = ", ".join(filter(None, [trial.engine, trial.variant]))
    what = " and ".join(measure.label for measure in trial.measures)
    with excusing(comparison, trial.engine), announced(f"{when}: {what}: {who}"):
        speeds = trial.run()
        print(":", " and ".join(f"{speed:.1f}" for speed in speeds), "tok/s", end="", file=sys.stderr)
        for measure, speed in zip(trial.measures, speeds, strict=True):
            comparison.record(measure, trial.engine, trial.variant, speed)
