"""A stand-in for CuPy whose card computes nothing, so that the time between two steps is all Parkade's host code.

Waiting for a replayed graph takes STEP_S, and the card's memory reads as zeros. Each gap between the end of that wait
and the next replay is appended, in seconds, to the file that IDLE_CARD_GAPS names. The figure leaves out the latency of
a real driver.
"""

import ctypes
import os
import time
from itertools import count
from types import SimpleNamespace
from typing import Self

from engine.backends.cuda.check.checker import Checker

STEP_S = 0.01
MEMORY_BYTES = 24 << 30
FIRST_ADDRESS = 1 << 62  # Above every host address, so that a copy can tell the two apart.

_addresses = count(FIRST_ADDRESS, MEMORY_BYTES)
_gaps = os.open(os.environ["IDLE_CARD_GAPS"], os.O_WRONLY | os.O_APPEND)


class CudaError(Exception):
    pass


class Inert:
    """Stands in for a device, an event, a module or a kernel, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None: ...

    def __call__(self, *_: object, **__: object) -> None: ...

    def get_function(self, name: str) -> Self:
        return self

    use = record = synchronize = __call__


class Memory:
    def __init__(self, nbytes: int) -> None:
        self.ptr = next(_addresses)


class PinnedMemory:
    def __init__(self, nbytes: int) -> None:
        self._bytes = ctypes.create_string_buffer(nbytes)
        self.ptr = ctypes.addressof(self._bytes)


class Stream(Inert):
    ptr = 0
    launched_s: float | None = None
    _completed_s = 0.0
    begin_capture = __enter__ = __exit__ = Inert.__call__

    def end_capture(self) -> "Graph":
        return Graph()

    def synchronize(self, *_: object, **__: object) -> None:
        if self.launched_s is not None:
            self.finish_graph(self.launched_s)

    def finish_graph(self, launched_s: float) -> None:
        os.write(_gaps, b"%.9f\n" % (launched_s - self._completed_s))
        time.sleep(STEP_S)
        self.launched_s, self._completed_s = None, time.perf_counter()


class Graph:
    def launch(self, stream: Stream) -> None:
        stream.launched_s = stream.launched_s or time.perf_counter()


def _copy(target: int, source: int, nbytes: int, kind: int, stream: int) -> None:
    if target < FIRST_ADDRESS:
        read_zeros(target, nbytes)


def read_zeros(target: int, nbytes: int) -> None:
    ctypes.memset(target, 0, nbytes)


# A card that computes nothing would fail the start-up check of its kernels. No verdict is written.
Checker.check = Inert.__call__  # type: ignore[assignment]

RawModule = Inert
cuda = SimpleNamespace(
    Device=Inert,
    Event=Inert,
    Memory=Memory,
    PinnedMemory=PinnedMemory,
    Stream=Stream,
    set_allocator=Inert(),
    get_elapsed_time=lambda start, end: 1000 * STEP_S,
    driver=SimpleNamespace(CUDADriverError=CudaError),
    nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
    runtime=SimpleNamespace(
        CUDARuntimeError=CudaError,
        driverGetVersion=lambda: 0,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda ordinal: {"name": b"idle card", "major": 8, "minor": 6},
        memGetInfo=lambda: (MEMORY_BYTES, MEMORY_BYTES),
        memcpyAsync=_copy,
        memcpyDefault=4,
    ),
)
