"""Gives the kernels everything that changes between replays of a graph, packed as the Step of kernels/step.cuh."""

import struct
from collections.abc import Callable

from engine.backends.batch import Batch
from engine.backends.cuda.driver import Card
from engine.backends.cuda.footprint import INPUT_BYTES
from engine.backends.device import Bindings

STEP = struct.Struct("9Q4i")
ALIGNMENT_BYTES = 16


class Inputs:
    """Sends each step's batch and lease addresses to a card, through two pinned buffers that take turns.

    So a batch can be packed while the program before it still runs. What does not fit the card's 2 MiB input buffer
    stays in pinned memory, and the kernels read it there.
    """

    def __init__(self, card: Card) -> None:
        self._card = card
        self._pinned, self._other = card.pin(INPUT_BYTES), card.pin(INPUT_BYTES)
        self._wait_for_other: Callable[[], None] = lambda: None  # For the work that may read that buffer.

    def send(self, bindings: Bindings, batch: Batch) -> None:
        """Pack the batch and the lease addresses as the kernels' Step struct, and queue its copy to `bindings.inputs`.

        The batch's arrays that do not fit there, such as the token masks of a wide draft tree, stay in pinned memory,
        and the kernels read them in place. This waits only if the batch before the last may still be in use.
        """
        assert bindings.inputs is not None
        self._wait_for_other()
        self._pinned, self._other, self._wait_for_other = self._other, self._pinned, self._card.fence()
        leases, sections = bindings.addresses, batch.packed()
        max_bytes = STEP.size + len(leases) + sum(map(len, sections)) + ALIGNMENT_BYTES * len(sections)
        if max_bytes > len(self._pinned.view):
            outgrown, self._pinned = self._pinned, self._card.pin(2 * max_bytes)
            self._card.free(outgrown.address)

        packed, on_card, on_host = self._pinned.view, bindings.inputs.address, self._pinned.address
        end = copied_bytes = STEP.size + len(leases)
        packed[STEP.size : end], addresses = leases, []
        for section in sections:
            start = end + -end % ALIGNMENT_BYTES
            end = start + len(section)
            if section:
                packed[start:end] = section
            if end <= INPUT_BYTES:
                copied_bytes = end
            addresses.append((on_card if end <= INPUT_BYTES else on_host) + start)
        counts = len(batch.rows), len(batch.runs), len(batch.sampling_rows), batch.table_pages
        STEP.pack_into(packed, 0, *addresses, *counts)
        self._card.copy(on_card, on_host, copied_bytes)
