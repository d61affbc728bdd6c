"""Measures the host's CPU time for a step that verifies 16 rows with penalties, early and late in a long answer.

A real server on the idle card streams to a client over HTTP. The answer copies the prompt with an edit now and then, so
the lookup has tokens to propose and some are rejected. A sample is all the CPU time from one step's result to the
next one's, whether or not a real card would be busy meanwhile, less that of the stand-ins for the card and the model.
`python -m benchmarks.tree_overhead` runs this alone.
"""

import statistics
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.overhead import Figure, idle_server

ROWS, MAX_STEP_US = 16, 1000
OUTPUT_TOKENS = (100, 10_000)
TIMED_TOKENS = 1000  # Steps are timed from each of those lengths for this many more tokens.
EDIT_EVERY_TOKENS = 50  # On average.
TEXT_TOKENS = range(1000, 200_000)
SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 0}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.1, "repeat_penalty": 1.05}


class Reading(NamedTuple):
    """A step's first position and its rows, and the CPU time used until its result came."""

    position: float
    rows: float
    thread_s: float
    process_s: float


def figures(output_tokens: Sequence[int] = OUTPUT_TOKENS, timed_tokens: int = TIMED_TOKENS) -> Iterator[Figure]:
    """Yield the step thread's time and the rest of the server's, after each of these lengths of output."""
    length = max(output_tokens) + timed_tokens
    readings = _readings(length)
    for tokens in output_tokens:
        steps = list(wide_steps(readings, range(length + tokens, length + tokens + timed_tokens)))
        if not steps:
            raise RuntimeError(f"no step had {ROWS} rows after {tokens:,} tokens of output")
        what = f"{ROWS} rows with penalties, after {tokens:,} tokens"
        yield Figure(f"the step loop: {what}", "CPU µs a step", [1e6 * each for each, _ in steps], MAX_STEP_US)
        yield Figure(f"with JSON and sockets: {what}", "CPU µs a step", [1e6 * each for _, each in steps], MAX_STEP_US)


def wide_steps(readings: Iterable[Reading], positions: range) -> Iterator[tuple[float, float]]:
    """Yield the step thread's seconds and the process's, between each two 16-row steps that start in `positions`."""
    for before, after in pairwise(readings):
        if before.rows == after.rows == ROWS and int(before.position) in positions:
            yield after.thread_s - before.thread_s, after.process_s - before.process_s


def _readings(length: int) -> list[Reading]:
    """Have the server answer a prompt of `length` tokens with as many, and return a reading for each step."""
    rng = np.random.default_rng(0)
    prompt, edits = rng.integers(TEXT_TOKENS.start, TEXT_TOKENS.stop, (2, length))
    answer = np.where(rng.random(length) < 1 / EDIT_EVERY_TOKENS, edits, prompt)
    body = {"prompt": prompt.tolist(), "max_tokens": length, "ignore_eos": True, "draft_budget": ROWS - 1}
    with tempfile.TemporaryDirectory() as name:
        tokens, steps = Path(name, "tokens.npy"), Path(name, "steps")
        np.save(tokens, np.concatenate([prompt, answer]))
        steps.touch()
        variables = {"SCRIPTED_TOKENS": str(tokens), "SCRIPTED_STEPS": str(steps)}
        with (
            idle_server(Path(name), variables, [Path(__file__).with_name("scripted_answer")]) as client,
            client.stream("/v1/completions", body | SAMPLING | PENALTIES) as chunks,
        ):
            for _ in chunks:
                pass
        return [Reading(*map(float, line.split())) for line in steps.read_text().splitlines()]


if __name__ == "__main__":
    for figure in figures():
        median, mean = statistics.median(figure.samples), statistics.mean(figure.samples)
        print(f"{figure.label}: median {median:.0f}, mean {mean:.0f} {figure.unit}, of {len(figure.samples)} steps")
