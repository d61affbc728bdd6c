"""A card's memory, and the two pinned buffers through which everything reaches it."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine.backends.cuda.driver import Card, Handle, Pinned
from engine.errors import DeviceLost
from engine.memory.ledger import Item, Lease
from engine.units import MIB, format_bytes

STAGING_BYTES = 16 * MIB  # Holds a panel of f32 weights with 131,072 columns.


class Staging:
    """While the card copies from one buffer, the processor fills the other."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._turns: deque[tuple[Pinned, Handle]] = deque((card.pin(STAGING_BYTES), card.mark()) for _ in range(2))

    def send(self, address: int, nbytes: int, fill: Callable[[NDArray[np.uint8]], object]) -> None:
        """Have `fill` write the bytes, and queue their copy."""
        assert nbytes <= STAGING_BYTES
        pinned, last_use = self._turns[0]
        self.card.wait(last_use)
        fill(pinned.bytes[:nbytes])
        self.card.copy(address, pinned.address, nbytes)
        self._turns[0] = (pinned, self.card.mark())
        self._turns.rotate()

    def fetch(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        """The bytes are valid until the next call."""
        pinned, _ = self._turns[0]  # The queue's order keeps this behind any copy from it.
        self.card.copy(pinned.address, address, nbytes)
        self.card.wait()
        return pinned.bytes[:nbytes]


class CardBuffer:
    """An allocation of its own, outside CuPy's pool, so that freeing it gives the memory back to the driver."""

    def __init__(self, staging: Staging, lease: Lease) -> None:
        self._staging, self._card = staging, staging.card
        self._memory, self.address = None, 0
        if lease.item is Item.GRAPHS:  # The driver allocates these itself. The lease only keeps the room.
            return
        # Some drivers spill to the host rather than fail, so an allocation that succeeds proves nothing. Ask first.
        if (free_bytes := self._card.capacity().free_bytes) < lease.nbytes:
            raise MemoryError(f"{format_bytes(lease.nbytes)} were needed, and {format_bytes(free_bytes)} are free")
        self._memory, self.address = self._card.allocate(lease.nbytes)

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        if 0 < nbytes <= STAGING_BYTES:
            return self._staging.fetch(self.address + offset, nbytes).copy()
        result = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, STAGING_BYTES):
            part = result[start : start + STAGING_BYTES]
            part[:] = self._staging.fetch(self.address + offset + start, part.size)
        return result

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        for start in range(0, data.size, STAGING_BYTES):
            part = data[start : start + STAGING_BYTES]
            self._staging.send(self.address + offset + start, part.size, partial(np.copyto, src=part))

    # Leases must return even from a card that is lost. The next step reports the loss.

    def copy_from(self, offset: int, source: Self, source_offset: int, nbytes: int) -> None:
        with suppress(DeviceLost):
            self._card.copy(self.address + offset, source.address + source_offset, nbytes)

    def free(self) -> None:
        self._card.retire(self._memory)
        self._memory = None
