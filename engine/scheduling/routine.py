"""A step that can be taken again as it was admitted, because it needs nothing that is not held already.

While the same jobs decode, what a step demands changes only when one of them needs another page. Until then, pricing it
anew would choose the same step and lease nothing.
"""

from collections.abc import Sequence
from operator import attrgetter, le
from typing import NamedTuple, Self

from engine.scheduling.job import Job, Step
from statemachine import State


class Routine(NamedTuple):
    step: Step
    jobs: Sequence[Job]
    most_lengths: Sequence[int]

    @classmethod
    def of(cls, step: Step, running: Sequence[Job]) -> Self | None:
        """The step has all its leases."""
        if any(job.machine.state is not State.DECODING for job in running):
            return None
        return cls(step, list(running), [step.most_length(job) for job in running])

    def suits(self, running: list[Job]) -> bool:
        """No job may have left since, not even to come back."""
        return running == self.jobs and all(map(le, map(attrgetter("length"), running), self.most_lengths))
