"""A job is one answer being generated, and a step is one batch of rows from the running jobs."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from engine.errors import Unserved
from engine.memory.requests import MAX_DEFAULT_ALLOWANCE_BYTES, Evictable, RequestMemory
from engine.memory.transfer import Transfer
from engine.prefixes.sequence import CacheUse, SequenceState
from engine.programs.kv_config import PAGE_TOKENS
from engine.programs.operands import PageKind
from engine.programs.program import Purpose, Shape
from engine.protocol.constraint import Constraint
from engine.protocol.images import ImageSpan, PromptImages
from engine.protocol.request import CompressionUse, DraftUse, Logprob, Sampling
from engine.units import round_up
from statemachine import Event, Machine


class SampledToken(NamedTuple):
    token: int
    logprob: Logprob | None = None


class Owner(Protocol):
    """The request that a job answers. Its methods are called with the step loop's lock held, so none may block.

    They run on the step thread, except that `ended` can also run on the event loop.
    """

    @property
    def promised(self) -> bool:
        """Whether the request's response has begun, because `started` was called for one of its jobs.

        From then on the request can fail, but it cannot be refused.
        """

    def started(self) -> None:
        """Called when a job's first step has its memory allocated, so that response headers may be sent.

        It is called whenever a job enters PREFILL, or enters COMPRESSING and can no longer be refused, and so may be
        called many times for one request.
        """

    def add_token(self, job: "Job", sampled: SampledToken) -> bool:
        """Take a job's next token, and return whether the answer stops there for a reason other than `max_tokens`.

        An exception fails only this request.
        """

    def add_run(self, job: "Job", tokens: Sequence[int]) -> bool:
        """Take several next tokens of a decoding job and return True, or take none if the answer might stop at one.

        They have no log-probabilities, and do not reach `max_tokens`. An exception fails only this request.
        """

    def add_prompt_logprob(self, job: "Job", logprob: Logprob) -> None:
        """Take the log-probability of a job's next prompt token. Each is given once, even if the job is preempted.

        An exception fails only this request.
        """

    def ended(self, job: "Job") -> None:
        """Called exactly once for each job, even a refused one, after its memory is released. `job.exit` says why."""


class Compression:
    """The progress and result of compressing one prompt, which all the answers to that prompt share.

    The prompt drafter scores a batch of its windows in each step. At the end, `prompt` has the kept tokens, or all of
    them if the request turns out to need the whole text, or else `error` is set.
    """

    def __init__(self, max_kept_tokens: int) -> None:
        self.max_kept_tokens = max_kept_tokens  # The longest that the prompt can be, unless it is read whole.
        self.may_be_too_long = False  # If so, its response must not begin until compression ends.
        self.share_done = 0.0
        self.prompt: Sequence[int] | None = None
        self.use: CompressionUse | None = None  # None if `prompt` is the whole one.
        self.advice = ""  # What to add to the refusal if `prompt` is too long.
        self.error: Unserved | None = None

    def advance(self) -> None:
        """Score the next windows of the prompt with the prompt drafter, which must be resident. This call blocks.

        After the last, it sets `prompt` and `use`, or sets `error`. From then on it does nothing.
        """
        raise NotImplementedError


class Exit(NamedTuple):
    """Why a job ends or is preempted: the state machine's event, the cause to trace, and any error for its client."""

    event: Event
    cause: str
    error: Unserved | None = None


