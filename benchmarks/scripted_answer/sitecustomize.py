"""Gives a server on the idle card an answer to write, and records its CPU time at every step.

Python imports this file at start-up if its folder is on PYTHONPATH. The idle card samples only token 0, which is
nothing like a text. Here the token that a row samples is instead read from the array that SCRIPTED_TOKENS names, at the
next position. Each step appends a line to SCRIPTED_STEPS: its first position, its number of rows, and the CPU seconds
so far of the step thread and of the whole process. Those leave out the time of the stand-ins: this file's reading and
recording, and the idle card's sleep, its own log, and the zeros that it writes for a result.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from engine.backends.batch import Batch
from engine.backends.runner import Runner
from engine.programs.program import Shape

_tokens = np.load(os.environ["SCRIPTED_TOKENS"]).tolist()
_steps = os.open(os.environ["SCRIPTED_STEPS"], os.O_WRONLY | os.O_APPEND)
_run, _sampled_tokens = Runner.run, Runner.sampled_tokens
_batch = Batch()
_own_s = 0.0


def _uncounted(stand_in: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        global _own_s
        began_s = time.thread_time()
        result = stand_in(*arguments)
        _own_s += time.thread_time() - began_s
        return result

    return call


def run(runner: Runner, shape: Shape, batches: Sequence[Batch], **options: bool) -> None:
    global _batch
    _batch = batches[0]
    _run(runner, shape, batches, **options)


def sampled_tokens(runner: Runner, shape: Shape, count: int) -> list[tuple[int, float]]:
    _sampled_tokens(runner, shape, count)
    tokens: list[tuple[int, float]] = _record_and_sample()
    return tokens


@_uncounted
def _record_and_sample() -> list[tuple[int, float]]:
    rows, thread_s, process_s = _batch.rows, time.thread_time() - _own_s, time.process_time() - _own_s
    os.write(_steps, b"%d %d %.9f %.9f\n" % (rows[0].position, len(rows), thread_s, process_s))
    return [(_tokens[rows[each.row].position + 1], 0.0) for each in _batch.sampling_rows]


Runner.run, Runner.sampled_tokens = run, sampled_tokens  # type: ignore[assignment]
cupy.Stream.finish_graph, cupy.read_zeros = _uncounted(cupy.Stream.finish_graph), _uncounted(cupy.read_zeros)
