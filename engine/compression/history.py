"""How recent conversations were served. Their later turns begin the same way, and so find their prefix in the cache."""

import hashlib
import threading
from collections.abc import Sequence

from engine.compression.task import Contents
from engine.request import Messages

MOST_CONVERSATIONS = 1024
MOST_CHARS = 1 << 22


def digests_of(messages: Messages, ratio: float) -> list[bytes]:
    """One for each message, of all up to it."""
    state, digests = hashlib.blake2b(str(ratio).encode(), digest_size=16), []
    for message in messages:
        text = f"{message['role']}:{message.get('content') or ''}".encode(errors="surrogatepass")
        state.update(b"%d:" % len(text))
        state.update(text)
        digests.append(state.digest())
    return digests


class History:
    """Threads may share it."""

    def __init__(self) -> None:
        self._served: dict[bytes, Contents] = {}  # The least recently used first.
        self._chars = 0
        self._lock = threading.Lock()

    def recall(self, digests: Sequence[bytes]) -> tuple[int, Contents]:
        """How many of the messages made up an earlier request, and what it left of them."""
        with self._lock:
            for count in range(len(digests), 0, -1):
                if (contents := self._served.pop(digests[count - 1], None)) is not None:
                    self._served[digests[count - 1]] = contents
                    return count, contents
        return 0, {}

    def remember(self, digest: bytes, contents: Contents) -> None:
        with self._lock:
            self._chars += _chars(contents) - _chars(self._served.pop(digest, {}))
            self._served[digest] = contents
            while len(self._served) > MOST_CONVERSATIONS or (self._chars > MOST_CHARS and len(self._served) > 1):
                self._chars -= _chars(self._served.pop(next(iter(self._served))))


def _chars(contents: Contents) -> int:
    return sum(map(len, contents.values()))
