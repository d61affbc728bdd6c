"""Copies programs' results from a card to the host, behind the kernels that write them."""

from collections.abc import Callable

from engine.backends.cuda.driver import Card
from engine.units import MIB

RESULT_BYTES = 2 * MIB


class Results:
    """Queues copies into one pinned buffer, so that one wait for the card serves them all. It is for one thread."""

    def __init__(self, card: Card) -> None:
        self._card, self._pinned = card, card.pin(RESULT_BYTES)
        self._queued: list[tuple[memoryview, int]] = []  # Each result that is yet to be filled, and from where.
        self._used_bytes = 0
        self._wait_for_copies = card.fence()

    def queue(self, address: int, nbytes: int) -> Callable[[], memoryview]:
        """Queue a copy of at most RESULT_BYTES from `address`. Return a function that waits for it and returns it."""
        assert nbytes <= RESULT_BYTES
        if self._used_bytes + nbytes > RESULT_BYTES:
            self._collect()
        data, queued = memoryview(bytearray(nbytes)), self._queued
        self._card.copy(self._pinned.address + self._used_bytes, address, nbytes)
        queued.append((data, self._used_bytes))
        self._used_bytes, self._wait_for_copies = self._used_bytes + nbytes, self._card.fence()

        def result() -> memoryview:
            if queued is self._queued:
                self._collect()
            return data

        return result

    def _collect(self) -> None:
        self._wait_for_copies()
        for data, start in self._queued:
            data[:] = self._pinned.view[start : start + len(data)]
        self._queued, self._used_bytes = [], 0
