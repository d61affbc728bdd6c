"""The parts that serving and planning share, put together from a model's header. Nothing here touches a device."""

from collections.abc import Callable

from engine.errors import StartupError
from engine.memory.footprint import Footprint
from engine.memory.ledger import Ledger
from engine.memory.pool import MemoryPool
from engine.models.model import Model
from engine.scheduling.arrival import Arrival, remedy
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.trace import Log, Trace
from engine.settings import EngineSettings


class Assembly:
    def __init__(
        self,
        model: Model,
        ledger: Ledger,
        footprint: Footprint,
        settings: EngineSettings,
        log: Log,
        clock_s: Callable[[], float],
    ) -> None:
        self.model = model
        self.ledger = ledger
        self.pool = MemoryPool(ledger, model, footprint)
        self.arrival = Arrival(self.pool, settings, model.context_tokens)
        self.trace = Trace(ledger, log, clock_s)
        self.scheduler = Scheduler(self.pool, self.arrival, settings, self.trace)

    def require_room(self) -> None:
        if shortfall := self.arrival.shortfall(prompt_tokens=1, output_tokens=1):
            raise StartupError(f"{self.model.file.path}: even a short request needs {shortfall}: {remedy(shortfall)}")
