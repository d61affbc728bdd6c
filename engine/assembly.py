"""The parts that serving and planning share, put together from a model's header. Nothing here touches a device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.memory.budget import Budget
from engine.memory.pool import MemoryPool
from engine.models.division import MAIN, Division
from engine.models.model import Model
from engine.placement import Placement, place, pools_for
from engine.scheduling.arrival import Arrival
from engine.scheduling.fitting import Fitting
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.trace import Log, Trace
from engine.settings import NGRAM, EngineSettings


class Assembly:
    dropped_draft = False

    def __init__(
        self,
        division: Division,
        pools: Sequence[MemoryPool],
        settings: EngineSettings,
        log: Log,
        clock_s: Callable[[], float],
        pin: str = "",
    ) -> None:
        self.model, self.division, self.pools = division.model, division, pools
        self.arrival = Arrival(pools, settings, self.model.context_tokens, pin)
        self.trace = Trace(pools[MAIN].ledger, log, clock_s)
        self.fitting = Fitting(pools, settings, self.arrival.least_chunk_tokens, self.model.draft)
        self.scheduler = Scheduler(pools, self.arrival, self.fitting, settings, self.trace)

    def hold_persistent_draft(self, settings: EngineSettings) -> None:
        """At start-up. Any other draft waits for its first need."""
        if self.model.draft and settings.draft_residency == "persistent":
            self.scheduler.unpark_draft()

    def draft_limit(self) -> tuple[int, str] | None:
        """If the draft model stops fitting before prompts do: at what depth, and a sentence on what would move that."""
        depth_tokens = self.fitting.draft_depth_tokens() if self.model.draft else 0
        if self.dropped_draft:
            fate = "never fits, so n-grams take its place"
        elif self.model.draft and depth_tokens < min(self.arrival.max_ctx, self.arrival.capacity_tokens):
            fate = f"is parked beyond {depth_tokens:,} tokens"
        else:
            return None
        caches = "" if self.model.caching.is_quantised else "--cache-type-k and --cache-type-v q8_0, "
        remedies = f"a larger --memory, {caches}a quantised draft, or another --draft-device"
        return depth_tokens, f"the draft {fate}; to change that, use {remedies}"


def assemble(
    model: Model,
    settings: EngineSettings,
    budgets: Sequence[Budget],
    draft_site: int,
    log: Log,
    clock_s: Callable[[], float],
) -> tuple[Placement, Assembly]:
    """The target is placed as if it had no draft, since another placement could give other tokens."""
    alone = Model(model.file, model.caching) if model.draft else model
    placement = place(alone, settings, budgets)

    def put_together(model: Model, placement: Placement, settings: EngineSettings) -> tuple[Placement, Assembly]:
        division, pin = Division(model, placement.site_of), placement.pin(model, settings)
        return placement, Assembly(division, pools_for(division, budgets), settings, log, clock_s, pin)

    if model.draft:
        drafted = put_together(model, replace(placement, draft_site=draft_site), settings)
        if drafted[1].fitting.draft_depth_tokens():
            return drafted
    placement, parts = put_together(alone, placement, replace(settings, draft=NGRAM))
    parts.dropped_draft = model.draft is not None
    return placement, parts
