"""Passes calls from the step thread to the event loop, without delaying the next step."""

import asyncio
import ctypes
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

# Streaming a token takes the GIL for longer than launching a step does, so the next launch gets a head start.
HEAD_START_S = 0.0005


class LoopNotifier:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._wake_loop: Callable[[], object] | None = None
        self._is_wakeup_sent = False

    def post(self, call: Callable[[], object]) -> None:
        """Queue a call, from any thread. Calls are made on the event loop, in the order in which they were posted."""
        self._calls.append(call)
        if not self._is_wakeup_sent and self._wake_loop:
            self._is_wakeup_sent = True
            self._wake_loop()

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """Have the running event loop make the calls, and make the last ones at the end, when no thread may post."""
        try:
            with _timer(self._deliver) as self._wake_loop:
                self._deliver()
                yield
        finally:
            self._wake_loop = None
            self._deliver()

    def _deliver(self) -> None:
        self._is_wakeup_sent = False  # First, so that a call which this round misses sends a new wake-up.
        while self._calls:
            self._calls.popleft()()


@contextmanager
def _timer(call: Callable[[], None]) -> Iterator[Callable[[], object]]:
    """Yield a function with which any thread has the running event loop make `call` after `HEAD_START_S`.

    On Linux it sets a timerfd, which neither wakes a thread nor lets go of the GIL. Either would slow every step.
    """
    loop, libc = asyncio.get_running_loop(), ctypes.PyDLL(None)
    is_linux = sys.platform == "linux"
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC) if is_linux else -1
    if timer < 0:
        yield partial(loop.call_soon_threadsafe, loop.call_later, HEAD_START_S, call)
        return

    def on_expiry() -> None:
        with suppress(BlockingIOError):
            os.read(timer, 8)
        call()

    once = (ctypes.c_long * 4)(0, 0, 0, round(HEAD_START_S * 1e9))  # An itimerspec: no interval, and then the delay.
    loop.add_reader(timer, on_expiry)
    try:
        yield partial(libc.timerfd_settime, timer, 0, once, None)
    finally:
        loop.remove_reader(timer)
        os.close(timer)