@dataclass(eq=False, kw_only=True)
class Job:
    """One answer to one prompt: what was asked for, the tokens generated so far, and its memory while it runs.

    A request has `n` jobs for each of its prompts.
    """

    # What the request asked for.
    owner: Owner
    machine: Machine
    prompt: Sequence[int]  # Shared with the other answers to it, and dropped when the job ends.
    max_tokens: int | None  # The scheduler replaces the requested limit with the one that it grants.
    sampling: Sampling
    seed: int
    top_logprobs: int | None = None
    prompt_logprobs: bool = False
    draft_budget: int | None = None
    # The lookup's index of its tokens. A job that belongs to no request has an allowance of its own.
    lookup: Evictable[Any] = field(default_factory=lambda: Evictable(RequestMemory(MAX_DEFAULT_ALLOWANCE_BYTES)))
    uses_cache: bool = True
    cache_salt: str = ""
    has_tools: bool = False  # Agents send tools, and need a different refusal when a prompt can never fit.
    message_ends: Collection[int] = ()  # The tokens that close a chat message.
    constraint: Constraint | None = None
    images: PromptImages | None = None
    compressing: Compression | None = None  # None once compressed. Until then, `prompt_tokens` is an upper bound.
    is_pooled: bool = False  # If so, prefill ends it with a `vector`, and `max_tokens` is 1.
    reads_whole: bool = False  # Whether its prompt must be read in one step. The scheduler sets this for an encoder.
    second_text_at: int | None = None  # The position at which the second text of a pair begins.

    # Progress that survives preemption.
    ticket: int = 0  # Its place in line, which it keeps while it runs. The lowest is the oldest.
    passed_by_tokens: int = 0  # The tokens of the requests that have overtaken it while it was first in line.
    prompt_tokens: int = field(init=False)
    source_tokens: int = field(init=False)  # The prompt's length before any compression.
    asked_tokens: int | None = field(init=False)  # The output limit that was requested.
    reported_logprobs: int = 0  # Of the prompt's tokens. The row at this position gives the next one.
    output: list[int] = field(default_factory=list)
    output_counts: Counter[int] = field(default_factory=Counter)  # For drafts. The sampler counts for itself.
    cache_use: CacheUse = field(default_factory=CacheUse)
    compression: CompressionUse | None = None
    draft: DraftUse = field(default_factory=lambda: DraftUse(0, 0))
    may_widen: bool = False  # Whether nobody has set its draft width, so that a long copy may raise it.

    admitted: SequenceState | None = None  # None while it is queued, and after it has ended.
    vector: "array[float] | None" = None  # The embedding, or the score, of a pooled job that has finished.
    new_logprobs: Sequence[Logprob] = ()  # Of the prompt, from this step. They count only if the step completes.
    failure: Exception | None = None  # Raised by its own work in this step. Its request fails when the step ends.
    exit: Exit | None = None

    def __post_init__(self) -> None:
        self.prompt_tokens = self.source_tokens = len(self.prompt)
        self.asked_tokens = self.max_tokens

    @property
    def sequence(self) -> SequenceState:
        """The job's KV pages and recurrent state, with how many tokens they cover. The job must be admitted."""
        assert self.admitted is not None
        return self.admitted

    @property
    def is_paused(self) -> bool:
        """Whether the job waits for a move of cached state, so that steps go on without it."""
        return self.admitted is not None and self.admitted.awaits is not None

    @property
    def pending_images(self) -> PromptImages | None:
        """The prompt's images, if any of their tokens has no KV yet."""
        return self.images if self.images and self.computed_tokens < self.images.spans[-1].stop else None

    @property
    def first_unencoded(self) -> ImageSpan | None:
        """The first image span that has neither all of its KV nor its embeddings."""
        if not (images := self.pending_images):
            return None
        encoded = self.admitted.encoded if self.admitted else {}
        return next((span for span in images.after(self.computed_tokens) if span not in encoded), None)

    @property
    def span_to_encode(self) -> ImageSpan | None:
        """The image span that must be encoded before this job gets any more rows.

        There is none until the prefix cache has been searched, nor while earlier spans fill the room for embeddings.
        """
        span = self.first_unencoded
        if not (self.images and span and self.admitted) or self.admitted.may_resume or self.is_paused:
            return None
        held_tokens = sum(each.tokens for each in self.admitted.encoded)
        return span if held_tokens + span.tokens <= self.images.held_tokens else None

    @property
    def length(self) -> int:
        return self.prompt_tokens + len(self.output)

    @property
    def computed_tokens(self) -> int:
        """How many tokens have their KV in memory. A queued job has none."""
        return self.admitted.computed_tokens if self.admitted else 0

    @property
    def pending_tokens(self) -> int:
        """How many tokens of the prompt and the output so far have no KV yet. While the job decodes, that is one."""
        return self.length - self.computed_tokens

    @property
    def max_step_tokens(self) -> int:
        """The most tokens that one step may process for this job: all that have no KV yet, up to the next snapshot.

        Prefill must pause at each position where recurrent state or a sliding window is to be cached, and before an
        image span that has yet to be encoded.
        """
        computed_tokens, positions = self.computed_tokens, self.admitted.snapshot_positions if self.admitted else ()
        stop = next((each for each in positions if each > computed_tokens), self.length)
        if self.admitted and self.admitted.encoded and (span := self.first_unencoded):
            stop = min(stop, span.start)
        return stop - computed_tokens

    @property
    def owes_prompt_logprobs(self) -> bool:
        """Whether the job has yet to report log-probabilities for some of its prompt."""
        return self.prompt_logprobs and self.reported_logprobs < self.prompt_tokens - 1

    @property
    def skippable_tokens(self) -> int:
        """How many leading tokens need no logits, and so may come from the prefix cache."""
        return self.reported_logprobs if self.owes_prompt_logprobs else self.length - 1

    def logprob_positions(self, rows: int) -> range:
        """Return the positions among the job's next `rows` whose logits give a prompt token's log-probability."""
        if not self.owes_prompt_logprobs:
            return range(0)
        return range(self.reported_logprobs, min(self.computed_tokens + rows, self.prompt_tokens - 1))

    def tokens(self, start: int, stop: int) -> list[int]:
        """Return a slice of the prompt and the output, taken as one sequence."""
        start, stop, offset = max(start, 0), max(stop, 0), self.prompt_tokens
        return [*self.prompt[start:stop], *self.output[max(start - offset, 0) : max(stop - offset, 0)]]

    def keys(self, start: int, stop: int) -> list[int]:
        """Return a slice of `tokens` as the prefix cache sees it, in which an image's tokens identify the image."""
        return self.images.keyed(self.tokens(start, stop), max(start, 0)) if self.images else self.tokens(start, stop)

    @property
    def last_token(self) -> int:
        return (self.output or self.prompt)[-1]

    @property
    def may_draft(self) -> bool:
        """Whether the job asks for draft tokens, and has an output limit above 2.

        An answer's first and last tokens are never drafted, so a shorter one has no use for them.
        """
        return self.draft.requested_width > 0 and (self.max_tokens or 0) > 2

    @property
    def room_tokens(self) -> int:
        """How many more output tokens may need KV: what is left of `max_tokens`, less the last, which needs none."""
        assert self.max_tokens is not None
        return self.max_tokens - 1 - len(self.output)

    @property
    def held_pages(self) -> int:
        return max([len(holding.pages) for holding in self.admitted.holdings]) if self.admitted else 0

    def widen(self, width: int) -> None:
        """Ask for a larger draft width from the next step on, unless the user has set one."""
        if self.may_widen:
            if self.draft.granted_width == self.draft.requested_width:
                self.draft.granted_width = width
            self.draft.requested_width, self.may_widen = width, False

    def length_with(self, further_tokens: int) -> int:
        """Return the job's length after `further_tokens` more, or as many as its output limit could need KV for."""
        return self.length + min(further_tokens, self.room_tokens)

    def pages_needed(self, kind: PageKind, rows: int, further_tokens: int) -> int:
        """Return how many pages of a kind the job needs for its prompt, its output so far and `further_tokens` more.

        A step computes `rows` of its tokens, and may write KV for the further ones. Without a window, the result is at
        least what the job holds now.
        """
        pages = kind.pages_for(self.length_with(further_tokens), rows + further_tokens)
        return pages if kind.window_tokens else max(pages, self.held_pages)


