"""The results of a benchmark, in the form in which they are saved. Tables and plots are made from these alone."""

import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import msgspec

from api.errors import CommandError
from benchmarks.card import CardInfo
from benchmarks.machine import Limits
from benchmarks.measures import FLOOR, LLAMA_CPP, PARKADE, Measure
from benchmarks.overhead import Figure
from benchmarks.speculation.records import Speculation
from benchmarks.work import Work

VERSION = 3
# Version 1 has no `card` and no `parkade`. Before version 3 there is no floor, and speculation has only `outcomes`.
READABLE_VERSIONS = (1, 2, 3)


@dataclass(frozen=True)
class Runs:
    """One engine's speeds on one measure."""

    measure: str
    engine: str
    variant: str  # An engine that can run in several ways is judged by its fastest.
    tokens_per_s: list[float]  # One for each round.


@dataclass(frozen=True)
class Memory:
    """Parkade's memory budget, and the peaks that it reached under that budget."""

    budget_bytes: int
    ledger_peak_bytes: int
    resident_peak_bytes: int


@dataclass
class Comparison:
    """The speeds of all the engines on one model."""

    title: str
    work: Work
    measures: list[Measure]
    runs: list[Runs] = field(default_factory=list)
    limits: list[Limits] = field(default_factory=list)  # Read around each of Parkade's rounds, or around them all.
    failures: dict[str, str] = field(default_factory=dict)  # The reason, by the peer's name.
    notes: list[str] = field(default_factory=list)
    memory: Memory | None = None

    @property
    def peers(self) -> list[str]:
        """The names of the engines other than Parkade, with llama.cpp first."""
        named = {LLAMA_CPP, *(each.engine for each in self.runs), *self.failures} - {PARKADE, FLOOR}
        return sorted(named, key=lambda name: (name != LLAMA_CPP, name))

    def record(self, measure: Measure, engine: str, variant: str, tokens_per_s: float) -> None:
        for each in self.runs:
            if (each.measure, each.engine, each.variant) == (measure.name, engine, variant):
                each.tokens_per_s.append(tokens_per_s)
                return
        self.runs.append(Runs(measure.name, engine, variant, [tokens_per_s]))

    def speeds(self, measure: Measure, engine: str) -> list[float]:
        """Return each round's speed for the engine's fastest variant, or an empty list if it was not timed."""
        variants = [each.tokens_per_s for each in self.runs if (each.measure, each.engine) == (measure.name, engine)]
        return max(variants, key=statistics.median, default=[])

    def share_of_limit(self, measure: Measure) -> tuple[float, str]:
        """Return Parkade's median share of the speed that the hardware allows, and which limit binds.

        Each round is compared with the higher of the two readings of the limits that were taken before and after it.
        """
        speeds = self.speeds(measure, PARKADE)
        around = list(pairwise(self.work.max_tokens_per_s(measure, limits) for limits in self.limits))
        rounds = zip(speeds, map(max, around * len(speeds) if len(around) == 1 else around), strict=True)
        shares = [(speed / limit, binding) for speed, (limit, binding) in rounds]
        return statistics.median(share for share, _ in shares), statistics.mode(binding for _, binding in shares)


@dataclass(frozen=True)
class Overhead:
    """The figures for the time spent outside the kernels."""

    title: str
    figures: list[Figure]


Result = Comparison | Speculation | Overhead


@dataclass(frozen=True)
class Results:
    """Everything that one run of `make bench` measured, and the machine on which it ran."""

    processor: str
    threads: int
    rounds: int
    limits: Limits  # Read before any model was loaded.
    peers: dict[str, str]  # A description of each peer, by name.
    comparisons: list[Comparison] = field(default_factory=list)
    speculations: list[Speculation] = field(default_factory=list)
    overheads: list[Overhead] = field(default_factory=list)
    card: CardInfo | None = None  # Without one, the engines ran on the processor.
    parkade: str = ""  # Its version, and its commit if that is known.
    version: int = VERSION

    def add(self, result: Result) -> None:
        match result:
            case Comparison():
                self.comparisons.append(result)
            case Speculation():
                self.speculations.append(result)
            case Overhead():
                self.overheads.append(result)

    def each(self) -> list[Result]:
        return [*self.comparisons, *self.speculations, *self.overheads]


def save(results: Results, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")


def load(path: Path) -> Results:
    """Read a file that `save` wrote. Raise CommandError if it is damaged, or its version is not known."""
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=dict)
        if (version := saved.get("version")) not in READABLE_VERSIONS:
            raise CommandError(f"{path} has results of version {version}, and the latest that can be read is {VERSION}")
        return msgspec.convert(saved, Results)
    except msgspec.DecodeError as error:
        raise CommandError(f"{path} is not a file of results: {error}") from None
