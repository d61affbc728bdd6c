"""Gives a server on the idle card an answer to write, and records its CPU time at every step.

Python imports this file at start-up if its folder is on PYTHONPATH. The idle card samples only token 0, which is
nothing like a text. Here the token that a row samples is instead read from the array that SCRIPTED_TOKENS names, at the
next position. Each step appends a line to SCRIPTED_STEPS: its first position, its number of rows, and the CPU seconds
so far of the step thread and of the whole process.
"""

import os
import time
from collections.abc import Sequence

import numpy as np

from engine.backends.batch import Batch
from engine.backends.runner import Runner
from engine.programs.program import Shape

_tokens = np.load(os.environ["SCRIPTED_TOKENS"]).tolist()
_steps = os.open(os.environ["SCRIPTED_STEPS"], os.O_WRONLY | os.O_APPEND)
_run, _sampled_tokens = Runner.run, Runner.sampled_tokens
_batch = Batch()


def run(runner: Runner, shape: Shape, batches: Sequence[Batch], **options: bool) -> None:
    global _batch
    _batch = batches[0]
    _run(runner, shape, batches, **options)


def sampled_tokens(runner: Runner, shape: Shape, count: int) -> list[tuple[int, float]]:
    _sampled_tokens(runner, shape, count)
    rows = _batch.rows
    os.write(_steps, b"%d %d %.9f %.9f\n" % (rows[0].position, len(rows), time.thread_time(), time.process_time()))
    return [(_tokens[rows[each.row].position + 1], 0.0) for each in _batch.sampling_rows]


Runner.run, Runner.sampled_tokens = run, sampled_tokens  # type: ignore[assignment]
