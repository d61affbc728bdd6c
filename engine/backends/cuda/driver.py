"""One card, through CuPy. No other module imports it, and only its raw calls are used: no arrays, and no pool."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import cupy
import numpy as np
from numpy.typing import NDArray

from engine.errors import DeviceLost, StartupError
from engine.memory.host import Capacity

OUT_OF_MEMORY_STATUS = 2  # In the runtime's codes and the driver's alike.
CUDA_ERRORS = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)

Handle = Any  # Something of CuPy's that is only ever handed back to the Card.


def card_count() -> int:
    """Raises DeviceLost with the driver's reason, if there is no driver or no card."""
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except CUDA_ERRORS as error:
        raise DeviceLost(str(error)) from error


def describe(ordinal: int) -> tuple[str, int]:
    """A card's name and compute capability, such as 86. It takes no memory to ask."""
    properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
    return properties["name"].decode(), 10 * properties["major"] + properties["minor"]


def _refuse_allocation(nbytes: int) -> NoReturn:
    raise AssertionError(f"{nbytes} bytes of device memory were asked for outside the ledger")


class Pinned:
    """Host memory that the card can copy from while the processor goes on, or read in place."""

    def __init__(self, nbytes: int) -> None:
        self._memory = cupy.cuda.PinnedMemory(nbytes)
        self.address: int = self._memory.ptr
        self.bytes: NDArray[np.uint8] = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.address))


class _Calling:
    """Surrounds every call to CuPy. It is no generator, because a step enters it several times."""

    def __init__(self, ordinal: int) -> None:
        self._device = cupy.cuda.Device(ordinal)
        self.lost: str | None = None

    def __enter__(self) -> None:
        if self.lost:
            raise DeviceLost(self.lost)
        try:
            self._device.use()  # The current device is a property of the thread, and calls come from several.
        except CUDA_ERRORS as error:
            self._fail(error)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CUDA_ERRORS):
            self._fail(error)

    def _fail(self, error: Any) -> NoReturn:
        if error.status == OUT_OF_MEMORY_STATUS:
            raise MemoryError(f"the driver has no memory to give: {error}") from error
        self.lost = str(error)  # Most errors poison the context for good, and a new process cures them all.
        raise DeviceLost(self.lost) from error


class Card:
    """Work is queued on one stream, in order. A call may raise MemoryError, or DeviceLost."""

    def __init__(self, ordinal: int) -> None:
        cupy.cuda.set_allocator(_refuse_allocation)
        self._calling = _Calling(ordinal)
        self._remains: list[Handle] = []
        with self._calling:
            self.name, self.compute_capability = describe(ordinal)
            self._stream = cupy.cuda.Stream(non_blocking=True)

    @property
    def is_lost(self) -> bool:
        return self._calling.lost is not None

    def capacity(self) -> Capacity:
        with self._calling:
            free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
        return Capacity(total_bytes, free_bytes)

    def versions(self) -> tuple[int, ...]:
        """Of the driver, and of the compiler."""
        with self._calling:
            return cupy.cuda.runtime.driverGetVersion(), *cupy.cuda.nvrtc.getVersion()

    def allocate(self, nbytes: int) -> tuple[Handle, int]:
        """The memory goes back to the driver when the handle is dropped. Also returns its address."""
        with self._calling:
            memory = cupy.cuda.Memory(nbytes)
        return memory, memory.ptr

    def retire(self, memory: Handle) -> None:
        """Call before dropping it. A lost card's is kept: freeing would fail, and CuPy would print the traceback."""
        try:
            self.wait()  # A queued copy may still read it.
        except DeviceLost:
            self._remains.append(memory)

    def pin(self, nbytes: int) -> Pinned:
        with self._calling:
            return Pinned(nbytes)

    def copy(self, target_address: int, source_address: int, nbytes: int) -> None:
        """Either address may be the card's, or pinned."""
        runtime = cupy.cuda.runtime
        with self._calling:
            runtime.memcpyAsync(target_address, source_address, nbytes, runtime.memcpyDefault, self._stream.ptr)

    def mark(self) -> Handle:
        """A point in the queue that can be waited for."""
        with self._calling:
            event = cupy.cuda.Event(disable_timing=True)
            event.record(self._stream)
        return event

    def wait(self, mark: Handle = None) -> None:
        """By default, for everything."""
        with self._calling:
            (mark or self._stream).synchronize()

    def compile(self, source: str, options: Sequence[str], shared_bytes: Mapping[str, int]) -> dict[str, Handle]:
        """The kernels that `shared_bytes` names, each allowed that much dynamic shared memory. CuPy caches on disk."""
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
        with self._calling, self._stream:
            kernel(grid, (threads,), arguments, shared_mem=shared_bytes)

    def capture(self, launch_all: Callable[[], None]) -> Handle:
        """A graph of what `launch_all` launches. None of it runs now."""
        with self._calling:
            self._stream.begin_capture()
            try:
                launch_all()
            finally:
                graph = self._stream.end_capture()
        return graph

    def replay(self, graph: Handle) -> None:
        with self._calling:
            graph.launch(self._stream)

    def time_s(self, graph: Handle) -> float:
        """Replay it and wait. The clock is the card's, and starts when earlier work has landed."""
        with self._calling:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record(self._stream)
            graph.launch(self._stream)
            end.record(self._stream)
            end.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3
