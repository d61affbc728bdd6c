"""From `--memory` to a budget."""

from collections.abc import Callable

from engine.errors import StartupError
from engine.memory.host import Capacity
from engine.settings import EngineSettings
from engine.units import MIB

HOST_OVERHEAD_BYTES = 200 * MIB  # The interpreter, libraries, the tokenizer and queued requests: outside the budget.
HOST_MARGIN_SHARE = 0.05  # Of what is free, left for other programs.
CARD_MARGIN_BYTES = 256 * MIB  # For a desktop, and for what the driver takes later without saying.


def budget_bytes(settings: EngineSettings, device: str, measure: Callable[[], Capacity]) -> int:
    """`measure` is called only if the budget is not given as a size."""
    for limit in settings.memory:
        if limit.device is not None and device not in (limit.device, f"{limit.device}:0"):
            raise StartupError(f"--memory names {limit.device}, but the model runs on {device} alone")
    if settings.memory:
        amount = settings.memory[-1].amount
        return amount if isinstance(amount, int) else int(amount * measure().total_bytes)
    return default_budget_bytes(device, measure())


def default_budget_bytes(device: str, capacity: Capacity) -> int:
    host_margin_bytes = int(capacity.free_bytes * HOST_MARGIN_SHARE) + HOST_OVERHEAD_BYTES
    return max(capacity.free_bytes - (host_margin_bytes if device == "cpu" else CARD_MARGIN_BYTES), 0)
