"""Chooses the step loop's next action, and leases its memory before anything is allocated.

An action is a step of the model, or a transfer of cached state. For each, the loop calls:

1. `plan`, which admits waiting jobs, picks the largest step that fits, and takes its leases;
2. `on_allocated`, once real memory is behind those leases;
3. `on_completed` with the sampled tokens, or else `on_out_of_memory` or `on_fault`.

A transfer between the card, the host and the disk is a move. The loop only starts it, and calls `on_move_started` in
place of `on_completed`. A later `plan` finds that it is over. A job that needs a move is paused until then, and is
priced like the others but gets no rows.

The step is chosen first, counting the memory of idle models and idle cache as free. Those models are then parked, and
that cache evicted, as far as the step needs. New jobs wait until they fit at full speed. If the running jobs outgrow
memory, the step shrinks (see `StepPlanner`). If even the smallest does not fit, a job is preempted: a request's extra
answer if one is running, and otherwise the newest job.

Jobs may be submitted and dismissed at any time, but no lease is released while an action is in flight.
"""

from collections.abc import Sequence
from functools import partial

from engine.errors import Trouble, Unserved
from engine.memory.pool import MemoryPool
from engine.memory.transfer import Transfer
from engine.prefixes.cache import PrefixCache
from engine.prefixes.sequence import SequenceState
from engine.prefixes.store import Demand
from engine.scheduling import recovery
from engine.scheduling.admission import Admission, next_to_preempt
from engine.scheduling.arrival import Arrival
from engine.scheduling.grants import Grants
from engine.scheduling.job import Action, Exit, Job, SampledToken, Step
from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.moves import Moves
from engine.scheduling.neighbours import Neighbours
from engine.scheduling.parking import Parking
from engine.scheduling.planner import StepPlanner
from engine.scheduling.repeated_step import RepeatedStep
from engine.scheduling.shortage import Shortage
from engine.scheduling.trace import Trace
from engine.settings import EngineSettings
from statemachine import Event, State

_BEFORE_PREFILL = (State.PARKED, State.COMPRESSING, State.ENCODING)


