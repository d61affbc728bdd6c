"""Builds the engine's bookkeeping from a model's header, for both serving and planning. It touches no device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.backends.choice import Choice
from engine.loading.default_draft import why_not_mtp
from engine.loading.placement import Placement, Placer, new_ledger
from engine.loading.shared import SharedDevices
from engine.memory.budget import Budget
from engine.memory.encoding import EncodingPool
from engine.memory.footprint import Footprint
from engine.memory.ledger import Item, Ledger
from engine.memory.pool import MemoryPool
from engine.memory.scoring import ScoringPool
from engine.models.model import Model
from engine.models.partition import MAIN, Partition
from engine.models.scoring_model import ScoringModel
from engine.prefixes.cache import PrefixCache
from engine.prefixes.store import CacheStore
from engine.scheduling.arrival import Arrival, capacity_tokens
from engine.scheduling.parking import Parking
from engine.scheduling.planner import StepPlanner
from engine.scheduling.remedies import Alternatives
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.trace import Log, Trace
from engine.settings import NGRAM, EngineSettings


class Assembly:
    """The ledgers, memory pools, prefix cache and scheduler of one model, wired together."""

    def __init__(
        self,
        partition: Partition,
        pools: Sequence[MemoryPool],
        settings: EngineSettings,
        log: Log,
        clock_s: Callable[[], float],
        *,
        alternatives: Alternatives | None = None,
        host_budget_bytes: int = 0,
        host: Ledger | None = None,
        drafter: ScoringModel | None = None,
        why_no_draft: str | None = None,
    ) -> None:
        """Build the prefix cache, the scheduler and its helpers around `pools`, which has one pool for each site.

        If no pool is on the host, the cache uses `host`, or else a new ledger of `host_budget_bytes`. `alternatives`
        says what other settings would fit, for the advice in refusals. `why_no_draft` is the notice for a draft
        model that was left out.
        """
        self.model, self.partition, self.pools, self._why_no_draft = partition.model, partition, pools, why_no_draft
        main, draft = pools[MAIN], self.model.draft
        if settings.no_lookup and not draft:
            settings = replace(settings, no_draft=True)
        self.scoring = ScoringPool(main.ledger, drafter, main.footprint) if drafter else None
        self.encoding = EncodingPool(main.ledger, self.model.encoder, main.footprint) if self.model.encoder else None
        for pool in filter(None, (self.scoring, self.encoding)):
            pool.share_fixed(main)
        host = host or Ledger("cpu", host_budget_bytes, Footprint.granule_bytes)
        self.host = next((pool.ledger for pool in pools if pool.ledger.device == "cpu"), host)
        self.ledgers = list(dict.fromkeys([*(pool.ledger for pool in pools), self.host]))
        self.trace = trace = Trace(main.ledger, log, clock_s)
        self.store = CacheStore(pools, self.host, _cache_limit_bytes(settings, self.host), trace.note)
        self.cache = cache = PrefixCache(pools, self.store, draft.ahead_tokens if draft else 0)
        self.arrival = Arrival(
            pools, settings, self.model.context_tokens, alternatives or Alternatives(), self.encoding
        )
        self.planner = StepPlanner(
            pools, self.scoring, cache, settings, self.arrival.min_chunk_tokens, draft, self.encoding
        )
        self.parking = Parking(pools, self.scoring, self.store, trace, self.encoding)
        self.scheduler = Scheduler(pools, self.arrival, self.planner, self.parking, cache, settings, trace)

    def lease_at_start(self, settings: EngineSettings) -> None:
        """Lease each device's permanent buffers, and the weights that are resident from start-up. Nothing is loaded.

        These are the target's and, where they fit too, the prompt drafter's and the draft model's (if `draft_residency`
        is `persistent`). Any other weights are leased when they are first needed. A model starts parked if it does
        not fit beside those that were leased before it.
        """
        for pool in self.pools:
            pool.lease_fixed()
        is_persistent = self.model.draft is not None and settings.draft_residency == "persistent"
        with_draft = is_persistent and self.planner.draft_depth_tokens() > 0
        for pool in (pool for pool in self.pools if pool.ledger.others_bytes):
            if sum(pool.cost(0, {}, None, with_draft).values()) + pool.ledger.others_bytes > pool.ledger.budget_bytes:
                self.parking.start_parked()
                return
        for pool in self.pools:
            pool.lease_weights()
        if with_draft:
            self.parking.unpark_draft()
        if self.scoring and sum(self.scoring.needs.values()) <= self.scoring.ledger.free_bytes:
            self.scoring.lease_weights()
        if self.encoding and self.encoding.weight_bytes <= self.encoding.ledger.free_bytes:
            self.encoding.lease_weights()

    def itemised(self, ledger: Ledger) -> dict[str, int]:
        """Return a ledger's leased bytes by category, for display.

        KV and recurrent state that only the prefix cache holds are listed as `cache`.
        """
        items = ledger.items.copy()
        for pool in (pool for pool in self.pools if pool.ledger is ledger):
            items.subtract(cached := self.store.bytes_on(pool))
            items[Item.CACHE] += sum(cached.values())
            return pool.itemised(items, pool.rollback_bytes)
        return {item.value: nbytes for item, nbytes in items.items() if nbytes}

    def release_idle(self) -> None:
        """Release the prefix cache and the weights of the prompt drafter and the image encoder, at shutdown."""
        self.cache.clear()
        if self.cache.disk:
            self.cache.disk.folder.close()
        for pool in filter(None, (self.scoring, self.encoding)):
            pool.release_weights()

    def draft_kind(self, settings: EngineSettings) -> str:
        """Return what drafts are made by, for display: the kind of the draft model, or else `ngram` or `none`."""
        if self.model.draft:
            return self.model.draft.kind
        return NGRAM if settings.speculates and not (self.model.pooling or settings.no_lookup) else "none"

    def draft_limit(self) -> tuple[int, str] | None:
        """Return the context length beyond which the draft model no longer fits, and advice on how to raise it.

        Return None if there is no draft model, or if it fits beside every prompt that fits. The length is 0 for a draft
        model that was left out.
        """
        if not self.model.draft:
            return (0, self._why_no_draft) if self._why_no_draft else None
        depth_tokens = self.planner.draft_depth_tokens()
        if depth_tokens >= min(self.arrival.max_ctx, self.arrival.capacity_tokens):
            return None
        return depth_tokens, _draft_advice(self.model, f"is parked beyond {depth_tokens:,} tokens")


def assemble(
    model: Model,
    drafter: ScoringModel | None,
    settings: EngineSettings,
    choice: Choice,
    budget_for: Callable[[str], Budget],
    log: Log,
    clock_s: Callable[[], float],
    shared: SharedDevices | None = None,
) -> tuple[Placement, Assembly]:
    """Place the model on the devices, and return the placement and the model's Assembly.

    The target is placed as if it had no draft, because a different placement could give different tokens. A draft model
    that never fits is replaced by n-gram drafting, and so is an MTP block that was not asked for and costs too much.
    `budget_for` gives a device's budget, the same each time. With `shared`, the server has other models. This one is
    still placed as if it were alone, and for the same reason.
    """
    ledger_for = shared.account if shared else new_ledger
    alone = Model(model.file, model.kv_config, encoder=model.encoder) if model.draft else model
    placer = Placer(alone, settings, choice, budget_for)
    undrafted = placer.place()
    max_ctx = settings.max_ctx if isinstance(settings.max_ctx, int) else model.context_tokens

    def put_together(
        chosen: Model, placement: Placement, why_no_draft: str | None = None
    ) -> tuple[Placement, Assembly]:
        partition = placer.partition_of(chosen, placement)
        pools = placer.pools_for(partition, placement, ledger_for)
        if shared:
            shared.share_fixed(pools)
        holds_all = all(capacity_tokens(pool, settings.chunk_tokens) >= max_ctx for pool in pools)
        budgets = map(budget_for, placement.devices)
        alternatives = Alternatives(
            placement.pin,
            settings.placement_flags,
            0 if holds_all else placer.fit_ctx_tokens(),
            placer.capacity_tokens(undrafted) if chosen.draft else 0,
            chosen.draft is not None,
            {budget.device: budget.free_bytes for budget in budgets if budget.free_bytes is not None},
            placer.has_spare_cards,
        )
        return placement, Assembly(
            partition,
            pools,
            settings,
            log,
            clock_s,
            alternatives=alternatives,
            host=ledger_for(budget_for("cpu")),
            drafter=drafter,
            why_no_draft=why_no_draft,
        )

    if not model.draft:
        return put_together(alone, undrafted)
    placement, drafted = put_together(model, undrafted.with_draft_on(choice.draft_device))
    depth_tokens = drafted.planner.draft_depth_tokens()
    if settings.chooses_draft:
        lengths = {"plain_tokens": placer.capacity_tokens(undrafted), "drafted_tokens": drafted.arrival.capacity_tokens}
        if why := why_not_mtp(alone, undrafted, settings, depth_tokens=depth_tokens, **lengths):
            return put_together(alone, undrafted, f"the file's MTP block is not used, since {why}; see --draft mtp")
    if not depth_tokens:
        return put_together(alone, undrafted, _draft_advice(model, "never fits, so n-grams take its place"))
    return placement, drafted


def _draft_advice(model: Model, fate: str) -> str:
    caches = "" if model.kv_config.is_quantised else "--cache-type-k and --cache-type-v q8_0, "
    remedies = f"{caches}a smaller draft, another --draft-device, or where more is free, a larger --memory"
    return f"the draft {fate}; to change that, use {remedies}"


def _cache_limit_bytes(settings: EngineSettings, host: Ledger) -> int | None:
    return int(amount * host.budget_bytes) if isinstance(amount := settings.cache_ram, float) else amount