@dataclass(frozen=True)
class Step:
    """The plan for one step: each job's rows, the draft width, and the job whose prompt is scored, if any.

    Memory is priced for all of it. A step that verifies fewer draft tokens than `width` runs smaller programs in the
    same scratch.
    """

    rows: dict[Job, int]  # How many pending tokens of each job it processes.
    width: int = 0  # The most draft tokens, of all jobs together.
    holds_draft: bool = False  # Whether a draft model is resident.
    draft_shapes: Sequence[Shape] = ()  # The largest programs of the draft model, if it is to run.
    reach_tokens: int = 0  # How far past its last known token a job that drafts may write KV.
    scoring: Job | None = None  # The job whose next windows the prompt drafter scores.
    streams_experts: bool = False  # Whether the host's experts are copied to the cards, and computed there.
    encoding: tuple[Job, ImageSpan] | None = None  # What the image encoder reads.
    parks_target: bool = False  # Whether that is all, and the target makes way for it.
    drafting: Collection[Job] = ()  # With a `width`, the jobs that decode. Any other job's rows are of its prompt.

    @property
    def prompt_rows(self) -> int:
        """How many rows of prompts share the step with the `drafting` jobs. It is 0 if there are no such jobs."""
        return sum(self.rows.values()) - len(self.drafting) if self.drafting else 0

    @cached_property
    def sampled(self) -> list[Job]:
        """The jobs that get a new token from this step: those that decode, and those whose prefill it completes.

        A pooled job gets its vector instead.
        """
        return [job for job, rows in self.rows.items() if rows == job.pending_tokens]

    @cached_property
    def shapes(self) -> list[Shape]:
        """The largest shapes of the target's and the draft model's programs that this step may run."""
        if not self.rows:
            return []
        rows, outputs = sum(self.rows.values()), len(self.sampled)
        outputs += sum(len(job.logprob_positions(count)) for job, count in self.rows.items())
        verifying = [Shape.holding(rows + self.width, outputs + self.width, Purpose.VERIFY)] if self.width else []
        return [Shape.holding(rows, outputs)._replace(is_streamed=self.streams_experts), *verifying, *self.draft_shapes]

    def pages(self, job: Job, kind: PageKind) -> int:
        """Return how many KV pages of a kind the job must hold for this step, for its whole length and any draft."""
        return job.pages_needed(kind, self.rows.get(job, 0), self._reach_tokens(job))

    def max_length(self, job: Job) -> int:
        """Return how long the job's prompt and output may grow before this step needs another KV page for it.

        Room is left for the job's draft tokens.
        """
        reach_tokens = self._reach_tokens(job)
        return round_up(job.length_with(reach_tokens), PAGE_TOKENS) - reach_tokens

    def _reach_tokens(self, job: Job) -> int:
        return self.reach_tokens if job.may_draft and job in self.drafting else 0


# What the step loop does at a time: run the model, copy cached state, or start a move of it.
Action = Step | Transfer
