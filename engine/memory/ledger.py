"""Keeps each device's ledger, which accounts for its weights, sequence state, scratch and permanent buffers.

Memory is obtained in two stages. `reserve` grants leases, which is pure arithmetic and touches no device. `allocate`
later puts real memory behind them. None of that memory is allocated without a lease.
"""

import threading
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from engine.units import format_bytes, round_up


class Item(StrEnum):
    """The category that a lease is counted under, in `/status`, `parkade plan` and error messages."""

    TARGET = "target"
    DRAFT = "draft"
    DRAFTER = "drafter"
    SCORING = "scoring"  # The prompt drafter's sequence state and scratch.
    ENCODER = "encoder"
    ENCODING = "encoding"  # The image encoder's KV and scratch.
    IMAGES = "images"  # The embeddings of images that wait for prefill.
    CACHE = "cache"  # Cache entries that were moved to the host. The others count as what they hold.
    KV = "kv"
    WINDOW = "window"  # The KV of layers with a sliding window.
    RECURRENT = "recurrent"
    PENALTIES = "penalties"  # The output that the presence and frequency penalties count.
    SCRATCH = "scratch"
    STAGING = "staging"  # The buffers that the host's experts are streamed into.
    EXPERT_CACHE = "expert_cache"
    INPUTS = "inputs"
    GRAPHS = "graphs"


