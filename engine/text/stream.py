"""Detokenizes an answer incrementally, and ends it at a stop string."""

import codecs
from collections import deque
from collections.abc import Container, Sequence

from engine.text.tokenizer import Tokenizer


class TextStream:
    """Converts one answer's tokens to text as they arrive, and ends the text at a stop string.

    Control tokens are omitted unless their ids are in `shown`. If `starts_text` is true, the leading space that the
    tokenizer adds to a text is dropped.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, starts_text: bool = False, shown: Container[int] = ()
    ) -> None:
        self._tokenizer, self._shown = tokenizer, shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = Stops(stop)
        self._drops_space = starts_text and tokenizer.adds_space_prefix

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the answer."""
        return self._stops.met is not None

    def push(self, token: int) -> str:
        """Add a token, and return the text that is now safe to send.

        Incomplete characters, and text that could be the start of a stop string, are held back.
        """
        if self._tokenizer.is_control(token) and token not in self._shown:
            return ""
        return self._read(self._utf8.decode(self._tokenizer.piece(token)))

    def flush(self) -> str:
        """End the answer, and return the text that was held back. An incomplete character becomes U+FFFD."""
        return self._read(self._utf8.decode(b"", final=True)) + self._stops.flush()

    def _read(self, text: str) -> str:
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        return self._stops.read(text)


class Stops:
    """Scans streamed text for stop strings, and cuts the text off before the first one. `met` is the string found.

    Text is scanned a character at a time, so the result does not depend on token boundaries. The first stop string to
    be completed wins. If one character completes several, the longest wins.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        self.met: str | None = None
        self._stops = [_StopString(text) for text in stop if text]
        self._held: deque[str] = deque()

    def read(self, text: str) -> str:
        """Add text, and return what can be released: all that is not, and cannot become, part of a stop string.

        Once a stop string has been found, later calls return nothing.
        """
        if self.met is not None:
            return ""
        if not self._stops:
            return text
        for character in text:
            self._held.append(character)
            if met := [stop.text for stop in self._stops if stop.advance(character)]:
                self.met = max(met, key=len)
                before = self._release(keep=len(self.met))
                self._held.clear()
                return before
        return self._release(keep=max(stop.matched for stop in self._stops))

    def flush(self) -> str:
        """Return the text that was held back, and forget any partial match of a stop string."""
        for stop in self._stops:
            stop.matched = 0
        return self._release(keep=0)

    def _release(self, keep: int) -> str:
        return "".join(self._held.popleft() for _ in range(len(self._held) - keep))


class _StopString:
    """Tracks how many leading characters of one stop string the text ends with, by Knuth-Morris-Pratt matching."""

    def __init__(self, text: str) -> None:
        self.matched = 0
        self.text = text
        # Entry n is the length that a match of n characters falls back to on a mismatch. The table grows only as far as
        # a match has reached, so a huge stop string costs nothing.
        self._fallback = [0, 0]

    def advance(self, character: str) -> bool:
        """Take the text's next character, and say whether the stop string is now complete."""
        self.matched = self._extend(self.matched, character)
        if self.matched == len(self._fallback):
            self._fallback.append(self._extend(self._fallback[-1], character))
        return self.matched == len(self.text)

    def _extend(self, matched: int, character: str) -> int:
        while matched and self.text[matched] != character:
            matched = self._fallback[matched]
        return matched + 1 if self.text[matched] == character else matched
