"""From `--device` and `--memory` to a ledger."""

import mmap

from engine.errors import StartupError
from engine.memory.host import Capacity, host_capacity
from engine.memory.ledger import Ledger
from engine.settings import EngineSettings, MemoryLimit
from engine.units import MIB

HOST_OVERHEAD_BYTES = 200 * MIB  # The interpreter, libraries, the tokenizer and queued requests: outside the budget.
HOST_MARGIN_SHARE = 0.05  # Of what is free, left for other programs.
CUDA_GRANULE_BYTES = 2 * MIB


def main_device(settings: EngineSettings) -> str:
    return {"auto": "cpu", "cuda": "cuda:0"}.get(settings.device, settings.device)


def open_ledger(settings: EngineSettings) -> Ledger:
    """Touches no device, so that a card can be planned for without being present."""
    device = main_device(settings)
    for limit in settings.memory:
        if limit.device not in (None, device, settings.device):
            raise StartupError(f"--memory names {limit.device}, but the model runs on {device} alone")
    chosen = settings.memory[-1] if settings.memory else None
    if device == "cpu":
        return Ledger(device, _host_budget_bytes(chosen, host_capacity()), mmap.PAGESIZE)
    if chosen is None or not isinstance(chosen.amount, int):
        raise StartupError(f"planning for {device} needs its memory as a size, such as --memory 22GiB")
    return Ledger(device, chosen.amount, CUDA_GRANULE_BYTES)


def _host_budget_bytes(limit: MemoryLimit | None, host: Capacity) -> int:
    if limit is None:
        return max(int(host.free_bytes * (1 - HOST_MARGIN_SHARE)) - HOST_OVERHEAD_BYTES, 0)
    return limit.amount if isinstance(limit.amount, int) else int(limit.amount * host.total_bytes)
