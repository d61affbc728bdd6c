"""Limits the host memory that requests themselves hold: bodies, tokens, grammars, answers and unread output.

A ledger covers what the model needs. A request's own data is on Python's heap, so its size is estimated and charged
against an allowance (`--request-memory`) before it is created. A request that finds no room is refused. Any thread may
use these classes.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, Self, TypeVar

import structlog

from engine.errors import Trouble, Unserved
from engine.memory.budget import HOST_MARGIN_SHARE
from engine.memory.heap import return_freed_memory
from engine.memory.history import HistoryStore, Turn
from engine.memory.host import host_capacity
from engine.settings import EngineSettings
from engine.units import MIB, ceil_div, format_bytes

log = structlog.get_logger()

BASE_ALLOWANCE_BYTES = 64 * MIB  # This much is counted in the process's fixed overhead.
_DRAFTER_BYTES = 32 * MIB  # A prompt drafter's tokenizer and programs use a part of that same overhead.
MAX_DEFAULT_ALLOWANCE_BYTES = 512 * MIB
_IMAGE_BYTES = 256 * MIB
_RESERVE_SHARE = 1 / 16
_HISTORY_SHARE = 1 / 4
_SWEEP_AFTER_BYTES = 8 * MIB
_SWEEP_DELAY_S = 0.1

Value = TypeVar("Value")


def allowance_bytes(settings: EngineSettings, main_device: str, *, reads_images: bool = False) -> int:
    """Return how much host memory all requests together may hold for their own data, such as bodies and output.

    That is `--request-memory` if given, or else 64 MiB (32 MiB with a prompt drafter). If `--memory` sets no budget for
    the host either, 2.5% of the host's free memory is added, up to 512 MiB in all. A model that
    `reads_images` gets 256 MiB more, to decode them in.
    """
    if settings.request_memory is not None:
        return settings.request_memory
    base_bytes = BASE_ALLOWANCE_BYTES - (_DRAFTER_BYTES if settings.prefill_drafter else 0)
    image_bytes = _IMAGE_BYTES if reads_images else 0
    if any((limit.device or main_device) == "cpu" for limit in settings.memory):
        return base_bytes + image_bytes
    spare_mib = int(host_capacity().free_bytes * HOST_MARGIN_SHARE / 2) // MIB
    return min(base_bytes + spare_mib * MIB, MAX_DEFAULT_ALLOWANCE_BYTES) + image_bytes


class RequestMemory:
    """Totals the host memory that requests hold for their own data, and returns freed heap memory to the system.

    It refuses nothing itself. Each request's `Charge` checks the total against `limit_bytes`. Stored
    conversations (`history`) may use a quarter of that limit, for as long as requests leave it free. `Evictable` data
    may use what is free after that.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = self.peak_bytes = 0
        self.lock = threading.RLock()
        self.history = HistoryStore(self.lock)
        self.evictable_bytes = 0
        self.evictables: dict[Callable[[], None], int] = {}  # The function that drops each, and its size. Oldest first.
        self._unswept_bytes = 0  # Freed by requests, but perhaps still resident.
        self._is_sweep_planned = False

    @property
    def is_overdrawn(self) -> bool:
        return self.held_bytes > self.limit_bytes

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.held_bytes - self.history.nbytes - self.evictable_bytes

    def change(self, nbytes: int) -> None:
        """Add `nbytes`, which may be negative, to the host memory that all requests hold, without checking the limit.

        Once 8 MiB have been subtracted, a timer soon returns the heap's free memory to the system.
        """
        with self.lock:
            self.held_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)
            stored_bytes = self.history.nbytes + self.evictable_bytes
            while self.evictables and self.free_bytes < 0:
                next(reversed(self.evictables))()
            self.history.shrink_to(self.limit_bytes - self.held_bytes)
            self._unswept_bytes += max(-nbytes, 0) + stored_bytes - self.history.nbytes - self.evictable_bytes
            if self._unswept_bytes >= _SWEEP_AFTER_BYTES and not self._is_sweep_planned:
                # The delay lets the request finish unwinding first.
                timer = threading.Timer(_SWEEP_DELAY_S, self._planned_sweep)
                timer.daemon = True
                with suppress(RuntimeError):  # No thread can be started now, so the next change tries again.
                    timer.start()
                    self._is_sweep_planned = True

    def keep_history(self, owner: str, conversation: Sequence[Turn]) -> bool:
        """Store a conversation in `history`, dropping older ones if need be. Return False if there is no room."""
        with self.lock:
            room_bytes = min(int(self.limit_bytes * _HISTORY_SHARE), self.limit_bytes - self.held_bytes)
            is_kept = self.history.keep(owner, conversation, room_bytes)
            self.change(0)
            return is_kept

    def sweep(self) -> None:
        """Return the heap's free memory to the system if requests have freed 8 MiB since last time. It may block."""
        with self.lock:
            if self._unswept_bytes < _SWEEP_AFTER_BYTES:
                return
            self._unswept_bytes = 0
        return_freed_memory()

    def _planned_sweep(self) -> None:
        with self.lock:
            self._is_sweep_planned, self._unswept_bytes = False, 0
        return_freed_memory()


