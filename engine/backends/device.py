"""Defines the interface that the engine uses to run programs on a device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import Batch
from engine.memory.footprint import Footprint
from engine.memory.host import Capacity, HostBuffer, host_capacity
from engine.memory.ledger import Buffer, Lease, Ledger
from engine.programs.operands import Weight
from engine.programs.program import Program, Shape


@dataclass(frozen=True)
class Bindings:
    """The buffers that a program's operands lie in. They are valid until a lease is next allocated or released.

    Programs hold only offsets, so memory can move between steps.
    """

    scratch: Buffer
    weights: Mapping[int, Buffer]  # By weight group. Groups on another device are missing.
    inputs: Buffer | None = None  # Where the batch is copied to, on a device that cannot read the host's memory.
    # By weight group: the address of a copy of the host's experts, in a staging buffer or a card's cache, or else 0.
    expert_copies: NDArray[np.uint64] | None = None

    @cached_property
    def addresses(self) -> bytes:
        """The uint64 table in which kernels look up buffers: the scratch's address, and then each weight group's.

        A group that is neither on this device nor in `expert_copies` has 0, or is past the end.
        """
        copies = np.zeros(max(self.weights, default=-1) + 1) if self.expert_copies is None else self.expert_copies
        table = np.empty(1 + len(copies), np.uint64)
        table[0], table[1:] = self.scratch.address, copies
        for index, buffer in self.weights.items():
            table[1 + index] = buffer.address
        return table.tobytes()


class Device(Protocol):
    """A backend that allocates memory, holds weights and runs programs.

    Work happens in the order of the calls, but a card only queues it. Reading or freeing a buffer waits for all that is
    queued. Any call may raise DeviceLost.
    """

    @property
    def description(self) -> str:
        """A short description of the device, for the log."""

    @property
    def numerics(self) -> str:
        """Names all about the device that can change the bits of a result, such as its instruction set."""

    @property
    def footprint(self) -> Footprint: ...

    @property
    def loading_threads(self) -> int:
        """How many threads may upload different weights at once."""

    def warm_up(self, programs: Iterable[Program]) -> None:
        """Allocate now whatever the device itself needs to run such programs, such as compiled kernels."""

    def check_kernels(self, programs: Iterable[Program], ledger: Ledger) -> None:
        """Test the kernels that these programs use, and replace any that gives a wrong result with a plainer one.

        The check leases its memory from `ledger`, and looks only at the programs' operations and shapes. Afterwards, no
        kernel that it did not cover may run. Raises StartupError if a wrong kernel has no replacement, or if the ledger
        has no room for the check.
        """

    def tune(self, programs: Callable[[Shape], Sequence[Program]], lend: Callable[[Shape], Bindings | None]) -> None:
        """Choose the fastest of the kernel variants, which all give identical results.

        `programs` gives the programs to time at a shape. `lend` leases scratch for a shape, or returns None if that
        does not fit. The lease lasts until its next call, and timing overwrites its contents.
        """

    def capacity(self) -> Capacity:
        """Measure the device's total memory, and how much of it is free now."""

    def allocate(self, lease: Lease) -> Buffer:
        """Allocate the memory for a lease. If too little is free, allocate nothing and raise MemoryError."""

    def upload(self, weight: Weight, slices: Iterable[NDArray[np.uint8]], buffer: Buffer) -> None:
        """Copy a weight into `buffer`, at the weight's offset.

        Each slice is [rows, row bytes] in the file's layout. Every slice but the last is a multiple of PANEL_ROWS rows.
        """

    def copy_in(self, buffer: Buffer, source: Buffer, offset: int, nbytes: int) -> None:
        """Copy a range of `source`, which is on another device, to the same offset in `buffer`, which is on this one.

        `source` may be changed or freed as soon as this returns.
        """

    def pin(self, buffer: Buffer) -> bool:
        """Lock a buffer of the host's in memory until it is freed, for `fetch`. Return False if the system refuses."""

    def unpin(self, buffer: Buffer) -> None:
        """Undo `pin`, once any `fetch` has ended. A buffer that is not pinned is left as it is."""

    def fetch(self, buffer: Buffer, offset: int, source: Buffer, source_offset: int, nbytes: int) -> Callable[[], None]:
        """Start copying a range of the host's `source` into `buffer`, and return a function that waits for the copy.

        If `source` is pinned, programs may run meanwhile. None may use the target range until that wait has returned.
        """

    def run(self, program: Program, bindings: Bindings, batch: Batch) -> float | None:
        """Run a program on a batch, or queue it. The batch and the bindings are copied before this returns.

        This writes the scratch and the batch's KV slots. It also advances recurrent state, so it must not be repeated.
        If `program.resumes`, an earlier part of the same step has run on this device, which may reuse that call's batch
        and bindings instead of these. Return the seconds that the kernels took, or None if the caller should time this
        call and its own wait.
        """

    def wait(self) -> None:
        """Block until all queued work has completed."""

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], memoryview]:
        """Queue a copy of a range of `buffer` to the host, and return a function that waits for it and returns it.

        One wait serves all the copies queued by then. The buffer may be changed or freed as soon as this returns.
        """

    def leave_running(self) -> None:
        """Declare that the step ends without waiting for the queued programs.

        Moves of cached state will wait for them. If they fail, however they do, a later call raises DeviceLost, because
        by then what they wrote may be in the prefix cache.
        """

    def abandon(self) -> None:
        """Tell the device, from any thread, that no more results are wanted.

        This cannot be undone: the current `run` or `upload`, and any later one, may raise InterruptedError.
        """

    def close(self) -> None: ...


class HostDevice:
    """The base class of the devices that compute in host memory: the CPU and the oracle."""

    footprint = Footprint()
    loading_threads = 1  # How many threads may fault in new memory, or upload different weights, at once.

    def warm_up(self, programs: Iterable[Program]) -> None:
        """Do nothing, since a host device needs no memory of its own."""

    def check_kernels(self, programs: Iterable[Program], ledger: Ledger) -> None:
        """Do nothing, since the test suite already checks the kernels that run on the host."""

    def tune(self, programs: Callable[[Shape], Sequence[Program]], lend: Callable[[Shape], Bindings | None]) -> None:
        """Do nothing, since each operation has only one kernel."""

    def capacity(self) -> Capacity:
        return host_capacity()

    def allocate(self, lease: Lease) -> Buffer:
        return HostBuffer(lease, self.loading_threads)

    def copy_in(self, buffer: Buffer, source: Buffer, offset: int, nbytes: int) -> None:
        buffer.write(offset, source.read(offset, nbytes))

    def pin(self, buffer: Buffer) -> bool:
        return True

    def unpin(self, buffer: Buffer) -> None:
        """Do nothing, since `pin` does nothing."""

    def fetch(self, buffer: Buffer, offset: int, source: Buffer, source_offset: int, nbytes: int) -> Callable[[], None]:
        buffer.copy_from(offset, source, source_offset, nbytes)
        return lambda: None

    def wait(self) -> None:
        """Do nothing, since nothing is ever queued."""

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], memoryview]:
        assert isinstance(buffer, HostBuffer)
        buffer.read_into(offset, data := memoryview(bytearray(nbytes)))
        return lambda: data

    def leave_running(self) -> None:
        """Do nothing, since nothing is ever queued."""
