"""The latest events of the trace, numbered so that the page can ask for what it has not seen."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from api.logs import Record

KEPT_EVENTS = 1024


@dataclass(frozen=True)
class News:
    events: Sequence[Record]
    last: int  # The number of the latest event. If it has fallen, the server has restarted.
    unix_s: float  # The time now, by the clock that stamped the events.


class Journal:
    def __init__(self) -> None:
        self._events: deque[Record] = deque(maxlen=KEPT_EVENTS)
        self._last = 0

    def add(self, record: Record) -> None:
        self._last += 1
        self._events.append({**record, "number": self._last, "unix_s": round(time.time(), 3)})

    def since(self, number: int) -> News:
        return News([event for event in self._events.copy() if event["number"] > number], self._last, time.time())
