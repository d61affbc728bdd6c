"""Buffers in a card's memory, and the pinned host buffers that stage copies to and from them."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from queue import SimpleQueue
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine.backends.cuda.driver import Card, Handle, Pinned
from engine.errors import DeviceLost
from engine.files.model_file import SLICE_BYTES
from engine.memory.ledger import Item, Lease
from engine.memory.transfer import PIECE_BYTES
from engine.units import format_bytes

STAGING_BYTES = SLICE_BYTES  # This size lets a slice of a model file go to the card in one copy.


class Staging:
    """A pool of pinned host buffers through which data is copied to and from a card.

    There are two buffers for each uploading thread, so that the thread can fill one while the card copies from the
    other. A thread takes the buffer that has been in the pool longest, and owns it until its copy is queued.
    """

    def __init__(self, card: Card, threads: int) -> None:
        self.card = card
        # Each buffer is paired with an event that was recorded after the last copy from it.
        self._buffers = SimpleQueue[tuple[Pinned, Handle]]()
        for _ in range(2 * threads):
            self._buffers.put((card.pin(STAGING_BYTES), card.mark()))
        self.for_moves = card.pin(PIECE_BYTES)  # Moves take turns with it, since each holds the ledger's lock.
        # An event after the last copy within the card, or program that was left running. Moves must not overtake it.
        self.last_write: Handle = None

    def send(self, address: int, nbytes: int, fill: Callable[[memoryview], object]) -> None:
        """Call `fill` to write `nbytes` into a pinned buffer, and queue a copy of them to `address` on the card.

        This waits for a free buffer, but not for the copy. `nbytes` may be at most STAGING_BYTES.
        """
        assert nbytes <= STAGING_BYTES
        pinned, last_use = self._buffers.get()
        try:
            self.card.wait(last_use)
            fill(pinned.view[:nbytes])
            # If the copy is queued but recording its event fails, the next user must wait for the whole stream.
            last_use = None
            self.card.copy(address, pinned.address, nbytes)
            last_use = self.card.mark()
        finally:
            self._buffers.put((pinned, last_use))

    def fetch(self, address: int, target: NDArray[np.uint8]) -> None:
        """Fill `target`, of at most STAGING_BYTES, from `address` on the card, once all queued work has finished."""
        # No wait is needed here, because the stream runs this copy after any earlier one from the buffer.
        pinned, last_use = self._buffers.get()
        try:
            self.card.copy(pinned.address, address, target.size)
            self.card.wait()
            target[:] = pinned.bytes[: target.size]
        except BaseException:
            last_use = None
            raise
        finally:
            self._buffers.put((pinned, last_use))


def _fill(data: NDArray[np.uint8], target: memoryview) -> None:
    np.copyto(np.frombuffer(target, np.uint8), data)  # Unlike a memoryview's copy, this releases the GIL.


class CardBuffer:
    """The device memory for one lease. It bypasses CuPy's pool, so that freeing it returns it to the driver.

    `write` and `copy_from` only queue their copies. The lease for CUDA graphs gets no memory, and has address 0.
    """

    def __init__(self, staging: Staging, lease: Lease) -> None:
        self._staging, self._card = staging, staging.card
        self.address = 0
        # The driver allocates memory for graphs itself, so their lease only reserves room in the budget.
        if lease.item is Item.GRAPHS:
            return
        # Some drivers spill to host memory instead of failing, so check the free memory before allocating.
        if (free_bytes := self._card.capacity().free_bytes) < lease.nbytes:
            raise MemoryError(f"{format_bytes(lease.nbytes)} were needed, and {format_bytes(free_bytes)} are free")
        self.address = self._card.allocate(lease.nbytes)

    @property
    def card(self) -> Card:
        return self._card

    def part(self, offset: int) -> Self:
        """Return a view of this buffer that starts at `offset`. The view must not be freed."""
        part = copy(self)
        part.address += offset
        return part

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        result = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, STAGING_BYTES):
            self._staging.fetch(self.address + offset + start, result[start : start + STAGING_BYTES])
        return result

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        for start in range(0, data.size, STAGING_BYTES):
            part = data[start : start + STAGING_BYTES]
            self._staging.send(self.address + offset + start, part.size, partial(_fill, part))

    def read_beside_steps(self, offset: int, out: NDArray[np.uint8]) -> NDArray[np.uint8]:
        pinned = self._staging.for_moves
        assert out.size <= pinned.bytes.size
        self._card.copy_beside_steps(pinned.address, self.address + offset, out.size, self._staging.last_write)
        out[:] = pinned.bytes[: out.size]
        return out

    def write_beside_steps(self, offset: int, data: NDArray[np.uint8]) -> None:
        pinned = self._staging.for_moves
        pinned.bytes[: data.size] = data
        self._card.copy_beside_steps(self.address + offset, pinned.address, data.size, self._staging.last_write)

    # The next two methods ignore DeviceLost, because leases must be released even after the card has failed. The next
    # step reports the failure.

    def copy_from(self, offset: int, source: Self, source_offset: int, nbytes: int) -> None:
        with suppress(DeviceLost):
            self._card.copy(self.address + offset, source.address + source_offset, nbytes)
            self._staging.last_write = self._card.mark()

    def free(self) -> None:
        if self.address:
            self._card.free(self.address)
