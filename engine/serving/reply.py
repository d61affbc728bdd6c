"""The engine's side of one request: it turns its jobs' tokens into events, and buffers them for the client.

The client reads on the event loop. The scheduler adds tokens on the step thread, and never waits for the client.
"""

import hashlib
import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Self

import anyio

from engine.chat.answer import Answer
from engine.chat.checks import Check
from engine.errors import BadRequest, Trouble, Unserved
from engine.memory.answers import OutputCharge
from engine.memory.requests import Charge, Evictable
from engine.protocol.request import Delta, DraftUse, Event, Finish, Logprob, Report, Request, Timings
from engine.scheduling.job import Exit, Job, SampledToken
from engine.serving.loop import ModelQueue
from engine.serving.notifier import LoopNotifier
from engine.text import Tokenizer
from statemachine import Event as Move
from statemachine import Machine, State

MAX_UNREAD = 1 << 17  # A client that is more events behind is cancelled. Each top logprob counts as one too.


class Reply:
    """An async iterator over a request's events. It also creates and owns the request's jobs, one for each answer.

    Making one raises BadRequest if a prompt is empty, or if a token is outside the vocabulary.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        now_s: float,
        loop: ModelQueue,
        notifier: LoopNotifier,
        charge: Charge,
        checking_threads: anyio.CapacityLimiter,
    ) -> None:
        _check_tokens(request, tokenizer.size)
        self._loop, self._notifier, self._checking_threads = loop, notifier, checking_threads
        self.request_id = request.id
        self._answers_per_prompt = request.n
        self.promised = False  # True once the response has begun, after which the request cannot be refused.
        self._error: Unserved | None = None
        self.decided = anyio.Event()  # Set once the request has started, or has ended without starting.
        self.over = anyio.Event()  # Set once every job has ended.
        has_grammar = request.form is not None and request.form.has_grammar  # A grammar allows nothing after EOS.
        self._end_tokens = frozenset() if request.ignore_eos and not has_grammar else tokenizer.end_tokens
        self._stop_tokens, self._keeps_stop = request.stop_tokens, request.keeps_stop
        self._prefill_only, self._reports_end_token = request.prefill_only, request.prompt_logprobs
        self._events: deque[Event | Check] = deque()
        self._max_unread = MAX_UNREAD // (1 + (request.top_logprobs or 0))
        self._output_charge = OutputCharge(charge, request.top_logprobs)
        self._has_event: anyio.Event | None = None

        # Parsers are made at each answer's first token. Thousands of queued ones would fragment Python's heap for good.
        self._new_answer = partial(Answer, replace(request, prompts=(), source=None, images=None), tokenizer)
        self._answers: dict[Job, Answer | None] = {}
        count = len(request.prompts) * request.n
        for index in range(count):
            job = Job(
                owner=self,
                machine=Machine(request.id if count == 1 else f"{request.id}/{index}", now_s),
                prompt=request.prompts[index // request.n],
                max_tokens=1 if request.prefill_only else request.max_tokens,  # That one token is dropped.
                sampling=request.sampling,
                seed=_seed(request.sampling.seed, index % request.n),
                top_logprobs=request.top_logprobs,
                prompt_logprobs=request.prompt_logprobs,
                draft_budget=request.draft_budget,
                lookup=Evictable(charge.memory),
                uses_cache=request.cache_prompt,
                cache_salt=request.cache_salt,
                has_tools=request.source is not None and request.source.has_tools,
                is_pooled=request.is_pooled,
                second_text_at=request.second_text_at[index] if request.second_text_at else None,
                images=request.images,
                constraint=request.constraint() if request.constraint else None,
            )
            self._answers[job] = None
        self.jobs = list(self._answers)
        self._open_jobs = count

    # The client's side.

    async def receive(self) -> Event:
        """Return the next event. After the last, raise EndOfStream, or Unserved if the request has failed."""
        if self._events or self._error or self.over.is_set():  # Otherwise the wait below lets other tasks run.
            await anyio.lowlevel.checkpoint()
        while True:
            if not self._events:
                self.raise_if_unserved()
                if self.over.is_set():
                    raise anyio.EndOfStream
                self._has_event = anyio.Event()
                await self._has_event.wait()
            elif isinstance(event := self._events[0], Check):
                await self._run_check(event)
            else:
                self._events.popleft()
                return event

    def receive_ready(self, max_events: int) -> list[Event]:
        """Return the next events, if any, as far as `receive` would give them with no wait and no check."""
        events: list[Event] = []
        while self._events and len(events) < max_events and not isinstance(event := self._events[0], Check):
            events.append(event)
            self._events.popleft()
        return events

    async def _run_check(self, check: Check) -> None:
        """Validate finished output against its JSON schema, off the event loop, and take `check` off the event queue.

        If it is invalid, cancel the whole request and raise Unserved. The check then stays queued, so a cancelled or
        repeated `receive` cannot skip it.
        """
        if error := await anyio.to_thread.run_sync(check.run, limiter=self._checking_threads):
            self._error = self._error or error
            self.cancel(error.trouble, error)
            self.raise_if_unserved()
        self._events.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            return await self.receive()
        except anyio.EndOfStream:
            raise StopAsyncIteration from None

    def raise_if_unserved(self) -> None:
        if self._error is not None:  # Raise a copy: a traceback on the stored error would keep frames alive.
            raise self._error.reporting(self.report())

    def cancel(self, cause: str, error: Unserved | None = None) -> None:
        """Cancel every job of the request that is not already leaving or ended, with `cause` for the trace.

        With `error`, the client gets that error after the events that are already buffered.
        """
        self._loop.dismiss(self.jobs, Exit(Move.CANCELLED, cause, error))

    def report(self) -> Report:
        """Return the request's token counts, timings and states so far."""
        with self._loop.lock:
            return self._report()

    def _report(self) -> Report:
        first, of_prompts = self.jobs[0], self.jobs[:: self._answers_per_prompt]
        seconds_in = first.machine.seconds_in
        prefill_s, decode_s = seconds_in[State.PREFILL], seconds_in[State.DECODING]
        read_tokens = first.prompt_tokens if first.output or first.vector else first.computed_tokens
        has_output = self.promised and not (first.is_pooled or self._prefill_only)
        return Report(
            prompt_tokens=sum(job.prompt_tokens for job in of_prompts),
            completion_tokens=sum(len(job.output) for job in self.jobs) if has_output else 0,
            max_tokens_granted=min(job.max_tokens or 0 for job in self.jobs) if has_output else 0,
            states=[state.value for state in first.machine.path],
            timings=Timings(
                queued_ms=round(1000 * (seconds_in[State.IDLE] + seconds_in[State.PARKED]), 1),
                prefill_ms=round(1000 * prefill_s, 1),
                decode_ms=round(1000 * decode_s, 1),
                prefill_tokens_per_s=_rate(read_tokens - first.cache_use.cached_tokens, prefill_s),
                decode_tokens_per_s=_rate(len(first.output) - 1, decode_s),  # The first token came from prefill.
                compress_ms=round(1000 * seconds_in[State.COMPRESSING], 1),
                encode_ms=round(1000 * seconds_in[State.ENCODING], 1),
            ),
            draft=_together([job.draft for job in self.jobs]) if first.draft.requested_width else None,
            cached_tokens=sum(job.cache_use.cached_tokens for job in of_prompts),
            compression=first.compression,
            reasoning_tokens=sum(answer.reasoning_tokens for answer in self._answers.values() if answer),
        )

    # The scheduler's side.

    def started(self) -> None:
        self.promised = True
        self._notifier.post(self.decided.set)

    def add_prompt_logprob(self, job: Job, logprob: Logprob) -> None:
        if self._can_hold(1, new_tokens=0):
            self._send([Delta(self.jobs.index(job), "", [logprob])])

    def add_token(self, job: Job, sampled: SampledToken) -> bool:
        if self._prefill_only:
            self._send([Finish(self.jobs.index(job), "length")])
            return False
        answer = self._answers[job] = self._answers[job] or self._new_answer(self.jobs.index(job))
        is_end_token = sampled.token in self._end_tokens
        is_stop_token = sampled.token in self._stop_tokens
        is_left_out = is_end_token or (is_stop_token and not self._keeps_stop)
        events: list[Event | Check] = [] if is_left_out else answer.push(sampled.token, sampled.logprob)
        if is_left_out and self._reports_end_token and sampled.logprob:
            # lm-eval asks for one token and drops the last entry, which must not be the prompt's.
            events.append(Delta(self.jobs.index(job), "", [sampled.logprob]))
        is_complete = is_end_token or is_stop_token or answer.is_complete
        if self._can_hold(len(events), new_tokens=1) and (is_complete or len(job.output) == job.max_tokens):
            # The parser finishes here and not in `ended`, so that the job can still fail if it raises.
            events += answer.end(is_cut=not is_complete)
            if self._keeps_stop and isinstance(finish := events[-1], Finish) and finish.stop_string:
                events.insert(-1, Delta(finish.choice, finish.stop_string))
        self._send(events)
        return is_complete

    def add_run(self, job: Job, tokens: Sequence[int]) -> bool:
        answer = self._answers[job]
        if not answer or answer.may_end_early or not self._end_tokens.isdisjoint(tokens):
            return False
        if self._stop_tokens and any(token in self._stop_tokens for token in tokens):
            return False
        events = answer.push_run(tokens)
        self._can_hold(len(events), new_tokens=len(tokens))
        self._send(events)
        return True

    def ended(self, job: Job) -> None:
        assert job.exit is not None
        self._notifier.post(partial(self._note_end, job.exit.error))

    def _can_hold(self, new_events: int, *, new_tokens: int) -> bool:
        """Count the host memory of new output. If the client is too far behind, cancel the request and return False."""
        unread = len(self._events) + new_events
        if self._output_charge.add_tokens(new_tokens, unread) and unread <= self._max_unread:
            return True
        error = Unserved(Trouble.UNREAD, f"the client is {unread} events behind, and no more can be held")
        self.cancel(error.trouble, error)
        return False

    def _send(self, events: Sequence[Event | Check]) -> None:
        if events:
            self._events += events
            self._notifier.post(self._wake)

    # The notifier calls these. The client learns of an end only here, and so after every event that came before it.

    def _note_end(self, error: Unserved | None) -> None:
        self._error = self._error or error
        self._open_jobs -= 1
        if not self._open_jobs:
            self.over.set()
        if self._error or not self._open_jobs:
            self.decided.set()
        self._wake()

    def _wake(self) -> None:
        if self._has_event is not None:
            self._has_event.set()


