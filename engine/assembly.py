"""The parts that serving and planning share, put together from a model's header. Nothing here touches a device."""

from collections.abc import Callable

from engine.errors import StartupError
from engine.memory.footprint import Footprint
from engine.memory.host import Capacity
from engine.memory.ledger import Ledger
from engine.memory.pool import MemoryPool
from engine.models.model import Model
from engine.scheduling.arrival import Arrival, remedy
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.trace import Log, Trace
from engine.settings import EngineSettings
from engine.units import format_bytes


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

    def require_room(self, measured: Capacity | None = None) -> None:
        """Give `measured` if the budget came from it, since raising --memory may then be no help."""
        if not (shortfall := self.arrival.shortfall(prompt_tokens=1, output_tokens=1)):
            return
        fix = remedy(shortfall)
        if measured:
            free = f"{format_bytes(measured.free_bytes)} of {format_bytes(measured.total_bytes)} are free"
            last_resort = fix if shortfall.needed_bytes <= measured.free_bytes else "choose a smaller model"
            fix = f"only {free} on {self.ledger.device}, so stop other programs that use it, or {last_resort}"
        raise StartupError(f"{self.model.file.path}: even a short request needs {shortfall}: {fix}")
