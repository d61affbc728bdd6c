"""Implements the Device interface on the CPU."""

import ctypes
import time
from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import Batch
from engine.backends.cpu import abi
from engine.backends.cpu.cores import usable_cores
from engine.backends.cpu.lowering import lower
from engine.backends.device import Bindings, HostDevice
from engine.errors import StartupError
from engine.memory.ledger import Buffer
from engine.programs.operands import Matrix, Weight
from engine.programs.program import Program

MAX_LOADING_THREADS = 4  # Each thread holds a slice of the file in memory, which no ledger counts.
# A busy server meets hundreds of shapes. Each program's records take 100 KiB or more, which no ledger counts either.
MAX_LOWERED_PROGRAMS = 32


@cache
def matches_cards() -> bool:
    """Whether this processor's kernels can give a card's bits for quantised experts. That takes FMA."""
    return abi.instruction_sets(abi.load_library())[0] != "portable"


class CpuDevice(HostDevice):
    """Runs programs with the C kernels on a pool of threads, by default with the fastest instruction set available."""

    def __init__(
        self,
        threads: int | None = None,
        instruction_set: str | None = None,
        library: ctypes.CDLL | None = None,
        *,
        beside_card: bool = False,
    ) -> None:
        """With `beside_card`, quantised experts add in a card's order. That gives its bits, and is 4% slower."""
        self._beside_card = beside_card
        self._library = library or abi.load_library()
        self._threads = threads or usable_cores()
        self.loading_threads = min(self._threads, MAX_LOADING_THREADS)
        available = abi.instruction_sets(self._library)
        instruction_set = instruction_set or available[0]
        if instruction_set not in available:
            raise StartupError(f"this processor cannot run the {instruction_set} kernels, only: {', '.join(available)}")
        self._pool = self._library.pool_open(self._library.kernels_for(instruction_set.encode()), self._threads)
        if not self._pool:
            raise StartupError(f"the system will not start {self._threads} threads: lower --threads")
        self._lowered = lru_cache(MAX_LOWERED_PROGRAMS)(lower)
        self.numerics = f"cpu {instruction_set}, {beside_card=}"
        self.description = f"cpu ({instruction_set}, {self._threads} threads)"

    def upload(self, weight: Weight, slices: Iterable[NDArray[np.uint8]], buffer: Buffer) -> None:
        if isinstance(weight, Matrix) and weight.type.has_grid:
            abi.fill_grid(self._library, weight.type)
        address = buffer.address + weight.offset
        for rows in map(np.ascontiguousarray, slices):
            if isinstance(weight, Matrix):
                self._library.interleave(weight.type.gguf_id, rows.ctypes.data, address, len(rows), weight.columns)
            else:
                ctypes.memmove(address, rows.ctypes.data, rows.size)
            address += rows.size

    def run(self, program: Program, bindings: Bindings, batch: Batch) -> float:
        assert len(batch.rows) <= program.shape.rows and len(batch.sampling_rows) <= program.shape.outputs
        if not program.resumes:
            counts = len(batch.rows), len(batch.runs), len(batch.sampling_rows), batch.table_pages, self._threads
            # The struct keeps alive the bytes that it points to.
            self._step = abi.Step(bindings.addresses, *batch.packed(), *counts, self._beside_card)
        records, started_s = self._lowered(program), time.monotonic()
        if not self._library.pool_run(self._pool, records, len(records), self._step):
            raise InterruptedError
        return time.monotonic() - started_s

    def abandon(self) -> None:
        if self._pool:
            self._library.pool_abandon(self._pool)

    def close(self) -> None:
        if self._pool:
            self._library.pool_close(self._pool)
            self._pool = None
