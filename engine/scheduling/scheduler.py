"""The queue, and the admission of every step.

A turn of the loop is `plan`, `held` once the plan's leases have memory behind them, and then `land`; or `starve` or
`fault` if the turn went wrong. Jobs may be submitted and dismissed at any time, but no lease returns during a turn.
"""

import math
from collections import deque
from collections.abc import Sequence

from engine.errors import Trouble, Unserved
from engine.memory.pool import Holding, MemoryPool
from engine.request import DraftUse
from engine.scheduling.arrival import Arrival
from engine.scheduling.fitting import Fitting
from engine.scheduling.job import Exit, Job, Pick, Step
from engine.scheduling.trace import Trace
from engine.settings import EngineSettings
from statemachine import Event, State

MOST_RETRY_AFTER_S = 60  # Some clients give up at once when told to wait longer.
MEMORY_RETRY_AFTER_S = 10


class Scheduler:
    def __init__(
        self, pools: Sequence[MemoryPool], arrival: Arrival, fitting: Fitting, settings: EngineSettings, trace: Trace
    ) -> None:
        self._pools, self._arrival, self._fitting, self._settings, self._trace = (
            pools,
            arrival,
            fitting,
            settings,
            trace,
        )
        self.holds_draft = False
        self.running: list[Job] = []  # Oldest first, counting from a job's first admission.
        self.waiting: deque[Job] = deque()  # The preempted, oldest first; then the rest, as they arrived.
        self._step: Step | None = None  # The turn in progress.
        self._holding = False  # The head of the queue is waiting for memory.
        self._starved = False  # Another program has memory that the ledger counts on.
        self._closed = False
        self._clamps: dict[str, int] = {}  # Those of the last step, so that only changes are traced.
        self._typical_run_s = 1.0

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all the jobs of one request, or refuse them all."""
        try:
            for job in jobs:
                job.max_tokens = self._arrival.grant(job.prompt_tokens, job.max_tokens)
                width = self._settings.budget * self._settings.speculates
                requested = width if job.draft_budget is None else job.draft_budget
                job.draft = DraftUse(requested, requested * self._settings.speculates)
            self._check_queue()
        except Unserved as error:
            error.__traceback__ = None  # Its frames hold the whole request.
            for job in jobs:
                self._finish(job, Exit(Event.REFUSED, error.trouble, error))
        else:
            self.waiting += jobs

    def dismiss(self, job: Job, why: Exit) -> None:
        """End a job, or send it back to the queue. Its first reason to leave is the one that counts."""
        if job.exit is not None:
            return
        if job.machine.state is State.IDLE:
            self.waiting.remove(job)
            self._finish(job, why)
        else:
            job.exit = why
            self._trace.move(job, why.event, why.cause)
            if self._step is None:
                self._repark()

    def time_out(self, jobs: Sequence[Job]) -> None:
        """A request has used up its time in the queue. One that has been admitted meanwhile goes on."""
        if not jobs[0].owner.promised and all(job.machine.state is State.IDLE for job in jobs):
            error = self._busy(f"no room came free within {self._settings.queue_timeout:g} s (--queue-timeout)")
            for job in jobs:
                self.dismiss(job, Exit(Event.REFUSED, "queue_timeout", error))

    def close(self, *, cut_short: bool) -> None:
        """Refuse every request that has not begun, now and later. With `cut_short`, end the others too."""
        self._closed = True
        for job in [*self.waiting, *self.running]:
            if cut_short or not job.owner.promised:
                self._turn_away(job, _shutting_down())

    def plan(self) -> Step | None:
        """Choose the next step and lease all that it needs, or return None if there is nothing to do."""
        self._admit()
        if not self.running:
            return None
        while not (found := self._fitting.largest(self.running, holds_draft=self.holds_draft, starved=self._starved)):
            assert len(self.running) > 1, "a request that was granted on arrival does not fit alone"
            self._preempt(self.running[-1], "memory_short")
        step, chunk_tokens = found
        self._note_clamps(step, chunk_tokens)
        # What may be shrinking comes first, to make room for what is growing.
        if not step.holds_draft:
            self._park_draft(self.running[0], "memory_short")
        for site, pool in enumerate(self._pools):
            pool.lease_scratch(*step.shapes)
            for job in self.running:
                pool.grow(job.holdings[site], step.pages(job))
        if step.holds_draft and not self.holds_draft:
            self.unpark_draft()
            self._trace.note("unpark", self.running[0], model="draft")
        self._step = step
        return step

    def unpark_draft(self) -> None:
        """The caller knows that it fits."""
        self.holds_draft = True
        for pool in self._pools:
            pool.unpark_draft()

    def held(self) -> None:
        """The memory is really there, so newcomers can be promised an answer."""
        for job in self.running:
            if job.machine.state is State.PARKED:
                self._trace.move(job, Event.TARGET_READY)
                job.owner.started()

    def land(self, picks: Sequence[Sequence[Pick]]) -> None:
        """The step has run. Each sampled job has one pick, after those that were drafted and accepted."""
        assert self._step is not None
        sampled = self._step.sampled
        for job, rows in self._step.rows.items():
            job.stored += rows
        for job, line in zip(sampled, picks, strict=True):
            for index, pick in enumerate(line):
                if job.exit is None:
                    job.stored += index > 0
                    job.draft.accepted += index < len(line) - 1
                    self._append(job, pick)
        self._end_turn()

    def starve(self, detail: str, *, spoiled: bool = False) -> None:
        """The system refused memory that the ledger had granted. The step gives way first, and then the youngest.

        If it came too late for the step to be run again, all must read their text anew.
        """
        youngest = self.running[-1]
        others = [job for job in self.running if job.owner is not youngest.owner]
        if not self._starved or youngest.exit is not None:
            self._starved = True
        elif len(self.running) > 1 and (youngest.owner.promised or not others):
            self._preempt(youngest, Trouble.MEMORY_TAKEN)
        else:
            message = f"another program has taken memory that this request needs: {detail}"
            error = Unserved(Trouble.MEMORY_TAKEN, message, retry_after_s=MEMORY_RETRY_AFTER_S)
            for job in [*self.running, *self.waiting]:
                if job.owner is youngest.owner:
                    self._turn_away(job, error)
        for job in self.running:
            if spoiled and job.exit is None:
                self._preempt(job, Trouble.MEMORY_TAKEN)
        self._end_turn()

    def fault(self, *, fatal: bool = False) -> None:
        """The device failed, so whatever the step was writing cannot be trusted. If `fatal`, nor can anything else."""
        assert self._step is not None
        error = Unserved(Trouble.FAULT, "the device failed during this request; the server's log has the cause")
        for job in [*self.running, *self.waiting] if fatal else self._step.rows:
            if job.owner.promised or not fatal:
                self.dismiss(job, Exit(Event.FAILED, error.trouble, error))
        if fatal:
            self.close(cut_short=True)  # Those that have not begun are told to try again.
        self._end_turn()

    # The moves when memory is short, in order: hold newcomers, take a smaller step, preempt the youngest.

    def _admit(self) -> None:
        self._holding = False
        while self.waiting and len(self.running) < self._settings.max_running:
            job = self._next_in_line()
            if self.running and (self._starved or not self._fitting.has_room_for([*self.running, job])):
                self._holding = True
                return
            self.waiting.remove(job)
            self.running.append(job)
            job.holdings = [Holding() for _ in self._pools]
            self._trace.note("admit", job, prompt_tokens=job.prompt_tokens, max_tokens_granted=job.max_tokens)
            self._trace.move(job, Event.ADMITTED)

    def _next_in_line(self) -> Job:
        """Requests start in the order they came. But one with many answers lets others start before its next."""
        head = self.waiting[0]
        if State.PARKED in head.machine.path:  # It was preempted, and is older than all who wait.
            return head
        busy = {job.owner for job in self.running}
        return next((job for job in self.waiting if job.owner not in busy), head)

    def _note_clamps(self, step: Step, chunk_tokens: int) -> None:
        wanted_width = self._fitting.wanted_width(self.running)
        sizes = {
            "chunk_tokens": (self._fitting.wanted_chunk(self.running), chunk_tokens),
            "draft_width": (wanted_width, step.width),
        }
        clamps = {what: granted for what, (requested, granted) in sizes.items() if granted < requested}
        for what, granted in sorted(clamps.items() - self._clamps.items()):
            self._trace.note("clamp", self.running[0], what=what, requested=sizes[what][0], granted=granted)
        self._clamps = clamps
        for job in (job for job in self.running if wanted_width and job.may_draft):
            job.draft.granted_width = min(job.draft.granted_width, step.width)

    def _park_draft(self, job: Job, cause: str) -> None:
        if self.holds_draft:
            self.holds_draft = False
            for pool in self._pools:
                pool.park_draft()
            self._trace.note("park", job, model="draft", cause=cause)

    def _preempt(self, job: Job, cause: str) -> None:
        self._trace.note("preempt", job, cause=cause, stored_tokens=job.stored)
        self.dismiss(job, Exit(Event.PREEMPTED, cause))

    def _append(self, job: Job, pick: Pick) -> None:
        if job.machine.state is State.PREFILL:
            self._trace.move(job, Event.PROMPT_READ)
        job.output.append(pick.token)
        job.output_counts[pick.token] += 1
        if job.owner.picked(job, pick):
            self.dismiss(job, Exit(Event.FINISHED, "stop"))
        elif len(job.output) == job.max_tokens:
            self.dismiss(job, Exit(Event.FINISHED, "length"))

    def _turn_away(self, job: Job, error: Unserved) -> None:
        self.dismiss(job, Exit(Event.FAILED if job.owner.promised else Event.REFUSED, error.trouble, error))

    def _end_turn(self) -> None:
        self._step = None
        self._repark()

    def _repark(self) -> None:
        leaving = [(job, job.exit) for job in self.running if job.exit is not None]
        if not leaving:
            return
        self.running = [job for job in self.running if job.exit is None]
        for site, pool in enumerate(self._pools):
            pool.release(job.holdings[site] for job, _ in leaving)
            if not self.running:
                pool.release_scratch()
        if not self.running:
            self._clamps = {}
            if self._settings.draft_residency == "request-scoped":
                self._park_draft(leaving[-1][0], "request_ended")
        for job, why in reversed(leaving):
            job.holdings, job.stored = [], 0
            if why.event is Event.PREEMPTED:  # It keeps its tokens, and reads them again when its turn comes.
                job.exit = None
                self._trace.move(job, why.event, why.cause)
                self.waiting.appendleft(job)
            else:
                self._starved = False
                run_s = job.machine.seconds_in[State.PREFILL] + job.machine.seconds_in[State.DECODING]
                self._typical_run_s += (run_s - self._typical_run_s) / 4
                self._finish(job, why)

    def _finish(self, job: Job, why: Exit) -> None:
        job.exit, job.prompt = why, ()  # A job and its owner form a cycle, which may be collected only much later.
        if why.event is Event.REFUSED and why.error is not None:
            self._trace.note("refuse", job, cause=why.cause, message=str(why.error), **why.error.details)
        self._trace.move(job, why.event, why.cause)
        job.owner.ended(job)

    def _check_queue(self) -> None:
        if self._closed:
            raise _shutting_down()
        queued = len({job.owner for job in self.waiting if not job.owner.promised})
        about_to_start = 0 if self._holding and self.waiting else self._settings.max_running - len(self.running)
        if queued >= self._settings.max_queue + about_to_start:
            raise self._busy(f"the queue is full: {queued} requests are waiting (--max-queue)")

    def _busy(self, message: str) -> Unserved:
        next_free_s = self._typical_run_s / max(len(self.running), 1)
        return Unserved(Trouble.BUSY, message, retry_after_s=min(max(math.ceil(next_free_s), 1), MOST_RETRY_AFTER_S))


def _shutting_down() -> Unserved:
    return Unserved(Trouble.SHUTDOWN, "the server is shutting down", retry_after_s=1)
