"""The step loop: it asks the models' schedulers for an action, allocates and runs it, and reports the result.

It has a thread of its own, and goes from step to step without waiting for the event loop. It holds `lock` except while
it allocates or runs an action, or waits for work. Any other thread must hold that lock to touch the scheduler, its jobs
or the ledgers. Moves of cached state run on `Mover`'s threads, and the loop only starts them.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import structlog

from engine.execution.executor import Executor
from engine.execution.outcome import Outcome, carry_out
from engine.loading.assembly import Assembly
from engine.scheduling.job import Action, Exit, Job, Step
from engine.scheduling.rotation import Rotation
from engine.scheduling.scheduler import Scheduler
from engine.serving.mover import Mover
from engine.serving.status import Work

log = structlog.get_logger()

Result = TypeVar("Result")

MAX_FLUSH_S = 3.0  # For writing to the disk cache at shutdown. Container runtimes allow 10 s, and draining may take 7.


def _log_error(event: str, /, **fields: object) -> None:
    log.error(event, **fields)  # Just naming `log.error` binds a logger, which is too slow for every step.


class StepLoop:
    """Runs the scheduler's actions (steps and cache transfers) one at a time, on its own thread, until it is stopped.

    Callbacks run on that thread with `lock` held, so they must not block.
    """

    def __init__(
        self,
        assemblies: Sequence[Assembly],
        executors: Sequence[Executor],
        sleep_idle_s: float | None,
        device_clock_s: Callable[[], float],
    ) -> None:
        """Each model has an assembly and an executor. After `sleep_idle_s` without work, if any, all are parked.

        `device_clock_s` returns the total time that the devices have spent computing.
        """
        self._device_clock_s, self._clock_s = device_clock_s, assemblies[0].trace.clock_s
        self._assemblies, self._executors, self._rotation = assemblies, executors, Rotation(assemblies)
        self._schedulers = [assembly.scheduler for assembly in assemblies]
        self._sleep_idle_s = sleep_idle_s and min(sleep_idle_s, threading.TIMEOUT_MAX)
        self.lock = threading.RLock()
        self._work_arrived = threading.Condition(self.lock)
        self._mover = Mover(executors[0].work, self.wake)
        self._awaiting_sleep: list[Callable[[], object]] = []
        self._stop_by_s: float | None = None
        self._steps, self._busy_s, self._device_s = 0, 0.0, 0.0
        self._counted_to_s = 0.0

    # From other threads.

    def close(self, *, cut_short: bool) -> None:
        with self.lock:
            for scheduler in self._schedulers:
                scheduler.close(cut_short=cut_short)
            self._work_arrived.notify()

    def sleep(self, then: Callable[[], object]) -> None:
        """Ask the loop to park every model, evict the cache from the devices and call `then`, once no request runs.

        This call returns at once. `then` runs on the step thread.
        """
        with self.lock:
            self._awaiting_sleep.append(then)
            self._work_arrived.notify()

    def stop(self) -> None:
        """End every job, and make `run` return once the disk cache has been written, or `MAX_FLUSH_S` has passed.

        An action in flight completes first, so that its leases can be released.
        """
        with self.lock:
            self.close(cut_short=True)
            self._stop_by_s = self._clock_s() + MAX_FLUSH_S

    def work(self) -> Work:
        """Return the totals since start-up of completed steps, of busy time, and of the time that devices computed."""
        with self.lock:
            return Work(self._steps, self._busy_s, self._device_s)

    def wake(self) -> None:
        """Make the loop plan again, if it is waiting."""
        with self.lock:
            self._work_arrived.notify()

    # On the step thread.

    def run(self, on_device_lost: Callable[[], object]) -> None:
        """Run actions until `stop` is called. With none to run, wait, and park the models after `sleep_idle_s`.

        `on_device_lost` is called after an action in which a device has failed for good.
        """
        with self.lock:
            self._counted_to_s = self._clock_s()
            while self._stop_by_s is None or self._clock_s() < self._stop_by_s:
                if planned := self._rotation.plan():
                    self._run_action(*planned, on_device_lost)
                elif self._rotation.moves.in_flight:
                    self._wait_for_move()
                elif self._stop_by_s is not None:
                    break
                elif cause := self._idle():
                    self._fall_asleep(cause, on_device_lost)
            self._rotation.moves.give_up()
            self._mover.stop()

    def _fall_asleep(self, cause: str, on_device_lost: Callable[[], object]) -> None:
        for index, scheduler in enumerate(self._schedulers):
            if action := scheduler.plan_sleep(cause):
                self._run_action(index, action, on_device_lost)
        while self._awaiting_sleep:
            self._awaiting_sleep.pop()()

    def _wait_for_move(self) -> None:
        is_busy = self._rotation.is_running
        if self._stop_by_s is None:
            self._work_arrived.wait(self._rotation.wait_s)
        else:
            self._work_arrived.wait(self._stop_by_s - self._clock_s())
        if not is_busy:
            self._counted_to_s = self._clock_s()

    def _idle(self) -> str | None:
        """Wait until woken, and return None. If it is time to park the models instead, return the cause to trace.

        That is "asked" if `sleep` has been called, or "idle" once `sleep_idle_s` has passed without work.
        """
        if self._awaiting_sleep:
            return "asked"
        is_asleep = all(assembly.parking.is_asleep for assembly in self._assemblies)
        was_woken = self._work_arrived.wait(None if is_asleep else self._sleep_idle_s)
        self._counted_to_s = self._clock_s()
        return None if was_woken or self._rotation.is_waiting else "idle"

    def _run_action(self, index: int, action: Action, on_device_lost: Callable[[], object]) -> None:
        scheduler, executor = self._schedulers[index], self._executors[index]
        bystanders = self._rotation.hold_others(index, action)
        outcome = carry_out(action, scheduler, executor, self._unlocked, self._mover.start, _log_error)
        self._rotation.release_others(bystanders, is_device_lost=outcome is Outcome.DEVICE_LOST)
        if outcome is Outcome.DEVICE_LOST:
            self.close(cut_short=True)
            on_device_lost()
        if outcome is Outcome.COMPLETED and isinstance(action, Step):
            self._steps += 1
        since_s, self._counted_to_s = self._counted_to_s, self._clock_s()
        self._busy_s += self._counted_to_s - since_s
        self._device_s = self._device_clock_s()

    def _unlocked(self, blocking: Callable[[Action], Result], action: Action) -> Result:
        self.lock.release()
        try:
            return blocking(action)
        finally:
            self.lock.acquire()


class ModelQueue:
    """Passes one model's jobs to its scheduler, from any thread."""

    def __init__(self, loop: StepLoop, scheduler: Scheduler) -> None:
        self.lock, self._wake, self._scheduler = loop.lock, loop.wake, scheduler

    def submit(self, jobs: Sequence[Job]) -> None:
        with self.lock:
            self._scheduler.submit(jobs)
            self._wake()

    def dismiss(self, jobs: Sequence[Job], why: Exit) -> None:
        with self.lock:
            for job in jobs:
                self._scheduler.dismiss(job, why)
            self._wake()  # The loop may be waiting for a move that only these jobs needed.

    def time_out(self, jobs: Sequence[Job]) -> None:
        with self.lock:
            self._scheduler.time_out(jobs)