class Buffer(Protocol):
    """The real device memory that has been allocated for one lease."""

    @property
    def address(self) -> int: ...

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        """Copy a range of the buffer into a new array on the host."""

    def write(self, offset: int, data: NDArray[np.uint8]) -> None: ...

    def copy_from(self, offset: int, source: Self, source_offset: int, nbytes: int) -> None: ...

    def read_beside_steps(self, offset: int, out: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Fill and return `out`, on another thread than the steps', neither waiting for a step nor delaying one."""

    def write_beside_steps(self, offset: int, data: NDArray[np.uint8]) -> None:
        """Write `data` in the same way. It has arrived when the call returns."""

    def free(self) -> None:
        """Give the memory back to the system, not to a cache."""


class Released(Exception):
    """The memory that a move was about to read or write has been released since the move was planned."""


@dataclass(frozen=True)
class Shortfall:
    """Says that something does not fit: the device, its whole budget, and the bytes it would hold, by category."""

    device: str
    items: Mapping[Item, int]  # Everything that the device would have had to hold, not only the new part.
    available_bytes: int

    @property
    def needed_bytes(self) -> int:
        return sum(self.items.values())

    def __str__(self) -> str:
        terms = " + ".join(f"{item} {format_bytes(nbytes)}" for item, nbytes in self.items.items() if nbytes)
        needed, available = format_bytes(self.needed_bytes), format_bytes(self.available_bytes)
        return f"{needed} on {self.device} ({terms}), but the budget is {available}"


@dataclass(eq=False)
class Lease:
    """A grant of bytes from a ledger. It has no buffer until `Ledger.allocate` gives it one."""

    item: Item
    nbytes: int  # Rounded up to the device's allocation granularity.
    _buffer: Buffer | None = None

    @property
    def is_allocated(self) -> bool:
        return self._buffer is not None

    @property
    def buffer(self) -> Buffer:
        assert self._buffer is not None, f"a {self.item} lease was used before allocation, or after its return"
        return self._buffer


class Ledger:
    """Tracks the leases on one device, and never grants more bytes in total than the budget."""

    def __init__(self, device: str, budget_bytes: int, granule_bytes: int) -> None:
        self.device = device
        self.budget_bytes = budget_bytes
        self.granule_bytes = granule_bytes
        self.items: Counter[Item] = Counter()
        self.peak_bytes = 0  # Without the expert cache, which takes whatever is spare.
        # Set by the expert cache. It releases this many bytes of it, or all that it has.
        self.reclaim: Callable[[int], None] | None = None
        self.whole = self  # The device's own ledger. It differs only in an `Account`, as do the next two.
        self.withheld_bytes = 0  # What other models need for their running requests.
        self.promised_bytes = 0  # The part of that which they have yet to lease.
        self.accounts: list[Ledger] = []  # In a device's own ledger, if several models share it.
        self.changes = 0  # Counts allocations and frees, so that cached addresses can be recognised as stale.
        # A move holds it while it copies one piece. Whoever frees or relocates memory must hold it too.
        self.lock = threading.RLock()
        self._leases: set[Lease] = set()
        self._unallocated: dict[Lease, None] = {}  # In the order granted.

    @property
    def leased_bytes(self) -> int:
        return self.items.total()

    @property
    def free_bytes(self) -> int:
        return self.budget_bytes - self.leased_bytes

    @property
    def others_bytes(self) -> int:
        """The bytes that other models have leased on the device, or have been promised."""
        return 0

    @property
    def all_allocated(self) -> bool:
        return not self._unallocated

    def charge(self, nbytes: int) -> int:
        """Return the bytes that an allocation of `nbytes` really uses, after rounding to the device's granularity."""
        return round_up(nbytes, self.granule_bytes)

    def shortfall(self, items: Mapping[Item, int]) -> Shortfall | None:
        """Return a Shortfall if `items` exceed the whole budget, or else None. Current leases are ignored."""
        return Shortfall(self.device, items, self.budget_bytes) if sum(items.values()) > self.budget_bytes else None

    def reserve(self, item: Item, sizes: Sequence[int]) -> list[Lease] | Shortfall:
        """Grant one lease for each size, or, if they do not all fit, grant none and return the Shortfall.

        Room is first taken back from the expert cache, if need be.
        """
        leases = [Lease(item, self.charge(nbytes)) for nbytes in sizes]
        if self.reclaim:
            self.reclaim(sum(lease.nbytes for lease in leases) - self.free_bytes)
        total = self.items[item] + sum(lease.nbytes for lease in leases)
        if shortfall := self.shortfall({**self.items, item: total}):
            return shortfall
        self.items[item] = total
        self.peak_bytes = max(self.peak_bytes, self.leased_bytes - self.items[Item.EXPERT_CACHE])
        self._leases.update(leases)
        self._unallocated.update(dict.fromkeys(leases))
        return leases

    def take(self, item: Item, sizes: Sequence[int]) -> list[Lease]:
        """Grant leases that the caller has already checked will fit.

        A shortfall is a bug, and raises AssertionError.
        """
        granted = self.reserve(item, sizes)
        if isinstance(granted, Shortfall):
            raise AssertionError(f"{item} was not admitted: it needs {granted}")
        return granted

    def take_for_move(self, item: Item, sizes: Sequence[int]) -> list[Lease]:
        """Grant leases as `take` does, but leave them to `allocate_for_move`, so that no step waits for the memory."""
        leases = self.take(item, sizes)
        for lease in leases:
            del self._unallocated[lease]
        return leases

    def allocate_for_move(self, allocate: Callable[[Lease], Buffer], lease: Lease) -> None:
        """Allocate a lease from `take_for_move`, on any thread. Raises Released if it has been returned meanwhile."""
        with self.lock:
            if lease not in self._leases:
                raise Released
            lease._buffer = allocate(lease)

    def allocate(self, allocate: Callable[[Lease], Buffer], only: Container[Lease] | None = None) -> None:
        """Call `allocate` to get a buffer for each lease that has none yet, or for those of them that are in `only`.

        After a MemoryError, the remaining leases stay granted but unallocated.
        """
        for lease in [each for each in self._unallocated if only is None or each in only]:
            lease._buffer = allocate(lease)
            del self._unallocated[lease]
            self.changes += 1

    def release(self, lease: Lease) -> None:
        """Return a lease's bytes to the budget, and free its buffer if it has one."""
        with self.lock:
            self._leases.remove(lease)  # Raises if the lease is released twice.
            self._unallocated.pop(lease, None)
            self.items[lease.item] -= lease.nbytes
            if lease._buffer is not None:
                lease._buffer.free()
                lease._buffer = None
                self.changes += 1