class Evictable(Generic[Value]):
    """Holds one thing that an answer can do without, such as the lookup's index, while `memory` has room for it.

    Any thread may drop it when a request needs the room. It is not a part of the request's `Charge`, which ends when
    the client leaves, perhaps in the middle of a step.
    """

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self.value: Value | None = None

    def replace(self, nbytes: int, create: Callable[[], Value]) -> Value | None:
        """Drop the value, and then create and return one of `nbytes` if that leaves a quarter of the limit free.

        Without that margin, it could be dropped and built again for every request that comes and goes.
        """
        memory = self._memory
        with memory.lock:
            self.drop()
            if memory.free_bytes - nbytes >= memory.limit_bytes // 4:
                self.value = create()
                memory.evictables[self.drop] = nbytes
                memory.evictable_bytes += nbytes
            return self.value

    def drop(self) -> None:
        with self._memory.lock:
            self.value = None
            self._memory.evictable_bytes -= self._memory.evictables.pop(self.drop, 0)


class Charge:
    """The host memory that one request holds for its own data, counted against the limit of `--request-memory`.

    `with` blocks on it may overlap. The whole amount is released when the last of them ends.
    """

    def __init__(self, memory: RequestMemory, request_id: str) -> None:
        self.memory, self._request_id = memory, request_id
        self.nbytes = 0
        self._users = 0

    @property
    def limit_bytes(self) -> int:
        return self.memory.limit_bytes

    @property
    def is_overdrawn(self) -> bool:
        return self.memory.is_overdrawn

    def __enter__(self) -> Self:
        with self.memory.lock:
            self._users += 1
        return self

    def __exit__(self, *error: object) -> None:
        with self.memory.lock:
            self._users -= 1
            if not self._users:
                self.adjust(-self.nbytes)

    def take(self, nbytes: int, *, leaving_bytes: int = 0) -> None:
        """Count `nbytes` more of host memory for this request, or log and raise Unserved if there is no room.

        One request may hold at most 7/8 of `--request-memory`. If others hold memory too, it must leave free the larger
        of `leaving_bytes` and a reserve: 1/16 of the limit for running answers' output, plus as much as it would itself
        hold, up to another 1/16, so that large requests cannot shut out small ones.
        """
        memory = self.memory
        with memory.lock:
            self.check_could_take(nbytes)
            reserve_bytes = int(memory.limit_bytes * _RESERVE_SHARE)
            leaving_bytes = max(leaving_bytes, reserve_bytes + min(self.nbytes + nbytes, reserve_bytes))
            others_bytes = memory.held_bytes - self.nbytes
            if not others_bytes or memory.held_bytes + nbytes + leaving_bytes <= memory.limit_bytes:
                self.adjust(nbytes)
                return
        message = (
            f"other requests hold {format_bytes(others_bytes)} of the {format_bytes(memory.limit_bytes)} "
            "that requests may hold on the host (--request-memory)"
        )
        raise self._refusal(Unserved(Trouble.BUSY, message, retry_after_s=1))

    def check_could_take(self, nbytes: int) -> None:
        """Log and raise Unserved if `nbytes` more would put this request alone over 7/8 of `--request-memory`."""
        needed_bytes = int((self.nbytes + nbytes) / (1 - 2 * _RESERVE_SHARE))
        if needed_bytes > (limit_bytes := self.memory.limit_bytes):
            message = (
                f"this request is too large for the {format_bytes(limit_bytes)} that requests may hold on the host: "
                f"make it smaller, or raise --request-memory to at least {ceil_div(needed_bytes, MIB)}MiB"
            )
            sizes = {"needed_bytes": needed_bytes, "available_bytes": limit_bytes}
            raise self._refusal(
                Unserved(Trouble.NEVER_FITS, message, retry_after_s=None, setting="--request-memory", **sizes)
            )

    def adjust(self, nbytes: int) -> None:
        """Add `nbytes`, which may be negative, to the host memory counted for this request. No limit is checked."""
        with self.memory.lock:
            self.nbytes += nbytes
            self.memory.change(nbytes)

    @contextmanager
    def working(self, nbytes: int) -> Iterator[None]:
        """Count `nbytes` more of host memory for this request in a `with` block. Raises Unserved without room.

        For 1 MiB or more, it may first block while the heap's free memory is returned to the system.
        """
        self.take(nbytes)
        try:
            if nbytes >= MIB:
                self.memory.sweep()
            yield
        finally:
            self.adjust(-nbytes)

    def _refusal(self, error: Unserved) -> Unserved:
        log.info("refuse", request_id=self._request_id, cause="request_memory", message=str(error), **error.details)
        return error
