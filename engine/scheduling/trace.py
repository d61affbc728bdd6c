"""Every move, as one structured log event with the ledger's level beside it. Never any prompt text."""

from collections.abc import Callable
from typing import Protocol

from engine.memory.ledger import Ledger
from engine.scheduling.job import Job
from statemachine import Event


class Log(Protocol):
    def __call__(self, event: str, /, **fields: object) -> object: ...


class Trace:
    def __init__(self, ledger: Ledger, log: Log, clock_s: Callable[[], float]) -> None:
        self._ledger = ledger
        self._log = log
        self.clock_s = clock_s

    def move(self, job: Job, event: Event, cause: str | None = None) -> None:
        self._write("transition", **vars(job.machine.fire(event, self.clock_s(), cause)))

    def note(self, event: str, job: Job | None = None, **fields: object) -> None:
        self._write(event, request_id=job and job.machine.request_id, **fields)

    def _write(self, event: str, **fields: object) -> None:
        self._log(event, **fields, leased_bytes=self._ledger.leased_bytes, free_bytes=self._ledger.free_bytes)
