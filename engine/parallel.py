"""Shares work that lets go of the GIL among threads that last only as long as it does."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Thread
from typing import TypeVar

Item = TypeVar("Item")


def for_each(work: Callable[[Item], object], items: Iterable[Item], threads: int) -> None:
    """The caller is one of the threads. A failure drops what has not begun, and is raised once the rest has ended."""
    left, failures, helpers = deque(items), list[BaseException](), []

    def take_part() -> None:
        while True:
            try:
                item = left.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                left.clear()
                failures.append(error)

    try:
        with suppress(RuntimeError):  # The system will start no more, as when its memory is short.
            for _ in range(min(threads, len(left)) - 1):
                helpers.append(Thread(target=take_part))
                helpers[-1].start()
        take_part()
    finally:
        left.clear()
        for helper in filter(Thread.is_alive, helpers):
            helper.join()  # The caller may free what they write to.
    if failures:
        raise failures[0]
