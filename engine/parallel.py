"""Shares work that lets go of the GIL among threads that last only as long as it does."""

from _thread import LockType
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Lock, Thread
from typing import TypeVar

Item = TypeVar("Item")


def for_each(work: Callable[[Item], object], items: Iterable[Item], threads: int) -> None:
    """The caller is one of the threads. A failure drops what has not begun, and is raised once the rest has ended."""
    left, failures, helpers = deque(items), list[BaseException](), list[tuple[LockType, Thread]]()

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

    def help_out(working: LockType) -> None:
        with working:
            take_part()

    try:
        with suppress(RuntimeError):  # The system will start no more, as when its memory is short.
            for _ in range(min(threads, len(left)) - 1):
                working = Lock()
                helpers.append((working, helper := Thread(target=help_out, args=[working])))
                helper.start()
        take_part()
    finally:
        while helpers:  # The caller may free what they write to, so not even a signal ends this wait.
            try:
                left.clear()
                working, helper = helpers[-1]
                with working:
                    helpers.pop()
                if helper.is_alive():
                    helper.join()
            except BaseException as error:
                failures.append(error)
    if failures:
        raise failures[0]
