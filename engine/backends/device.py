"""All that the engine asks of a device. Every call blocks until its work has landed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.memory.ledger import Buffer, Lease
from engine.programs.batch import Batch
from engine.programs.operands import Weight
from engine.programs.program import Program


class Bindings(NamedTuple):
    """Where a program's leases are for this one step. Programs hold no addresses, so memory can move between steps."""

    scratch: Buffer
    weights: Sequence[Buffer]


class Device(Protocol):
    @property
    def description(self) -> str:
        """For the log."""

    def allocate(self, lease: Lease) -> Buffer:
        """Raises MemoryError, and takes nothing, if another program holds the memory."""

    def upload(self, weight: Weight, slices: Iterable[NDArray[np.uint8]], buffer: Buffer) -> None:
        """Store a weight at its offset. A slice is [rows, row bytes] as in the file; all but the last, whole panels."""

    def run(self, program: Program, bindings: Bindings, batch: Batch) -> None:
        """Writes the scratch, and the batch's slots in its pages."""

    def close(self) -> None: ...
