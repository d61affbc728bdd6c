"""Measures the time spent outside the kernels: in each decode step, on the CPU and for a card, and at start-up.

Every figure comes from a real server process. Steps are timed while the server streams to a client over HTTP.
"""

import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from api.client.connection import Client
from api.client.launch import local_server
from testkit.models.stand_ins import QWEN36_27B

MAX_OUTSIDE_PERCENT, MAX_GAP_US, MAX_START_S = 3, 300, 2
WINDOW_CHUNKS = 16
# What the host does for a step depends on the layers, the state and the vocabulary, but not on the widths.
NARROW_27B = replace(QWEN36_27B, name="Narrow-27B", blueprint=replace(QWEN36_27B.blueprint, width=256, ffn=256))


class Load(NamedTuple):
    """The requests that run while steps are timed."""

    streams: int = 1
    logprobs: bool = False
    prompt_tokens: int = 16
    output_tokens: int = 192

    def __str__(self) -> str:
        streams = "1 stream" if self.streams == 1 else f"{self.streams} streams"
        logprobs = ", with log-probabilities" if self.logprobs else ""
        return f"{streams}, {self.prompt_tokens:,} deep{logprobs}"


LOADS = (Load(), Load(logprobs=True), Load(8), Load(8, logprobs=True), Load(prompt_tokens=4096))


@dataclass(frozen=True)
class Figure:
    """The samples of one overhead measurement, and its target."""

    label: str
    unit: str
    samples: list[float]
    target: float  # The median should be under it.


def figures(stepping_model: Path, starting_model: Path, threads: int, rounds: int) -> Iterator[Figure]:
    """Yield every overhead figure. Steps are timed on `stepping_model`, and start-up on `starting_model`."""
    arguments = ["--device=cpu", f"--threads={threads}"]
    with local_server([str(stepping_model), *arguments]) as server, Client(server.url) as client:
        for load in LOADS:
            percentages = [100 * each.share for each in step_times(client, load)]
            yield Figure(f"outside the CPU's kernels: {load}", "% of a step", percentages, MAX_OUTSIDE_PERCENT)
    with idle_card() as gaps_s:
        for load in LOADS:
            yield Figure(f"CUDA's host path: {load}", "µs a step", [1e6 * gap for gap in gaps_s(load)], MAX_GAP_US)
    yield Figure("start to ready", "s", start_times_s(starting_model, rounds, arguments), MAX_START_S)


class StepTime(NamedTuple):
    """The mean time of a run of steps: the part outside the kernels, and the whole."""

    outside_s: float
    whole_s: float

    @property
    def share(self) -> float:
        return self.outside_s / self.whole_s


def step_times(client: Client, load: Load) -> list[StepTime]:
    """Return the mean step times between successive readings of the server's `/status` totals.

    The totals cover every step, so the slower steps that allocate a new page are included.
    """
    totals = _while_all_decode(client, load, lambda status: status["work"])
    times = []
    for before, after in pairwise(totals):
        steps, busy_s, device_s = (after[name] - before[name] for name in ("steps", "busy_s", "device_s"))
        if steps:
            times.append(StepTime((busy_s - device_s) / steps, busy_s / steps))
    return times


@contextmanager
def idle_card() -> Iterator[Callable[[Load], list[float]]]:
    """Start a server on a card that computes nothing, and yield a function that times CUDA's host path.

    The function runs a load, and returns the seconds from the end of each step's graph to the launch of the next.
    """
    with tempfile.TemporaryDirectory() as folder, idle_server(Path(folder), {}) as client:
        gaps = Path(folder, "gaps")

        def gaps_s(load: Load) -> list[float]:
            first, *_, last = _while_all_decode(client, load, lambda status: gaps.stat().st_size)
            return [float(line) for line in gaps.read_bytes()[first:last].split()]

        yield gaps_s


@contextmanager
def idle_server(folder: Path, variables: Mapping[str, str], imports: Sequence[Path] = ()) -> Iterator[Client]:
    """Serve the 27B's layers on a card that computes nothing, with more variables and more folders to import from.

    The card's times go to the file `gaps` in `folder`.
    """
    (gaps := folder / "gaps").touch()
    paths = filter(None, (Path(__file__).with_name("idle_card"), *imports, os.environ.get("PYTHONPATH")))
    own = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "IDLE_CARD_GAPS": str(gaps), "XDG_CACHE_HOME": str(folder)}
    arguments = [str(NARROW_27B.write(folder, header_only=True)), "--device=cuda"]
    with local_server(arguments, {**os.environ, **own, **variables}) as server, Client(server.url) as client:
        yield client


def start_times_s(model: Path, rounds: int, arguments: Sequence[str] = ("--device=cpu",)) -> list[float]:
    """Return the seconds from starting a server to its first 200 from /health, for each round.

    One uncounted start comes first. It puts the model in the page cache, and writes the bytecode as pip would have.
    """
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    times = []
    with httpx.Client(trust_env=False) as http:
        for _ in range(1 + rounds):
            began_s = time.perf_counter()
            with local_server([str(model), *arguments], variables) as server:
                http.get(f"{server.url}/health").raise_for_status()
                times.append(time.perf_counter() - began_s)
    return times[1:]


def _while_all_decode(client: Client, load: Load, read: Callable[[dict[str, Any]], Any]) -> list[Any]:
    """Run the load, and return `read(status)` for every WINDOW_CHUNKS chunks during which all streams decode."""
    words, readings = client.tokenize("Cars wait on the ramp while the attendant counts the free spaces."), []
    body = {"max_tokens": load.output_tokens, "ignore_eos": True, "temperature": 0, "draft_budget": 0}
    body |= {"logprobs": 0} if load.logprobs else {}

    def listen(stream: int) -> None:
        prompt = random.choices(words, k=load.prompt_tokens)
        with client.stream("/v1/completions", {**body, "prompt": prompt}) as chunks:
            for number, _ in enumerate(chunks, 1):
                is_due = stream == 0 and number % WINDOW_CHUNKS == 0
                if is_due and (status := client.status())["requests"]["DECODING"] == load.streams:
                    readings.append(read(status))

    with ThreadPoolExecutor(load.streams) as pool:
        list(pool.map(listen, range(load.streams)))
    if len(readings) < 2:
        raise RuntimeError(f"the streams ({load}) were not all decoding for long enough to be measured")
    return readings
