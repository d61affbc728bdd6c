"""Wraps CuPy's calls to one card.

No other module of the engine imports CuPy. Only its raw calls are used, and not its arrays or its memory pool.
"""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, NoReturn

import cupy
import numpy as np
from numpy.typing import NDArray

from engine.errors import DeviceLost, StartupError
from engine.memory.host import Capacity

OUT_OF_MEMORY_STATUS = 2  # The runtime API and the driver API use the same code.
PEER_ALREADY_ENABLED_STATUS = 704
CUDA_ERRORS = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)

Handle = Any  # A CuPy event, kernel or graph. Callers only pass it back to the Card.


def card_count() -> int:
    """Return the number of CUDA cards. Raises DeviceLost with the driver's reason if there is no driver or no card."""
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except CUDA_ERRORS as error:
        raise DeviceLost(str(error)) from error


def describe(ordinal: int) -> tuple[str, int]:
    """Return a card's name and compute capability, such as 86, without taking any of its memory.

    Raises DeviceLost with the driver's reason if the card does not answer.
    """
    try:
        properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
    except CUDA_ERRORS as error:
        raise DeviceLost(str(error)) from error
    return properties["name"].decode(), 10 * properties["major"] + properties["minor"]


def _refuse_allocation(nbytes: int) -> NoReturn:
    raise AssertionError(f"{nbytes} bytes of device memory were asked for outside the ledger")


class Pinned(NamedTuple):
    """Page-locked host memory, which the card can copy from asynchronously or read in place."""

    address: int
    bytes: NDArray[np.uint8]
    view: memoryview  # The same, for a step's small copies, where NumPy's calls would cost more than the copying.


class _Calling:
    """A context manager for every call to CuPy. It takes a lock, selects the card and translates CUDA's errors.

    Running out of memory raises MemoryError. Any other CUDA error raises DeviceLost, as does every call after it.

    A graph capture holds the lock from beginning to end, because another thread's wait or free would invalidate the
    capture, and its copy would become part of the graph. This is a class because a step enters it several times, and
    `contextmanager` is slower.
    """

    def __init__(self, ordinal: int, failures: list[str]) -> None:
        """`failures` gets the error that ruins the card. All of a card's instances share it."""
        self._device = cupy.cuda.Device(ordinal)
        self._lock = threading.RLock()
        self.capturing_thread: int | None = None
        self._failures = failures

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            assert self.capturing_thread is None, "a capture may only launch kernels"
            if self._failures:
                raise DeviceLost(self._failures[0])
            self._device.use()  # CUDA keeps a current device for each thread, and calls come from several threads.
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, CUDA_ERRORS):
                self._fail(error)
        finally:
            self._lock.release()

    def _fail(self, error: Any) -> NoReturn:
        if error.status == OUT_OF_MEMORY_STATUS:
            raise MemoryError(f"the driver has no memory to give: {error}") from error
        self._failures.append(str(error))  # Most errors leave the context unusable, and only a new process recovers.
        raise DeviceLost(str(error)) from error


