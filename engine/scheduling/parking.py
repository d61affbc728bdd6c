"""Decides which models are resident: the target, the draft model, the prompt drafter and the image encoder.

To park a model is to release its weights, which are read from its file again when needed. While requests run, a model
is parked only when it is in the way, and the target only as many layers as necessary.
"""

from collections.abc import Callable, Sequence

from engine.memory.encoding import EncodingPool
from engine.memory.ledger import Item
from engine.memory.pages import PageCounts
from engine.memory.pool import MemoryPool
from engine.memory.scoring import ScoringPool
from engine.models.partition import MAIN
from engine.prefixes.sequence import SequenceState
from engine.prefixes.store import CacheStore, Demand
from engine.scheduling.histories import Histories
from engine.scheduling.job import Job, Step
from engine.scheduling.trace import Trace


class Parking:
    def __init__(
        self,
        pools: Sequence[MemoryPool],
        scoring: ScoringPool | None,
        store: CacheStore,
        trace: Trace,
        encoding: EncodingPool | None = None,
    ) -> None:
        self._pools, self._scoring, self._store, self._trace = pools, scoring, store, trace
        self._encoding = encoding
        self.histories = Histories(pools)
        self.holds_draft = False
        self._parked_groups = 0  # How many of the target's weight groups are parked.

    @property
    def holds_target(self) -> bool:
        return not self._parked_groups

    @property
    def holds_drafter(self) -> bool:
        return self._scoring is not None and bool(self._scoring.weights)

    @property
    def holds_encoder(self) -> bool:
        return self._encoding is not None and bool(self._encoding.weights)

    @property
    def is_asleep(self) -> bool:
        """Whether every model is parked."""
        return not (self.holds_drafter or self.holds_encoder) and not any(pool.weights for pool in self._pools)

    def make_way(self, step: Step, demand: Demand, job: Job, *, starved: bool) -> Demand:
        """Release what a step of the target does not use: scratch of another size, the draft, and maybe the drafter.

        Return `demand`, the KV pages needed and the room for them, which the caller evicts cache to meet. An idle
        prompt drafter stays if it fits without any eviction, since it is quicker to load again than the cache, and its
        weights then come off that room. It never stays if `starved` (another program holds our memory). `job` is for
        the trace. An idle image encoder is treated in the same way.
        """
        for pool in self._pools:
            pool.shed_scratch(*step.shapes)
        if not step.holds_draft:
            self.park_draft(job, "memory_short")
        return self._beside_idle_models(step, demand, job, starved=starved)

    def make_way_for_scoring(self, job: Job, *, starved: bool) -> Demand:
        """Make room for a step in which only the prompt drafter runs. Return the room that this leaves for the cache.

        It releases the target's scratch, and then parks the draft and layers of the target until no cache need be
        evicted. If `starved` (another program holds our memory), it parks all that they have on the main device.
        """
        assert self._scoring is not None
        needs = [self._scoring.active_bytes, *[0] * (len(self._pools) - 1)]
        return self._make_way_alone(Step({}, scoring=job), needs, {}, job, starved=starved)

    def make_way_for_encoding(self, step: Step, pages: PageCounts, *, starved: bool) -> Demand:
        """Do as `make_way_for_scoring` does for a step in which only the image encoder runs, for a job with `pages`."""
        assert self._encoding is not None and step.encoding is not None
        job, span = step.encoding
        assert job.images is not None
        needs = [pool.recurrent_bytes for pool in self._pools]
        needs[MAIN] += self._encoding.active_bytes(span.tokens) + self._encoding.embedding_bytes(job.images)
        return self._make_way_alone(step, needs, pages, job, starved=starved)

    def _make_way_alone(
        self, step: Step, needed_bytes: Sequence[int], pages: PageCounts, job: Job, *, starved: bool
    ) -> Demand:
        main = self._pools[MAIN]
        for pool in self._pools:
            pool.release_scratch()

        def demand() -> Demand:
            rooms = [pool.ledger.budget_bytes - _standing_bytes(pool) for pool in self._pools]
            left = Demand([room - nbytes for room, nbytes in zip(rooms, needed_bytes, strict=True)], pages)
            return self._beside_idle_models(step, left, job, starved=starved)

        if main.draft_bytes and (starved or self._store.excess_bytes(demand(), MAIN) > 0):
            self.park_draft(job, "memory_short")
        excess_bytes = main.ledger.budget_bytes if starved else self._store.excess_bytes(demand(), MAIN)
        self._note_target_parked(main.park_layers(excess_bytes), job, "memory_short")
        return demand()

    def unpark_for(self, step: Step, job: Job) -> None:
        """Lease the weights of each parked model that a step needs. The caller has already made room for them.

        If the step scores a prompt, the prompt drafter's KV and scratch are leased too. `job` is for the trace.
        """
        if step.rows and self._parked_groups:
            for pool in self._pools:
                pool.lease_weights()
            self._trace.note("unpark", job, model="target", groups=self._parked_groups)
            self._parked_groups = 0
        if step.rows and step.holds_draft and not self.holds_draft:
            self.unpark_draft()
            self._trace.note("unpark", job, model="draft")
        if step.scoring:
            assert self._scoring is not None
            if not self.holds_drafter:
                self._scoring.lease_weights()
                self._trace.note("unpark", step.scoring, model="drafter")
            self._scoring.lease_windows()
        if step.encoding:
            encoded, span = step.encoding
            assert self._encoding is not None and encoded.images is not None
            if not self.holds_encoder:
                self._encoding.lease_weights()
                self._trace.note("unpark", encoded, model="encoder")
            self._encoding.lease_tile(span.tokens)
            if encoded.sequence.embeddings is None:
                nbytes = self._encoding.embedding_bytes(encoded.images)
                [encoded.sequence.embeddings] = self._encoding.ledger.take(Item.IMAGES, [nbytes])

    def release_embeddings(self, sequence: SequenceState) -> None:
        """Release the embeddings of a sequence's encoded images, if it has any. No step may be running."""
        if self._encoding and sequence.embeddings:
            self._encoding.ledger.release(sequence.embeddings)
        sequence.embeddings, sequence.encoded = None, {}

    def on_idle(self, job: Job, cause: str) -> None:
        """Release all scratch and the prompt drafter's KV, now that no job runs. `job` and `cause` are for the trace.

        Weights that were leased but never loaded, as when the system refused their memory, are parked. If the target
        has any such weights, the draft model is parked too.
        """
        for pool in self._pools:
            pool.release_scratch()
            pool.expert_cache.lift_limit()
        if self._scoring:
            self._scoring.release_windows()
            if self._scoring.unloaded:
                self.park_drafter(job, cause)
        if self._encoding:
            self._encoding.shed_tile()
            if self._encoding.unloaded:
                self.park_encoder(job, cause)
        if any(pool.unloaded for pool in self._pools):
            self.park_draft(job, cause)
            self._note_target_parked(sum(pool.release_unloaded() for pool in self._pools), job, cause)

    def park_all(self, cause: str) -> None:
        self.park_drafter(None, cause)
        self.park_encoder(None, cause)
        self.park_draft(None, cause)
        self._note_target_parked(sum(pool.park_layers(pool.ledger.budget_bytes) for pool in self._pools), None, cause)

    def park_on(self, device: str, nbytes: int, cause: str) -> None:
        """Free `nbytes` of a device by parking, as far as that can, with the target's layers last. No job may run."""
        for pool in (pool for pool in self._pools if pool.ledger.device == device and nbytes > 0):
            for each in self._pools:
                each.expert_cache.clear()
            kept_bytes = pool.ledger.leased_bytes - nbytes
            if pool is self._pools[MAIN]:
                self.park_drafter(None, cause)
                self.park_encoder(None, cause)
            if pool.draft_bytes and pool.ledger.leased_bytes > kept_bytes:
                self.park_draft(None, cause)
            self._note_target_parked(pool.park_layers(pool.ledger.leased_bytes - kept_bytes), None, cause)

    def shed(self, job: Job, cause: str) -> None:
        """Release all that running jobs do not need between two steps: scratch, and every model but the target."""
        for pool in self._pools:
            pool.release_scratch()
        if self._scoring:
            self._scoring.release_windows()
        if self._encoding:
            self._encoding.shed_tile()
        self.park_drafter(job, cause)
        self.park_encoder(job, cause)
        self.park_draft(job, cause)

    def start_parked(self) -> None:
        """Record that the target was not loaded at start-up."""
        groups = (group for pool in self._pools for group in pool.shard.weight_groups.values())
        self._parked_groups = sum(not group.role.is_draft for group in groups)

    def unpark_draft(self) -> None:
        """Lease the draft model's weights. The caller must know that they fit."""
        self.holds_draft = True
        for pool in self._pools:
            pool.unpark_draft()

    def park_draft(self, job: Job | None, cause: str) -> None:
        if self.holds_draft:
            self.holds_draft = False
            for pool in self._pools:
                pool.park_draft()
            self._trace.note("park", job, model="draft", cause=cause)

    def park_drafter(self, job: Job | None, cause: str) -> None:
        if self._scoring and self.holds_drafter:
            self._scoring.release_weights()
            self._trace.note("park", job, model="drafter", cause=cause)

    def park_encoder(self, job: Job | None, cause: str) -> None:
        if self._encoding and self.holds_encoder:
            self._encoding.release_weights()
            self._trace.note("park", job, model="encoder", cause=cause)

    def _beside_idle_models(self, step: Step, demand: Demand, job: Job, *, starved: bool) -> Demand:
        """Park the prompt drafter and the image encoder if the step does not use them and they are in the way.

        Return `demand`, less the weights of those that stay although they are idle.
        """
        idle: list[tuple[MemoryPool, Callable[[Job, str], None]]] = []
        if self._scoring and self.holds_drafter and not step.scoring:
            self._scoring.release_windows()
            idle.append((self._scoring, self.park_drafter))
        if self._encoding and self.holds_encoder:
            self._encoding.shed_tile(step.encoding[1].tokens if step.encoding else 0)
            idle += [] if step.encoding else [(self._encoding, self.park_encoder)]
        for pool, park in idle:
            beside = _less(demand, pool.weight_bytes)
            if starved or self._store.excess_bytes(beside, MAIN) > 0:
                park(job, "memory_short")
            else:
                demand = beside
        return demand

    def _note_target_parked(self, groups: int, job: Job | None, cause: str) -> None:
        if groups:
            self._parked_groups += groups
            self._trace.note("park", job, model="target", cause=cause, groups=groups)


def _standing_bytes(pool: MemoryPool) -> int:
    """Return the bytes of a device's permanent buffers, and of the target's and the draft's weights that it holds."""
    return sum(pool.fixed_sizes.values()) + pool.ledger.items[Item.TARGET] + pool.ledger.items[Item.DRAFT]


def _less(demand: Demand, nbytes: int) -> Demand:
    """Return a copy of `demand` with `nbytes` less room for KV pages and the cache on the main device."""
    main_bytes, *others = demand.room_bytes
    return demand._replace(room_bytes=[main_bytes - nbytes, *others])
