"""The parts that serving and planning share, put together from a model's header. Nothing here touches a device."""

from collections.abc import Callable, Sequence

from engine.memory.pool import MemoryPool
from engine.models.division import MAIN, Division
from engine.scheduling.arrival import Arrival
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
        self.scheduler = Scheduler(pools, self.arrival, settings, self.trace)
