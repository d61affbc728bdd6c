"""All that changes from one replay of a graph to the next, packed as the Step of kernels/step.cuh."""

import struct

import numpy as np

from engine.backends.cuda.driver import Card
from engine.backends.cuda.footprint import INPUT_BYTES
from engine.backends.device import Bindings
from engine.programs.batch import ADJUSTMENT, DRAW, ROW, Batch
from engine.units import round_up

STEP = struct.Struct("7Q4i")


class Inputs:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._pinned = card.pin(INPUT_BYTES)

    def send(self, bindings: Bindings, batch: Batch) -> None:
        """Queue one copy, which puts the Step at the start of its lease. The previous step must have landed.

        What does not fit the lease (the masks of a wide tree, say) is read by the kernels from pinned memory.
        """
        assert bindings.inputs is not None
        leases = bindings.addresses()
        sections = (
            np.array(batch.rows, ROW),
            batch.packed_runs(),
            np.array(batch.visits, np.int32),
            np.array(batch.draws, DRAW),
            np.array([page.address for page in batch.pages], np.uint64),
            np.array(batch.adjustments, ADJUSTMENT),
            np.array(batch.masks, np.uint32),
        )
        packed, spans = bytearray(STEP.size) + leases.tobytes(), []
        copied_bytes = len(packed)
        for section in sections:
            start = round_up(len(packed), 16)
            packed += bytes(start - len(packed)) + section.tobytes()
            spans.append((start, len(packed)))
            if len(packed) <= INPUT_BYTES:
                copied_bytes = len(packed)
        if len(packed) > self._pinned.bytes.size:
            self._pinned = self._card.pin(2 * len(packed))

        on_card, on_host = bindings.inputs.address, self._pinned.address
        addresses = [(on_card if end <= copied_bytes else on_host) + start for start, end in spans]
        STEP.pack_into(packed, 0, *addresses, len(batch.rows), len(batch.runs), len(batch.draws), 0)
        self._pinned.bytes[: len(packed)] = np.frombuffer(packed, np.uint8)
        self._card.copy(on_card, on_host, copied_bytes)