def _check_tokens(request: Request, vocabulary_size: int) -> None:
    """Raise BadRequest for an empty prompt, or for a token id outside the vocabulary, which a kernel must never see."""
    if not request.prompts or not all(request.prompts):
        raise BadRequest("prompt", "prompt is empty")
    biased = [("logit_bias", request.sampling.logit_bias.keys())] if request.sampling.logit_bias else []
    for field, tokens in [*(("prompt", prompt) for prompt in request.prompts), *biased]:
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocabulary_size:
                raise BadRequest(field, f"{field} has token {token}, but ids run from 0 to {vocabulary_size - 1}")


def _seed(seed: int | None, answer: int) -> int:
    """Return a 64-bit seed for one answer: a hash of `seed` and the answer's index, or random if `seed` is None."""
    if seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(f"{seed:x}/{answer}".encode(), digest_size=8).digest())


def _together(uses: Sequence[DraftUse]) -> DraftUse:
    """Combine the draft statistics of a request's answers.

    The result has the largest width requested, the smallest granted, and the sums of tokens proposed and accepted.
    """
    requested, granted, proposed, accepted = zip(*map(astuple, uses), strict=True)
    return DraftUse(max(requested), min(granted), sum(proposed), sum(accepted))


def _rate(tokens: int, seconds: float) -> float:
    return round(tokens / seconds, 1) if tokens > 0 and seconds > 0 else 0.0
