"""Streams, events and graphs. Queued work runs only when something waits for it, and only as far as it must."""

import threading
import weakref
from collections import deque
from functools import partial

from testkit.emulator import machine
from testkit.emulator.errors import ILLEGAL_ADDRESS, CUDARuntimeError, require
from testkit.emulator.kernels import order_code
from testkit.emulator.machine import GRAPH_BYTES_PER_LAUNCH

_streams = weakref.WeakValueDictionary()


def stream_at(pointer):
    require(pointer in _streams, "work was put on the default stream, or on one that is gone")
    return _streams[pointer]


def current_stream():
    entered = _entered_streams()
    return stream_at(entered[-1].ptr if entered else 0)


def _entered_streams():
    return vars(machine.current.thread).setdefault("streams", [])


class Stream:
    def __init__(self, *, non_blocking=False):
        self._card = machine.current.enter()
        self._queue, self._queued_count, self._done_count = deque(), 0, 0
        self._draining = threading.Lock()
        self._captured = None
        self.ptr = id(self)
        _streams[self.ptr] = self

    def __enter__(self):
        machine.current.enter(self._card)
        _entered_streams().append(self)
        return self

    def __exit__(self, *args):
        _entered_streams().pop()

    def synchronize(self):
        self._card.machine.counts.waits += 1
        self._run_until(self._queued_count)

    def begin_capture(self):
        machine.current.enter(self._card).forbid_capture("beginning a capture")
        self._captured = []
        self._card.captures.add(self)

    def end_capture(self):
        require(self._captured is not None, "no capture has begun")
        launches, self._captured = self._captured, None
        self._card.captures.remove(self)
        return Graph(machine.current.enter(self._card), launches)

    def _enqueue(self, work):
        machine.current.enter(self._card)
        self._queue.append(work)
        self._queued_count += 1

    def _launch(self, run):
        if self._captured is None:
            self._enqueue_kernels([run])
            self._card.machine.counts.launches += 1
        else:
            self._captured.append(run)

    def _enqueue_kernels(self, runs):
        owner = self._card.machine
        self._enqueue(partial(_ruin, owner) if owner.faults.strikes("launch") else partial(_run_all, owner, runs))

    def _run_until(self, count):
        machine.current.enter(self._card).forbid_capture("synchronising")
        with self._draining:
            while self._done_count < count:
                self._done_count += 1
                self._queue.popleft()()


class Event:
    def __init__(self, *, disable_timing=False):
        self._card = machine.current.enter()
        self._stream, self._position = None, 0
        self._has_timing, self._reached_ms = not disable_timing, None

    def record(self, stream=None):
        machine.current.enter(self._card).forbid_capture("recording an event")
        self._stream = stream or current_stream()
        machine.current.enter(self._stream._card)
        if self._has_timing:
            self._stream._enqueue(lambda: setattr(self, "_reached_ms", self._card.machine.clock_ms))
        self._position = self._stream._queued_count

    def synchronize(self):
        require(self._stream, "the event was never recorded, so waiting for it waits for nothing")
        self._card.machine.counts.waits += self._stream._done_count < self._position
        self._stream._run_until(self._position)


def get_elapsed_time(start_event, end_event):
    times_ms = start_event._reached_ms, end_event._reached_ms
    require(None not in times_ms, "an event has no timing, or the card has not reached it")
    return times_ms[1] - times_ms[0]


class Graph:
    def __init__(self, card, launches):
        self._card, self._launches = card, launches
        nbytes = len(launches) * GRAPH_BYTES_PER_LAUNCH
        card.charge(nbytes)
        card.machine.counts.captures += 1
        card.machine.counts.live_graphs += 1
        weakref.finalize(self, _free_graph, card, nbytes).atexit = False

    def launch(self, stream=None):
        machine.current.enter(self._card).forbid_capture("replaying a graph")
        (stream or current_stream())._enqueue_kernels(self._launches)
        self._card.machine.counts.replays += 1


def _run_all(owner, runs):
    for run in runs:
        if not owner.skips_kernels:
            owner.run_kernel(run, order_code(owner.order))
        owner.clock_ms += owner.duration_ms(run.kernel_name)


def _ruin(owner):
    owner.ruined = True
    raise CUDARuntimeError(ILLEGAL_ADDRESS)


def _free_graph(card, nbytes):
    card.machine.forbid_ruin()
    card.used_bytes -= nbytes
    card.machine.counts.live_graphs -= 1