class Scheduler:
    """Decides which jobs run, what each step does, and what is parked, evicted or preempted to make it fit.

    It leases the memory, but launches nothing. `Lifecycle` moves the jobs from state to state, `Grants` sets their
    limits, and `recovery` deals with failures.
    """

    def __init__(
        self,
        pools: Sequence[MemoryPool],
        arrival: Arrival,
        planner: StepPlanner,
        parking: Parking,
        cache: PrefixCache,
        settings: EngineSettings,
        trace: Trace,
    ) -> None:
        self._pools, self._planner, self._parking = pools, planner, parking
        self._cache, self._settings, self._grants = cache, settings, Grants(arrival, planner, settings, trace)
        self._shortage = Shortage(trace.clock_s)
        self.lifecycle = Lifecycle(len(pools), parking, cache, self._shortage, settings, trace, self._on_jobs_left)
        self.waiting = self.lifecycle.waiting
        self._admission = Admission(self.waiting, planner, settings)
        self._queue_changes_seen = 0  # As of the last round of admissions.
        self._closed = False
        self._repeated_step: RepeatedStep | None = None
        self.moves = Moves(trace)
        self._next_pages: Demand | None = None  # The last step's demand, with one more page for each stream.
        self._may_evict_ahead = False  # Once after each step.
        self.neighbours: Neighbours | None = None  # The other models, if the server has several.

    @property
    def running(self) -> list[Job]:
        """The admitted jobs, oldest first."""
        return self.lifecycle.running

    # Requests call these.

    def submit(self, jobs: Sequence[Job]) -> None:
        """Set the output limit and draft width of one request's jobs and queue them, or refuse them all.

        A refusal is not raised. It reaches the request through `Owner.ended`.
        """
        try:
            for job in jobs:
                self._grants.on_arrival(job)
            if self._closed:
                raise _shutting_down()
            self.waiting.check_room_for(jobs, self.running)
        except Unserved as error:
            error.__traceback__ = None  # Its frames would keep the whole request alive.
            self.lifecycle.refuse_on_arrival(jobs, error)
        else:
            self.lifecycle.enqueue(jobs)

    def dismiss(self, job: Job, why: Exit) -> None:
        """End or preempt a job for a reason from outside, such as its client having left.

        A running job keeps its memory until the action in flight is over. A job that is already leaving is unaffected.
        """
        self.lifecycle.dismiss(job, why)

    def time_out(self, jobs: Sequence[Job]) -> None:
        """Refuse a request's jobs for `--queue-timeout`, if all are still queued and its response has not begun.

        The caller keeps the time.
        """
        if not jobs[0].owner.promised and all(job.machine.state is State.IDLE for job in jobs):
            message = f"no room came free within {self._settings.queue_timeout:g} s (--queue-timeout)"
            error = self.waiting.busy(message, len(self.running))
            for job in jobs:
                self.lifecycle.dismiss(job, Exit(Event.REFUSED, "queue_timeout", error))

    def close(self, *, cut_short: bool) -> None:
        """Refuse every request whose response has not begun, now and later. With `cut_short`, fail the others too."""
        self._closed = True
        for job in [*self.waiting, *self.running]:
            if cut_short or not job.owner.promised:
                self.lifecycle.end_with_error(job, _shutting_down())

    # The step loop calls these.

    def plan(self) -> Action | None:
        """Choose the next action and lease all that it needs, or return None if there is nothing to do now.

        On the way, it may admit and preempt jobs, park models and evict cache. After None, call it again when a job has
        come or gone, when a move is over, or after `moves.wait_s`.
        """
        if self.moves.collect():
            self._repeated_step = None
        if self._cache.disk:
            self._cache.disk.hung_lanes = self.moves.watchdog.hung_lanes
        for sequence in (job.sequence for job in self.running):  # Only here, or a plan could change under itself.
            if sequence.awaits and sequence.awaits.has_ended:
                sequence.awaits = None
        self.lifecycle.in_flight = action = self._plan_unneeded_move() or self._plan_for_jobs()
        if isinstance(action, Step):
            self.moves.note_step_planned()
        elif not _streams(self.running):
            self.moves.note_no_streams()
        return action

    def plan_sleep(self, cause: str) -> Transfer | None:
        """Park every model of an idle server, and evict its cache from the devices.

        Return the transfer that copies entries to the host, or None if none will go there. No move may be in flight.
        """
        self._parking.park_all(cause)
        self.lifecycle.in_flight = transfer = self._cache.store.evict(None, cause)
        if transfer:
            transfer.lane = None  # There are no steps for it to run beside.
        return transfer

    def on_allocated(self) -> None:
        """Move admitted jobs on to COMPRESSING, ENCODING or PREFILL, now that the planned step's memory is allocated.

        Their responses may then begin. It does nothing if the action in flight is a transfer.
        """
        if not isinstance(step := self.lifecycle.in_flight, Step):
            return
        for job in self.running:
            if job.compressing and job.machine.state is State.PARKED and step.scoring:
                self.lifecycle.start_compressing(job)
            elif job.images and job.span_to_encode:
                if job.machine.state is State.PARKED and step.encoding and step.encoding[0] is job:
                    self.lifecycle.start_encoding(job)
            elif not job.compressing and not job.is_paused and job.machine.state in _BEFORE_PREFILL:
                self.lifecycle.start_prefill(job)

    def on_move_started(self) -> None:
        """Record that the planned transfer now runs on another thread, so that the next action may be planned."""
        assert isinstance(self.lifecycle.in_flight, Transfer)
        self.moves.add(self.lifecycle.in_flight)
        self._end_action()

    def on_completed(self, new_tokens: Sequence[Sequence[SampledToken]] = ()) -> None:
        """Record an action's results, and release the jobs that have ended or been preempted.

        `new_tokens` has, for each job that sampled and in the step's order, its accepted draft tokens and one more.
        """
        action = self.lifecycle.in_flight
        assert action is not None
        if isinstance(action, Transfer):
            action.end([True] * len(action.parts))
        else:
            sampled_jobs = action.sampled
            for job, rows in action.rows.items():
                job.sequence.computed_tokens += rows
                if job.new_logprobs:
                    self.lifecycle.add_prompt_logprobs(job)
            for job, tokens in zip(sampled_jobs, new_tokens, strict=True):
                self._add_tokens(job, tokens)
            for job in action.rows:
                for holding in job.sequence.holdings:
                    holding.slide_windows(job.computed_tokens)
                if job.sequence.encoded and all(span.stop <= job.computed_tokens for span in job.sequence.encoded):
                    self._parking.release_embeddings(job.sequence)
            self._shortage.note_step()
            self.moves.note_step_completed()
            self._may_evict_ahead = True
        self._end_action()

    def on_out_of_memory(self, detail: str, *, spoiled: bool = False) -> None:
        """Recover after the system has refused memory that the ledger had granted (see `recovery.after_refusal`)."""
        recovery.after_refusal(self.lifecycle, self._shortage, detail, spoiled=spoiled)
        self._end_action()

    def on_fault(self, *, fatal: bool = False) -> None:
        """Fail the jobs of an action that the device could not finish. If `fatal`, end all and refuse new ones."""
        recovery.after_fault(self.lifecycle, fatal=fatal)
        if fatal:
            self.close(cut_short=True)  # Requests that have not begun are told to try again.
        self._end_action()

    # With several models, `Rotation` and the other models' `Neighbours` call these.

    def join(self, neighbours: Neighbours, first: "Scheduler") -> None:
        """Share the devices with other models, and the order of arrival and the moves with the `first` of them."""
        self.neighbours = self._admission.neighbours = self._cache.store.neighbours = neighbours
        self.waiting.tickets = first.waiting.tickets
        self.moves.share(first.moves)

    def shed(self, cause: str) -> None:
        """Release all that the running jobs do not need between two steps, apart from the cache."""
        self._repeated_step = None
        self._parking.shed(self.running[0], cause)
        for job in self.running:
            self._parking.histories.release(job.sequence)

    def preempt_newest(self, cause: str) -> None:
        self.lifecycle.preempt(next_to_preempt(self.running), cause)

    # Planning.

    @property
    def _starved(self) -> bool:
        """Whether another program seems to hold memory that the ledger counts on."""
        return self._shortage.is_active

    def _can_repeat(self) -> bool:
        repeated = self._repeated_step
        return repeated is not None and not self._starved and repeated.suits(self.running, self._pools)

    def _plan_unneeded_move(self) -> Transfer | None:
        """Return a move that no job waits for: an eviction to make room for the streams' next pages, or a write."""
        may_evict, self._may_evict_ahead = self._may_evict_ahead, False
        if may_evict and self._next_pages:
            eviction = self._cache.store.make_room(self._next_pages, "memory_short")
            if eviction and eviction not in self.moves.in_flight:
                return eviction
            if not eviction and not self.neighbours:
                self._next_pages = None  # The room is there, and stays for as long as the step repeats.
        return self._cache.disk.next_write() if self._cache.disk else None

    def _plan_for_jobs(self) -> Action | None:
        """Admit jobs, and return their next step or a transfer that they need. None if they all wait, or none runs."""
        # Running jobs only grow, so while a step repeats, a job that did not fit before still does not.
        can_repeat = self._can_repeat()
        if self.waiting.changes != self._queue_changes_seen or not can_repeat:
            self._admit()
        if self._repeated_step and can_repeat:
            return self._repeated_step.step
        self._repeated_step = None
        if not self.running:
            self._shortage.reset()
        while self.running:
            on_target = [job for job in self.running if not job.compressing]
            if on_target and all(job.is_paused for job in on_target):
                break
            if action := self._try_to_plan(on_target):
                return None if action in self.moves.in_flight else action
        return None

    def _admit(self) -> None:
        """Admit waiting jobs for as long as `Admission` finds one that fits, which may preempt running ones.

        While another program holds our memory, no job joins those that run.
        """
        self.waiting.is_held = False
        while self.waiting:
            if self.running and self._starved:
                self.waiting.is_held = True
                break
            for job in self.waiting.next_of_each_request():
                self._grants.switch_if_compressed(job)
            if (start := self._admission.next_start(self.running)) is None:
                break
            self._repeated_step = None
            self.lifecycle.admit(start.job, start.preempts)
        self._queue_changes_seen = self.waiting.changes

    def _try_to_plan(self, on_target: Sequence[Job]) -> Action | None:
        """Return a leased step, or a transfer that must precede it, which may be an eviction that is already in flight.

        `on_target` has the running jobs that need no compressing. None means that it has preempted or paused a job, or
        finished some work on the cache instead, and must be called again.
        """
        found = self._planner.largest(self.running, holds_draft=self._parking.holds_draft, starved=self._starved)
        # A step without the target may not have been priced, since alone it can always make room by parking.
        if found is None or (not found[0].rows and self._planner.short_devices(self.running)):
            if not (self.neighbours and self.neighbours.give_way()):
                is_alone = len(self.running) == 1 and not any(pool.ledger.withheld_bytes for pool in self._pools)
                assert not is_alone, "a request that was granted on arrival does not fit alone"
                self.preempt_newest("memory_short")
            return None
        step, chunk_tokens = found
        if self._starved and (eviction := self._make_room_for_step(None, Trouble.MEMORY_TAKEN)):
            return eviction
        begun = [job for job in on_target if not job.sequence.may_resume]  # The others hold nothing yet.
        for job in (job for job in on_target if not job.is_paused):
            sequence = job.sequence
            if sequence.may_resume:
                return self._pausing(sequence, self._resume(job, step, begun))
            if sequence.is_at_snapshot and self._starved:
                del sequence.snapshot_positions[0]
            elif sequence.is_at_snapshot:
                return self._pausing(sequence, self._cache.save(sequence, partial(self._make_way, step, begun)))
        demand = self._make_way(step, begun)
        if eviction := self._make_room_for_step(demand, "memory_short"):
            return eviction

        if begun:
            self._grants.note_clamps(step, chunk_tokens, on_target)
            for site, pool in enumerate(self._pools):
                if step.rows:
                    pool.lease_scratch(*step.shapes)
                for job in begun:
                    pool.grow(job.sequence.holdings[site], {kind: step.pages(job, kind) for kind in pool.page_pools})
            self._parking.histories.lease()
        self._parking.unpark_for(step, self.running[0])
        self._repeated_step = None if self._starved else RepeatedStep.of(step, self.running, self._pools)
        self._next_pages, kind = None, self._cache.store.tree_kind
        if (streams := _streams(begun)) and not self._cache.store.is_host_main:
            self._next_pages = demand._replace(pages={**demand.pages, kind: demand.pages[kind] + streams})
        return step

    def _resume(self, job: Job, step: Step, begun: Sequence[Job]) -> Transfer | None:
        """Make room for a new job beside those that have `begun`, and start it from the prefix cache.

        `step` was chosen as if nothing of the job were cached, so it may be far too large. But if there are streams it
        is small, and room is made for it now, so that they will not have to wait for that.
        """
        jobs = [*begun, job]
        if not _streams(begun):
            step = self._planner.empty_step(jobs, holds_draft=self._parking.holds_draft)
        return self._cache.resume(job.sequence, [each.sequence for each in jobs], partial(self._make_way, step, jobs))

    def _pausing(self, sequence: SequenceState, transfer: Transfer | None) -> Transfer | None:
        """Pause a sequence until a transfer has ended, and return the transfer unless it is in flight already."""
        sequence.awaits = transfer
        return None if transfer in self.moves.in_flight else transfer

    def _make_room_for_step(self, demand: Demand | None, cause: str) -> Transfer | None:
        """Return the eviction that the next step must wait for, if any. Rather than keep streams waiting long, drop."""
        eviction = self._cache.store.make_room(demand, cause)
        if eviction in self.moves.in_flight and _streams(self.running) and not self.moves.may_stall_streams():
            return self._cache.store.make_room(demand, cause, may_move=False)
        return eviction

    def _make_way(self, step: Step, on_target: Sequence[Job]) -> Demand:
        """Release the scratch and windows' pages that the step does not need, and park the models in its way.

        `on_target` has the jobs that need no compressing and are to hold memory. Return the KV pages that they need and
        the room for them, which the caller evicts cache to meet.
        """
        if not on_target:
            return self._parking.make_way_for_scoring(self.running[0], starved=self._starved)
        for job in on_target:
            for pool, holding in zip(self._pools, job.sequence.holdings, strict=True):
                pool.shrink_windows(holding, {kind: step.pages(job, kind) for kind in holding.windows})
        demand = self._planner.demand(step, on_target)
        demand = self._parking.histories.make_way(demand, on_target, starved=self._starved)
        if step.parks_target:
            return self._parking.make_way_for_encoding(step, demand.pages, starved=self._starved)
        return self._parking.make_way(step, demand, self.running[0], starved=self._starved)

    # After an action.

    def _add_tokens(self, job: Job, tokens: Sequence[SampledToken]) -> None:
        if job.is_pooled:
            self.lifecycle.finish_pooled(job)
            return
        accepted_count = len(tokens) - 1
        job.sequence.computed_tokens += accepted_count
        if accepted_count and self.lifecycle.add_run(job, [each.token for each in tokens]):
            job.draft.accepted += accepted_count
            return
        for index, sampled in enumerate(tokens):
            if job.exit is not None or job.failure is not None:
                job.sequence.surplus_tokens.append(sampled.token)
                continue
            if index < accepted_count:
                job.draft.accepted += 1
            self.lifecycle.add_token(job, sampled)

    def _end_action(self) -> None:
        """Clear the action in flight, and take every job in REPARK on to the queue or to its end.

        First it ends each request whose grammar, parser or compression has failed, and switches each job whose
        compression has just finished to its new prompt.
        """
        for job in self.running:
            if job.failure is not None and job.exit is None:
                self.lifecycle.end_request(job.owner, recovery.error_for(job.failure))
            self._grants.switch_if_compressed(job)
            if job.compressing and (error := job.compressing.error):
                self.lifecycle.end_request(job.owner, error)
        self.lifecycle.in_flight = None
        self.lifecycle.repark()

    def _on_jobs_left(self) -> None:
        self._repeated_step = self._next_pages = None
        if not self.running:
            self._grants.forget_clamps()


def _streams(jobs: Sequence[Job]) -> int:
    return sum(job.machine.state is State.DECODING for job in jobs)


def _shutting_down() -> Unserved:
    return Unserved(Trouble.SHUTDOWN, "the server is shutting down", retry_after_s=1)
