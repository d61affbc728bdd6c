"""The jobs that wait: who is next, and when no more can be taken."""

import math
from collections import deque
from collections.abc import Sequence

from engine.errors import Trouble, Unserved
from engine.programs.operands import PAGE_TOKENS
from engine.scheduling.job import Job
from engine.settings import EngineSettings
from statemachine import State

MOST_RETRY_AFTER_S = 60  # Some clients give up at once when told to wait longer.
MOST_QUEUED_TOKENS = 1 << 22  # No ledger covers their text. One request may always wait, however long.


class Queue:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self.jobs: deque[Job] = deque()  # The preempted, oldest first; then the rest, as they arrived.
        self.is_held = False  # Its head is waiting for memory.
        self._typical_run_s = 1.0

    def check_room_for(self, jobs: Sequence[Job], running: int) -> None:
        """Raises Unserved. These are one request's."""
        queued = {job.owner for job in self.jobs if not job.owner.promised}
        about_to_start = 0 if self.is_held and self.jobs else self._settings.max_running - running
        if len(queued) >= self._settings.max_queue + about_to_start:
            raise self.busy(f"the queue is full: {len(queued)} requests are waiting (--max-queue)", running)
        if (tokens := _tokens_held(self.jobs)) and tokens + _tokens_held(jobs) > MOST_QUEUED_TOKENS:
            raise self.busy(f"the queue is full: prompts of {tokens} tokens in all are waiting", running)

    def next_in_line(self, running: Sequence[Job]) -> Job | None:
        """Requests start in the order they came. But one with many answers lets others start before its next."""
        if not self.jobs or len(running) >= self._settings.max_running:
            return None
        job = self.jobs[0]
        if State.PARKED not in job.machine.path:  # Or it was preempted, and is older than all who wait.
            busy = {each.owner for each in running}
            job = next((each for each in self.jobs if each.owner not in busy), job)
        return None if any(_is_reading_for(other, job) for other in running) else job

    def learn_from(self, job: Job) -> None:
        run_s = sum(job.machine.seconds_in[state] for state in (State.COMPRESSING, State.PREFILL, State.DECODING))
        self._typical_run_s += (run_s - self._typical_run_s) / 4

    def busy(self, message: str, running: int) -> Unserved:
        next_free_s = self._typical_run_s / max(running, 1)
        return Unserved(Trouble.BUSY, message, retry_after_s=min(max(math.ceil(next_free_s), 1), MOST_RETRY_AFTER_S))


def _tokens_held(jobs: Sequence[Job]) -> int:
    """The answers to one prompt share it."""
    return sum({id(job.compressing or job.prompt): job.source_tokens for job in jobs}.values())


def _is_reading_for(other: Job, job: Job) -> bool:
    """Whether another answer to the same prompt is still reading it, so that this one need not."""
    if other.owner is not job.owner or other.machine.state is State.DECODING:
        return False
    if job.compressing:
        return True
    return job.uses_cache and other.prompt is job.prompt and job.length > PAGE_TOKENS
