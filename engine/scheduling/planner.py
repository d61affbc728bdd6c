"""Finds the largest step that fits in memory for a set of jobs: its prefill chunk and its draft width."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product, repeat

from engine.memory.encoding import EncodingPool
from engine.memory.pool import MemoryPool
from engine.memory.scoring import ScoringPool
from engine.models.drafts import Draft
from engine.models.drafts.base import MAX_DRAFTING_STREAMS
from engine.models.partition import MAIN
from engine.prefixes.cache import PrefixCache
from engine.prefixes.store import Demand
from engine.programs.kv_config import PAGE_TOKENS
from engine.programs.program import Purpose, Shape
from engine.scheduling.job import Job, Step
from engine.scheduling.sharing import MAX_LOGPROB_ROWS, SHARED_CHUNK_TOKENS, fallback_shapes, share, wanted_chunk
from engine.settings import MOST_DRAFT_TOKENS, EngineSettings
from statemachine import State

MIN_FAST_CHUNK_TOKENS = 128  # A draft that is not persistent is parked if it forces smaller chunks than this.


class StepPlanner:
    """Prices candidate steps against every device's budget. It leases nothing itself."""

    def __init__(
        self,
        pools: Sequence[MemoryPool],
        scoring: ScoringPool | None,
        cache: PrefixCache,
        settings: EngineSettings,
        min_chunk_tokens: int,
        draft: Draft | None,
        encoding: EncodingPool | None = None,
    ) -> None:
        self._pools, self._cache, self._settings = pools, cache, settings
        self._min_chunk, self._draft, self._encoding = min_chunk_tokens, draft, encoding
        self._kinds = list(pools[MAIN].page_pools)
        # A tree can be read only from a cache's tail, and a request may ask for more than start-up checked.
        self._max_width = pools[MAIN].model.kv_config.tail_tokens or MOST_DRAFT_TOKENS
        self._scoring_bytes = scoring.active_bytes if scoring else 0
        self.is_beside_streams = False  # Whether another model is decoding, and so waits for this one's steps.

    def has_room_for(self, jobs: Sequence[Job]) -> bool:
        """Whether these jobs fit in memory together, both with an unclamped prefill chunk and with the smallest one.

        For the smallest, every step that may come up is priced. The draft model and idle cache are not counted, since
        they can give way. Each job gets a KV page to spare. Without that page, or if only the first step were priced, a
        new job could be admitted and preempted for ever without making progress. Other models are not counted.
        """
        rooms, pages = self._lasting_demand(jobs, self.wanted_chunk(jobs))
        return all(pool.page_pools.bytes_for(pages) <= room for pool, room in zip(self._pools, rooms, strict=True))

    def needed_bytes(self, jobs: Sequence[Job], *, at_full_speed: bool = False) -> Counter[str]:
        """Return the bytes on each device that these jobs need to advance, apart from the device's permanent buffers.

        They are priced as in `has_room_for`, but unless `at_full_speed`, only with the smallest prefill chunk.
        """
        rooms, pages = self._lasting_demand(jobs, self.wanted_chunk(jobs) if at_full_speed else self._min_chunk)
        needed = Counter[str]()
        for pool, room_bytes in zip(self._pools, rooms, strict=True):
            taken_bytes = pool.ledger.budget_bytes - room_bytes - sum(pool.fixed_sizes.values())
            needed[pool.ledger.device] = taken_bytes + pool.page_pools.bytes_for(pages)
        return needed

    def short_devices(self, jobs: Sequence[Job]) -> set[str]:
        """Return the devices on which other models' running requests leave too little for these jobs to advance."""
        if not any(pool.ledger.withheld_bytes for pool in self._pools):
            return set()
        demand, sites = self._lasting_demand(jobs, self._min_chunk), enumerate(self._pools)
        shared = ((site, pool) for site, pool in sites if pool.ledger.withheld_bytes)
        return {pool.ledger.device for site, pool in shared if demand.spare_bytes(pool, site) < 0}

    def _chunk_within(self, jobs: Sequence[Job], limit: int) -> int:
        """Return the chunk size for unlimited memory, which is small while this model or another is decoding."""
        return wanted_chunk(jobs, min(limit, SHARED_CHUNK_TOKENS) if self.is_beside_streams else limit)

    def _lasting_demand(self, jobs: Sequence[Job], chunk_tokens: int) -> Demand:
        """Return the demand of these jobs' costliest step, at this chunk or the smallest, with spare pages."""
        wanted = share(jobs, chunk_tokens, MAX_LOGPROB_ROWS if chunk_tokens > self._min_chunk else 1)
        images = [each for job in jobs if (each := job.pending_images)]
        min_chunk = self._min_chunk + max((each.min_step_tokens for each in images), default=1) - 1
        shapes = {*wanted.shapes, *fallback_shapes(len(jobs), min_chunk)}
        shapes |= {Shape.holding(job.length, 1) for job in jobs if job.reads_whole}
        rooms = self._room_bytes(shapes, len(jobs), holds_draft=False, scores=bool(_first_to_compress(jobs)))
        if self._encoding and images:
            unencoded = (job.images for job in jobs if job.images and job.first_unencoded)
            encoder_bytes = max((sum(self._encoding.max_needs(each).values()) for each in unencoded), default=0)
            rooms[MAIN] -= encoder_bytes + self._embedding_bytes(jobs)
        rows = {job: max(wanted.rows.get(job, 0), min_chunk if job.images else self._min_chunk) for job in jobs}
        pages = {kind: sum(job.pages_needed(kind, rows[job], PAGE_TOKENS) for job in jobs) for kind in self._kinds}
        pages[self._kinds[0]] -= self._shared_pages(jobs)
        return Demand(rooms, pages)

    def demand(self, step: Step, jobs: Sequence[Job]) -> Demand:
        """Return how many KV pages `jobs` need for a step of the target, and each device's bytes left for pages.

        That is its budget less the step's other memory. A shared page counts once. None of `jobs` may be compressing.
        """
        rooms = self._room_bytes(step.shapes, len(jobs), holds_draft=step.holds_draft, scores=bool(step.scoring))
        if self._encoding:
            encoder_bytes = self._encoding.active_bytes(step.encoding[1].tokens) if step.encoding else 0
            rooms[MAIN] -= encoder_bytes + self._embedding_bytes(jobs)
        pages = {kind: sum([step.pages(job, kind) for job in jobs]) for kind in self._kinds}
        pages[self._kinds[0]] -= self._cache.shared_pages
        return Demand(rooms, pages)

    def empty_step(self, jobs: Sequence[Job], *, holds_draft: bool) -> Step:
        """Return a step with no rows, for pricing what these jobs hold between steps.

        The step keeps the draft model resident only if `holds_draft` is true and it fits beside the jobs.
        """
        return Step({}, holds_draft=holds_draft and self.demand(Step({}, holds_draft=True), jobs).fits(self._pools))

    def wanted_chunk(self, jobs: Sequence[Job]) -> int:
        return self._chunk_within(jobs, self._settings.chunk_tokens)

    def wanted_width(self, jobs: Sequence[Job]) -> int:
        """Return the largest draft width that any of the decoding jobs asks for and can use.

        It is 0 if speculation is off. Beside prompts it is also 0 unless they fill their chunk, since only such steps
        are alike enough for their times to be learnt, and if the step would stream the host's experts.
        """
        streams = _decoding(jobs)
        if not self._settings.speculates or not streams:
            return 0
        if len(streams) < len(jobs):
            rows = sum(share(jobs, chunk_tokens := self.wanted_chunk(jobs)).rows.values())
            if 0 < rows - len(streams) < chunk_tokens or 0 < self._min_streamed_rows <= rows:
                return 0
        return max(job.draft.requested_width if job.may_draft else 0 for job in streams)

    def granted_width(self, step: Step) -> int:
        """Return the width to report for a step. If there is a draft model, that is the model's, not the lookup's."""
        return step.width if step.draft_shapes or not self._draft else 0

    def largest(self, jobs: Sequence[Job], *, holds_draft: bool, starved: bool) -> tuple[Step, int] | None:
        """Return the best step that fits and its prefill chunk size, or None if not even the smallest step fits.

        `holds_draft` says that the draft model is resident now. With `starved`, another program has taken memory, and
        only the smallest step is tried. The step also scores the prompt of the first job that needs compressing. That
        job holds no memory, so unless it is the oldest, its scoring waits until it fits beside the others. A step that
        only scores is returned without being priced. The same holds for encoding the next image of the first job that
        needs that, and for a step that only encodes for a job that runs alone.
        """
        scoring, on_target = _first_to_compress(jobs), [job for job in jobs if not job.compressing]
        if not on_target:
            return Step({}, holds_draft=holds_draft, scoring=scoring), self.wanted_chunk(on_target)
        encoding = next(((job, span) for job in jobs if job.images and (span := job.span_to_encode)), None)
        if encoding and len(jobs) == 1 and not self._pools[MAIN].ledger.withheld_bytes:
            return Step({}, holds_draft=holds_draft, encoding=encoding, parks_target=True), self.wanted_chunk(jobs)
        scoring_options, encoding_options = [scoring], [encoding]
        if scoring not in (None, jobs[0]):
            scoring_options = [None] if starved else [scoring, None]
        if encoding and encoding[0] is not jobs[0]:
            # Even when starved, it is the only work left if the older jobs all wait for moves.
            encoding_options = [None, encoding] if starved else [encoding, None]
        for scored, encoded in product(scoring_options, encoding_options):
            smallest = self._min_chunk
            choices = [(share(on_target, smallest, 1), smallest)] if starved else self._choices(on_target, holds_draft)
            for step, chunk in choices:
                step = replace(step, scoring=scored, encoding=encoded)
                if (step.rows or scored or encoded) and self.demand(step, on_target).fits(self._pools):
                    return step, chunk
        return None

    def draft_depth_tokens(self) -> int:
        """Return the longest context that a single sequence can have while the draft model still fits beside it."""
        assert self._draft is not None
        shapes = [Shape(1, 1), Shape(2, 2, Purpose.VERIFY), *self._draft.shapes(1)]
        reach_tokens = max(self._draft.reach_tokens, 1)
        tokens = min(
            pool.page_pools.tokens_within(pool.room_for_pages_bytes(shapes, with_draft=True), 1 + reach_tokens)
            for pool in self._pools
        )
        return max(tokens - reach_tokens, 0)

    @property
    def _min_streamed_rows(self) -> int:
        """The fewest rows with which a step streams the host's experts, or 0 if none does."""
        return min(pool.min_streamed_rows for pool in self._pools)

    def _embedding_bytes(self, jobs: Sequence[Job]) -> int:
        """Return the bytes on the main device in which these jobs hold, or will hold, their images' embeddings."""
        assert self._encoding is not None
        return sum(self._encoding.embedding_bytes(images) for job in jobs if (images := job.pending_images))

    def _shared_pages(self, jobs: Sequence[Job]) -> int:
        """Return how many KV pages these jobs save by sharing cached ones. A page that k of them use saves k - 1."""
        if not self._cache.shared_pages:
            return 0
        blocks = [block for job in jobs if job.admitted for block in job.admitted.blocks]
        return len(blocks) - len(set(blocks))

    def _room_bytes(self, shapes: Collection[Shape], sequences: int, *, holds_draft: bool, scores: bool) -> list[int]:
        """Return the bytes that each device has left for KV pages while the costliest of these shapes runs.

        The recurrent state of `sequences` jobs is counted, the draft model if `holds_draft`, and the prompt drafter if
        `scores`.
        """
        rooms = []
        for pool in self._pools:
            cost = pool.cost(sequences, {}, pool.costliest(shapes) if shapes else None, holds_draft)
            rooms.append(pool.ledger.budget_bytes - sum(cost.values()) - pool.staging_bytes(shapes))
        rooms[MAIN] -= self._scoring_bytes if scores else 0
        return rooms

    def _verifying(self, plain: Step, widths: Iterable[int], draft: Draft | None) -> Iterator[Step]:
        """Yield steps with the rows of `plain` that also verify each of `widths` draft tokens, and run any `draft`."""
        streams = _decoding(plain.rows)
        for width in widths:
            step = replace(plain, width=width, reach_tokens=width, drafting=streams)
            if draft:
                shapes = draft.shapes(min(len(streams), MAX_DRAFTING_STREAMS))
                shapes += draft.prefill_shapes(step.prompt_rows) if step.prompt_rows else []
                step = replace(step, holds_draft=True, draft_shapes=shapes, reach_tokens=max(width, draft.reach_tokens))
            yield step

    def _choices(self, jobs: Sequence[Job], holds_draft: bool) -> Iterator[tuple[Step, int]]:
        """Yield the candidate steps, each with its chunk size, from the best to the smallest.

        First the draft width is clamped. Then the draft model stays resident but proposes nothing, and then the chunk
        shrinks a little. Last, the draft model is parked, and the chunk shrinks to its minimum, and then so do the rows
        for prompts' log-probabilities. Whenever the draft model gives way, the lookup is offered every width again.
        """
        wanted, draft = self.wanted_chunk(jobs), self._draft
        plain, widest = share(jobs, wanted), min(self.wanted_width(jobs), self._max_width)
        # Only a step in which every job decodes is repeated without being priced again, so others try fewer widths.
        is_repeated = len(_decoding(jobs)) == len(jobs)
        widths = range(widest, 0, -1) if is_repeated or not widest else list(_halvings(widest, 1))
        lookup_widths = () if self._settings.no_lookup else widths
        if draft:
            yield from zip(self._verifying(plain, widths, draft), repeat(wanted))
            is_prefilling = any(job.machine.state is not State.DECODING and job.may_draft for job in jobs)
            reads_prompts = is_prefilling and draft.prefill_shapes(1)
            if holds_draft and not reads_prompts:
                yield from zip(self._verifying(replace(plain, holds_draft=True), lookup_widths, None), repeat(wanted))
            if holds_draft or reads_prompts:
                is_persistent = self._settings.draft_residency == "persistent"
                smallest = self._min_chunk if is_persistent else min(wanted, MIN_FAST_CHUNK_TOKENS)
                for step, chunk in self._plain_steps(jobs, smallest):
                    shapes = draft.prefill_shapes(sum(step.rows.values())) if is_prefilling else ()
                    yield replace(step, holds_draft=True, draft_shapes=shapes), chunk
        yield from zip(self._verifying(plain, lookup_widths, None), repeat(wanted))
        yield from self._plain_steps(jobs, self._min_chunk)
        if any(job.owes_prompt_logprobs for job in jobs):
            for logprob_rows in _halvings(MAX_LOGPROB_ROWS // 2, 1):
                yield share(jobs, self._min_chunk, logprob_rows), self._min_chunk

    def _plain_steps(self, jobs: Sequence[Job], smallest: int) -> Iterator[tuple[Step, int]]:
        """Yield steps without draft tokens, with chunks that halve down to `smallest`.

        Those that stream the host's experts come first, for as long as they have rows enough for that to pay.
        """
        if min_rows := self._min_streamed_rows:
            for chunk in _halvings(self._chunk_within(jobs, self._settings.streamed_chunk_tokens), smallest):
                if sum((step := share(jobs, chunk)).rows.values()) < min_rows:
                    break
                yield replace(step, streams_experts=True), chunk
        for chunk in _halvings(self.wanted_chunk(jobs), smallest):
            yield share(jobs, chunk), chunk


def _decoding(jobs: Iterable[Job]) -> list[Job]:
    return [job for job in jobs if job.machine.state is State.DECODING]


def _first_to_compress(jobs: Sequence[Job]) -> Job | None:
    return next((job for job in jobs if job.compressing), None)


def _halvings(largest: int, smallest: int) -> Iterator[int]:
    while largest > smallest:
        yield largest
        largest //= 2
    yield smallest