class Card:
    """One CUDA card, with the memory, copies, kernels and graphs on it.

    All work is queued in order on one stream, except for `copy_beside_steps` and `fetch`, which each have their own.
    Any thread may call, and a call may raise MemoryError or DeviceLost.

    Creating a Card disables CuPy's own allocator for the whole process, so that no memory escapes the ledger.
    """

    def __init__(self, ordinal: int) -> None:
        cupy.cuda.set_allocator(_refuse_allocation)
        self.ordinal = ordinal
        self._failures: list[str] = []
        # The second stream has its own lock, because the first's is held for as long as a step is waited for.
        self._calling, self._calling_beside = _Calling(ordinal, self._failures), _Calling(ordinal, self._failures)
        # CuPy frees memory when its object is dropped. Keeping the objects here means that only `free` frees it.
        self._allocations: dict[int, Handle] = {}
        self._queued_count = self._finished_count = 0  # Of the copies, kernels and graphs on the first stream.
        self._has_unwatched_work = False  # Whether any that is unfinished was left running.
        with self._calling:
            self.name, self.compute_capability = describe(ordinal)
            self._stream, self._second_stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
            self._fetch_stream = cupy.cuda.Stream(non_blocking=True)

    @property
    def is_lost(self) -> bool:
        return bool(self._failures)

    def capacity(self) -> Capacity:
        with self._calling:
            free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
        return Capacity(total_bytes, free_bytes)

    def versions(self) -> tuple[int, ...]:
        """Return the driver's version, followed by the major and minor version of NVRTC."""
        with self._calling:
            return cupy.cuda.runtime.driverGetVersion(), *cupy.cuda.nvrtc.getVersion()

    def allocate(self, nbytes: int) -> int:
        """Allocate device memory and return its address. The memory stays allocated until `free` is called."""
        with self._calling:
            memory = cupy.cuda.Memory(nbytes)
        self._allocations[memory.ptr] = memory
        return int(memory.ptr)

    def pin(self, nbytes: int) -> Pinned:
        """Allocate pinned host memory, which stays allocated until `free` is called."""
        with self._calling:
            memory = cupy.cuda.PinnedMemory(nbytes)
        self._allocations[memory.ptr] = memory
        values = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(memory.ptr))
        return Pinned(memory.ptr, values, values.data)

    def register(self, address: int, nbytes: int) -> bool:
        """Pin existing host memory until `unregister`, and return whether that worked. WSL often refuses."""
        with self._calling:
            try:
                cupy.cuda.runtime.hostRegister(address, nbytes, 0)
            except CUDA_ERRORS:  # A refusal does no harm, and the next call reports any fatal error.
                return False
        return True

    def unregister(self, address: int) -> None:
        """Wait for any `fetch`, and unpin the memory at `address`. After the card has failed this does nothing."""
        with suppress(DeviceLost), self._calling:
            self._fetch_stream.synchronize()
            cupy.cuda.runtime.hostUnregister(address)

    def free(self, address: int) -> None:
        """Wait for queued work, and then return the allocation at `address` to the driver.

        After the card has failed this does nothing, because freeing would fail too and CuPy would print the error.
        """
        with suppress(DeviceLost), self._calling:
            self.wait()  # Queued work may still use the memory.
            self._fetch_stream.synchronize()
            del self._allocations[address]

    def copy(self, target_address: int, source_address: int, nbytes: int) -> None:
        """Queue an asynchronous copy. Each address may be in device memory or in pinned host memory."""
        runtime = cupy.cuda.runtime
        with self._calling:
            self._queued_count += 1
            runtime.memcpyAsync(target_address, source_address, nbytes, runtime.memcpyDefault, self._stream.ptr)

    def fetch(self, target_address: int, source_address: int, nbytes: int) -> Handle:
        """Queue a copy from pinned memory that runs beside the kernels, and return an event after it, for `wait`."""
        runtime, stream = cupy.cuda.runtime, self._fetch_stream
        with self._calling:
            runtime.memcpyAsync(target_address, source_address, nbytes, runtime.memcpyDefault, stream.ptr)
            event = cupy.cuda.Event(disable_timing=True)
            event.record(stream)
        return event

    def enable_peer(self, peer: "Card") -> bool:
        """Let this card read another's memory directly, and return whether it can. Most GeForce cards cannot."""
        runtime = cupy.cuda.runtime
        with self._calling:
            try:
                if not runtime.deviceCanAccessPeer(self.ordinal, peer.ordinal):
                    return False
                runtime.deviceEnablePeerAccess(peer.ordinal)
            except CUDA_ERRORS as error:  # A refusal does no harm, and the next call reports any fatal error.
                return bool(error.status == PEER_ALREADY_ENABLED_STATUS)
        return True

    def copy_from_peer(self, target_address: int, peer: "Card", source_address: int, nbytes: int) -> None:
        """Queue a copy from the memory of `peer`. It does not wait for the work that is queued there."""
        with self._calling:
            self._queued_count += 1
            cupy.cuda.runtime.memcpyPeerAsync(
                target_address, self.ordinal, source_address, peer.ordinal, nbytes, self._stream.ptr
            )

    def copy_beside_steps(self, target_address: int, source_address: int, nbytes: int, after: Handle) -> None:
        """Copy on the second stream and wait for it, while kernels may run on the first.

        Of the first stream's work, it waits only for what precedes the event `after`, if one is given.
        """
        runtime, stream = cupy.cuda.runtime, self._second_stream
        with self._calling_beside:
            if after is not None:
                self._synchronize(after)
            runtime.memcpyAsync(target_address, source_address, nbytes, runtime.memcpyDefault, stream.ptr)
            stream.synchronize()

    def mark(self) -> Handle:
        """Record an event after the work that is queued so far, and return it for use with `wait`."""
        with self._calling:
            event = cupy.cuda.Event(disable_timing=True)
            event.record(self._stream)
        return event

    def leave_running(self) -> Handle:
        """Return an event after the queued work, whose owner will not wait for it and so cannot be told if it fails.

        Until that work has been waited for, a wait that fails even for lack of memory loses the card.
        """
        with self._calling:
            self._has_unwatched_work = True
            return self.mark()

    def wait(self, mark: Handle = None) -> None:
        """Block until the work before the event `mark` has finished or, without a mark, until all queued work has."""
        with self._calling:
            self._synchronize(mark or self._stream)
            if mark is None:
                self._finished_count, self._has_unwatched_work = self._queued_count, False

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for the work queued so far. It makes no call if `wait` has seen that end."""
        count = self._queued_count
        return lambda: self.wait() if self._finished_count < count else None

    def _synchronize(self, stream_or_event: Handle) -> None:
        try:
            stream_or_event.synchronize()
        except CUDA_ERRORS as error:
            if not self._has_unwatched_work:
                raise
            self._failures.append(str(error))
            raise DeviceLost(str(error)) from error

    def compile(self, source: str, options: Sequence[str], shared_bytes: Mapping[str, int]) -> dict[str, Handle]:
        """Compile `source`, and return the kernels that `shared_bytes` names.

        `shared_bytes` maps each kernel's name to the dynamic shared memory that it may use. CuPy caches the compiled
        code on disk. Raises StartupError if the code cannot be compiled.
        """
        with self._calling:
            try:
                module = cupy.RawModule(code=source, options=tuple(options), name_expressions=list(shared_bytes))
                kernels = {name: module.get_function(name) for name in shared_bytes}
            except CUDA_ERRORS:
                raise
            except Exception as error:  # CuPy has a different class for each missing part of the toolchain.
                reason = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
                fix = "Parkade's cuda12 or cuda13 extra installs NVRTC and its headers"
                raise StartupError(f"the CUDA kernels could not be compiled ({reason}); {fix}") from error
            for name, nbytes in shared_bytes.items():
                if nbytes:
                    kernels[name].max_dynamic_shared_size_bytes = nbytes
        return kernels

    def launch(
        self, kernel: Handle, grid: tuple[int, ...], threads: int, arguments: tuple[object, ...], shared_bytes: int
    ) -> None:
        """Queue a kernel on the stream or, if this thread is capturing a graph, add it to the graph."""
        is_captured = self._calling.capturing_thread == threading.get_ident()
        with nullcontext() if is_captured else self._calling, self._stream:
            self._queued_count += not is_captured
            kernel(grid, (threads,), arguments, shared_mem=shared_bytes)

    def capture(self, launch_all: Callable[[], None]) -> Handle:
        """Call `launch_all`, and return a CUDA graph of the kernels that it launches. The kernels do not run yet.

        `launch_all` may call only `launch`. Other threads' calls to the card block until the capture ends.
        """
        with self._calling, self._calling_beside:
            self._stream.begin_capture()
            try:
                self._calling.capturing_thread = threading.get_ident()
                launch_all()
            except BaseException:
                # A failed launch invalidates the capture, so ending it fails too. Only the first error says whether
                # memory was short or the card is lost.
                with suppress(*CUDA_ERRORS):
                    self._stream.end_capture()
                raise
            finally:
                self._calling.capturing_thread = None
            return self._stream.end_capture()

    def replay(self, graph: Handle) -> None:
        """Queue a captured graph on the stream, without waiting for it."""
        with self._calling:
            self._queued_count += 1
            graph.launch(self._stream)

    def time_s(self, graph: Handle) -> float:
        """Replay a graph and return the seconds that it took on the card, not counting work that was queued earlier."""
        with self._calling:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record(self._stream)
            graph.launch(self._stream)
            end.record(self._stream)
            end.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3
