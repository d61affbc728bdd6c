"""The parts that serving and planning share, put together from a model's header. Nothing here touches a device."""

from collections.abc import Callable, Sequence

from engine.memory.pool import MemoryPool
from engine.models.division import MAIN, Division
from engine.scheduling.arrival import Arrival
from engine.scheduling.fitting import Fitting
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.trace import Log, Trace
from engine.settings import EngineSettings


class Assembly:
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
        if self.model.draft and settings.draft_residency == "persistent" and self.fitting.draft_depth_tokens():
            self.scheduler.unpark_draft()

    def draft_limit(self) -> tuple[int, str] | None:
        """If the draft model stops fitting before prompts do: at what depth, and a sentence on what would move that."""
        if self.model.draft is None:
            return None
        depth_tokens = self.fitting.draft_depth_tokens()
        if depth_tokens >= min(self.arrival.max_ctx, self.arrival.capacity_tokens):
            return None
        where = f"is parked beyond {depth_tokens:,} tokens" if depth_tokens else "never fits"
        caches = "" if self.model.caching.is_quantised else "--cache-type-k and --cache-type-v q8_0, "
        remedies = f"a larger --memory, {caches}a quantised draft, or another --draft-device"
        return depth_tokens, f"the draft {where}; to move that, use {remedies}"
