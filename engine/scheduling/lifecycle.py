"""A request's life: what happens when a job enters each state, while it is there, and when it leaves.

    IDLE → PARKED → COMPRESSING → PREFILL → DECODING → REPARK → DONE, REJECTED, CANCELLED or FAILED
      ↑       ├────→ ENCODING ──────────↗                 │
      │       └───────(plain text)──────↗                 │
      └──────────────────────(preempted)──────────────────┘

`statemachine/table.py` lists the legal moves. This is the only file that makes them, and the methods below fire the
events and do the work that goes with them. `Scheduler` and `recovery` decide when to call them, always under the step
loop's lock. The methods are in the order of a request's life.
"""

from bisect import insort
from collections.abc import Callable, Sequence
from operator import attrgetter

from engine.errors import Trouble, Unserved
from engine.memory.pool import Holding
from engine.prefixes.cache import PrefixCache
from engine.prefixes.sequence import SequenceState
from engine.scheduling.job import Action, Exit, Job, Owner, SampledToken
from engine.scheduling.parking import Parking
from engine.scheduling.queue import Queue
from engine.scheduling.shortage import Shortage
from engine.scheduling.trace import Trace
from engine.settings import EngineSettings
from statemachine import Event, State


class Lifecycle:
    """Keeps the waiting and the running jobs, and moves each from state to state."""

    def __init__(
        self,
        device_count: int,
        parking: Parking,
        cache: PrefixCache,
        shortage: Shortage,
        settings: EngineSettings,
        trace: Trace,
        on_jobs_left: Callable[[], None],
    ) -> None:
        self._device_count, self._parking, self._cache, self._shortage = device_count, parking, cache, shortage
        self._settings, self._trace, self._on_jobs_left = settings, trace, on_jobs_left
        self.waiting = Queue(settings)  # The jobs in IDLE.
        self.running: list[Job] = []  # The jobs from PARKED to REPARK, oldest first.
        self.in_flight: Action | None = None  # While an action runs, no memory may be released.

    # IDLE: the job waits in the queue, and holds no device memory. `Admission` chooses the next one to start.

    def enqueue(self, jobs: Sequence[Job]) -> None:
        """Put one request's jobs at the back of the queue."""
        self.waiting.add(jobs)

    def refuse_on_arrival(self, jobs: Sequence[Job], error: Unserved) -> None:
        """IDLE → REJECTED, for the jobs of a request that was never queued."""
        for job in jobs:
            self._end(job, Exit(Event.REFUSED, error.trouble, error))

    def admit(self, job: Job, preempted: Sequence[Job]) -> None:
        """IDLE → PARKED. Preempt the `preempted` jobs to make room, and move `job` from the queue to the running jobs.

        It gets an empty `SequenceState`. No memory is leased yet.
        """
        self.waiting.remove(job)
        for other in preempted:
            self.preempt(other, "gave_way")
        insort(self.running, job, key=attrgetter("ticket"))
        job.admitted = SequenceState(
            source=job,
            holdings=[Holding() for _ in range(self._device_count)],
            uses_cache=job.uses_cache,
            cache_salt=job.cache_salt,
            message_ends=job.message_ends,
            cache_use=job.cache_use,
            was_preempted=State.PREFILL in job.machine.path,
        )
        self._trace.note("admit", job, prompt_tokens=job.prompt_tokens, max_tokens_granted=job.max_tokens)
        self._fire(job, Event.ADMITTED)

    # PARKED: the scheduler parks the models that are in the way, evicts idle cache, takes what it can from the prefix
    # cache, and leases the job's first step. Other jobs go on while it waits for a move. It leaves once those leases
    # are allocated. Until then its client has been sent nothing, so it can still be refused.

    def start_compressing(self, job: Job) -> None:
        """PARKED → COMPRESSING, once the prompt drafter is resident.

        Tell the request that its response may begin, unless the scores may yet show that it must be refused.
        """
        self._fire(job, Event.DRAFTER_READY)
        if job.compressing and not job.compressing.may_be_too_long:
            job.owner.started()

    # COMPRESSING: in each step the prompt drafter scores a batch of windows. At the end, the job has a shorter prompt,
    # unless it needs the whole text.

    def start_encoding(self, job: Job) -> None:
        """PARKED → ENCODING, once the image encoder is resident. Tell the request that it may respond."""
        self._fire(job, Event.ENCODER_READY)
        job.owner.started()

    # ENCODING: in each step the image encoder reads one tile whose KV was not in the prefix cache. If a prompt's images
    # have more tokens than it may hold embeddings for, the rest are encoded between the steps of PREFILL.

    def start_prefill(self, job: Job) -> None:
        """PARKED, COMPRESSING or ENCODING → PREFILL, once the target is resident. The request may then respond."""
        self._fire(job, Event.TARGET_READY)
        job.owner.started()

    # PREFILL: each step processes a chunk of the prompt. The step with the last chunk also samples the first token.
    # DECODING: each step samples one token, after any draft tokens that it accepted.

    def add_prompt_logprobs(self, job: Job) -> None:
        """Pass to a job's request the log-probabilities of the prompt that the completed step has found.

        An exception from the request is not raised, but kept in `job.failure`.
        """
        logprobs, job.new_logprobs = job.new_logprobs, ()
        try:
            for logprob in logprobs:
                if job.exit is None:
                    job.reported_logprobs += 1
                    job.owner.add_prompt_logprob(job, logprob)
        except Exception as error:
            job.failure = error

    def add_token(self, job: Job, sampled: SampledToken) -> None:
        """Append a token to a job's output, and pass it to the job's request.

        The first token moves the job from PREFILL to DECODING. A stop, or reaching `max_tokens`, moves it on to REPARK.
        An exception from the request is not raised, but kept in `job.failure`.
        """
        if job.machine.state is State.PREFILL:
            self._fire(job, Event.PROMPT_READ)
        job.output.append(sampled.token)
        job.output_counts[sampled.token] += 1
        try:
            is_complete = job.owner.add_token(job, sampled)
        except Exception as error:
            job.failure = error
            return
        if is_complete:
            self.dismiss(job, Exit(Event.FINISHED, "stop"))
        elif len(job.output) == job.max_tokens:
            self.dismiss(job, Exit(Event.FINISHED, "length"))

    def add_run(self, job: Job, tokens: Sequence[int]) -> bool:
        """Do as `add_token` for all of a step's tokens at once, and return True, unless one might end the answer."""
        if job.exit or job.failure or job.top_logprobs is not None or len(tokens) > job.room_tokens:
            return False
        try:
            if not job.owner.add_run(job, tokens):
                return False
        except Exception as error:
            job.failure = error
        job.output += tokens
        for token in tokens:
            job.output_counts[token] = job.output_counts.get(token, 0) + 1
        return True

    def finish_pooled(self, job: Job) -> None:
        """PREFILL → REPARK, for an input that now has its embedding or score, and so nothing to decode."""
        if job.failure is None:
            self.dismiss(job, Exit(Event.FINISHED, "pooled"))

    # The ways out of every state. A job that holds memory always leaves through REPARK.

    def preempt(self, job: Job, cause: str) -> None:
        """Send a running job back to the queue, through REPARK. It keeps its tokens and its place in line.

        Its KV goes to the prefix cache, where it may be evicted, or is released.
        """
        self._trace.note("preempt", job, cause=cause, stored_tokens=job.computed_tokens)
        self.dismiss(job, Exit(Event.PREEMPTED, cause))

    def end_with_error(self, job: Job, error: Unserved) -> None:
        """End a job with `error`: as REJECTED if its request's response has not begun, and otherwise as FAILED."""
        self.dismiss(job, Exit(Event.FAILED if job.owner.promised else Event.REFUSED, error.trouble, error))

    def end_request(self, owner: Owner, error: Unserved) -> None:
        """End all the jobs of one request with an error."""
        for job in [*self.running, *self.waiting.jobs_of(owner)]:
            if job.owner is owner:
                self.end_with_error(job, error)

    def dismiss(self, job: Job, why: Exit) -> None:
        """End a queued job, or move a running one to REPARK, which it leaves at once if no action is in flight.

        It does nothing if the job has ended or is already in REPARK, so only the first reason to leave counts.
        """
        if job.exit is not None:
            return
        if job.machine.state is State.IDLE:
            self.waiting.remove(job)
            self._end(job, why)
        else:
            job.exit = why
            self._fire(job, why.event, why.cause)
            if self.in_flight is None:
                self.repark()

    # REPARK: the job waits for the action in flight, which may still be writing to its pages. Then its state goes to
    # the prefix cache or is released, and the event that brought it here fires again to say where it goes next.

    def repark(self) -> None:
        """REPARK → IDLE or a final state, for every job in REPARK. No action may be in flight.

        Their state goes to the prefix cache or is released. If no job is left running, scratch is released, and with
        `--draft-residency request-scoped` the draft model is parked. A request whose last running job has just finished
        has its waiting jobs sent to the back of the queue.
        """
        leaving = [(job, job.exit) for job in self.running if job.exit is not None]
        if not leaving:
            return
        self.running = [job for job in self.running if job.exit is None]
        self._on_jobs_left()
        for job, _ in leaving:
            self._parking.release_embeddings(job.sequence)
            self._parking.histories.release(job.sequence)
            job.lookup.drop()
            self._cache.leave(job.sequence)
        if not self.running:
            self._parking.on_idle(leaving[-1][0], Trouble.MEMORY_TAKEN)
            if self._settings.draft_residency == "request-scoped":
                self._parking.park_draft(leaving[-1][0], "request_ended")
        for job, why in reversed(leaving):
            job.admitted = None
            if why.event is Event.PREEMPTED:  # It will prefill again whatever the cache has lost by then.
                job.exit = None
                self._fire(job, why.event, why.cause)
                self.waiting.put_back(job)
            else:
                self._shortage.reset()
                self.waiting.note_run_time(job)
                self._end(job, why)
        for job, why in leaving:  # A request that has had one answer lets other requests go before its next.
            if why.event is Event.FINISHED and all(other.owner is not job.owner for other in self.running):
                self.waiting.send_to_back(job.owner)

    # DONE, REJECTED, CANCELLED and FAILED: the job holds nothing, and its request is told.

    def _end(self, job: Job, why: Exit) -> None:
        # A job and its owner refer to each other and may be collected much later, so the prompt is dropped now.
        job.exit, job.prompt, job.compressing, job.images = why, (), None, None
        if why.event is Event.REFUSED and why.error is not None:
            self._trace.note("refuse", job, cause=why.cause, message=str(why.error), **why.error.details)
        self._fire(job, why.event, why.cause)
        job.owner.ended(job)

    def _fire(self, job: Job, event: Event, cause: str | None = None) -> None:
        self._trace.transition(job.machine.fire(event, self._trace.clock_s(), cause))
