"""Runs stages one after another, so that a crash, a poisoned context or a hang costs only its own stage."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

from tests.gpu_check import ROOT, SKIPPED


class Stage(NamedTuple):
    name: str
    share_s: float  # It may also use what earlier stages left over.
    command: list[str]


class Outcome(NamedTuple):
    name: str
    status: str
    took_s: float
    verdict: str

    @property
    def failed(self):
        return self.status not in ("passed", "skipped")

    def __str__(self):
        return f"{self.status:<9} {self.name:<20} {self.took_s:>4.0f} s  {self.verdict:.200}"


def run_stages(stages, variables, say, spare_s=0):
    outcomes, deadline_s = [], time.monotonic() + spare_s
    for stage in stages:
        say(f"\n== {stage.name}")
        started_s = time.monotonic()
        deadline_s += stage.share_s
        code, output = _run(stage.command, variables, deadline_s - started_s)
        say(output)
        status = {0: "passed", SKIPPED: "skipped", None: "TIMED OUT"}.get(code, "FAILED")
        verdict = output.rpartition("\n")[2]
        if code is not None and code < 0:
            verdict = f"{signal.strsignal(-code)}, after: {verdict}"
        outcomes.append(Outcome(stage.name, status, time.monotonic() - started_s, verdict))
    return outcomes


def _run(command, variables, limit_s):
    """The exit code, or None if time ran out; and all that was printed until then."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:  # A pipe would be held open by a stuck grandchild.
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
        try:
            code = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may never end.
                process.wait(2)
        log.seek(0)
        return code, log.read().rstrip()
