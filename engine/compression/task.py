"""The compression of one prompt, from its outline to its tokens."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping
from itertools import groupby

import numpy as np

from engine.compression.outline import Outline
from engine.compression.ranking import ranked
from engine.compression.reading import Reading
from engine.compression.scorer import Scorer
from engine.compression.sentences import sentence_ends
from engine.errors import BadRequest, Trouble, Unserved
from engine.request import Messages, Source
from engine.scheduling.job import Compression
from engine.text import Tokenizer

Contents = Mapping[int, str]  # What is left of the messages that have been cut, by their index.

NOTHING_KEPT = "[…]"
MOST_MISFITS = 64  # Sentences too long for what is left of the allowance are passed over, but not for ever.


def with_contents(messages: Messages, contents: Contents) -> Messages:
    return [{**each, "content": contents[index]} if index in contents else each for index, each in enumerate(messages)]


class Cutting:
    """A source's bulk as numbered sentences."""

    def __init__(self, source: Source, outline: Outline) -> None:
        self.source, self.outline = source, outline
        self._ends, self._firsts = array("q"), []  # For each sentence, and for each passage.
        for message, start, stop in outline.bulk:
            self._firsts.append(len(self._ends))
            self._ends.extend(sentence_ends(source.messages[message]["content"], start, stop))
        self.count = len(self._ends)

    def sentence(self, index: int) -> str:
        number, start, stop = self._place(index)
        return str(self.source.messages[self.outline.bulk[number].message]["content"][start:stop])

    def keeping(self, kept: Collection[int]) -> Contents:
        """In the source's order, with a line break at each gap."""
        spans: list[list[tuple[int, int]]] = [[] for _ in self.outline.bulk]
        for number, start, stop in map(self._place, sorted(kept)):
            spans[number].append((start, stop))
        contents = {}
        for message, group in groupby(zip(self.outline.bulk, spans, strict=True), key=lambda pair: pair[0].message):
            text, whole_from, staying = self.source.messages[message]["content"], 0, []
            for passage, own in group:
                staying += [(whole_from, passage.start), *own]
                whole_from = passage.stop
            contents[message] = _joined(text, [*staying, (whole_from, len(text))]) or NOTHING_KEPT
        return contents

    def encode(self, contents: Contents) -> list[int]:
        return list(self.source.encode(with_contents(self.source.messages, contents)))

    def _place(self, index: int) -> tuple[int, int, int]:
        """A sentence's passage, and its start and stop."""
        number = bisect_right(self._firsts, index) - 1
        start = self.outline.bulk[number].start if index == self._firsts[number] else self._ends[index - 1]
        return number, start, self._ends[index]


class Task(Compression):
    def __init__(
        self,
        cutting: Cutting,
        scorer: Scorer,
        tokenizer: Tokenizer,
        allowance_tokens: int,
        most_tokens: int,
        finish: Callable[["Task", Contents, list[int]], None],
    ) -> None:
        """The allowance is for the bulk, in the tokens of the target, whose tokenizer this is."""
        super().__init__(most_tokens)
        self._cutting, self._tokenizer, self._allowance, self._finish = cutting, tokenizer, allowance_tokens, finish
        self._reading = Reading(scorer, cutting.sentence, cutting.count, cutting.outline.question)

    def advance(self) -> None:
        self._reading.advance()
        self.share_done = self._reading.share_done
        if self.share_done == 1:
            try:
                self._cut()
            except BadRequest as error:
                self._fail(str(error))

    def _cut(self) -> None:
        scores = self._reading.scores().mean(axis=0)
        if not np.isfinite(scores).all():
            return self._fail("the drafter's scores are not numbers")
        kept = self._choose(np.argsort(-scores, kind="stable").tolist())
        while kept:  # Sentences may take a few more tokens together than apart.
            prompt = self._cutting.encode(contents := self._cutting.keeping(kept))
            if (excess_tokens := len(prompt) - self.most_tokens) <= 0:
                return self._finish(self, contents, prompt)
            while kept and excess_tokens > 0:
                excess_tokens -= kept.popitem()[1]
        return self._fail(f"no sentence fits in the {self._allowance} tokens allowed: raise prefill_keep_ratio")

    def _choose(self, by_score: list[int]) -> dict[int, int]:
        """Best first, each with its cost in tokens."""
        kept, left_tokens, misfits = {}, self._allowance, 0
        for index in ranked(by_score, self._cutting.sentence):
            tokens = len(self._tokenizer.encode(self._cutting.sentence(index), parse_special=False)) + 1
            if tokens <= left_tokens:
                kept[index] = tokens
                left_tokens -= tokens
            elif (misfits := misfits + 1) > MOST_MISFITS and kept:
                break
        return kept

    def _fail(self, reason: str) -> None:
        self.error = Unserved(Trouble.COMPRESSION_FAILED, f"the prompt could not be compressed: {reason}")


def _joined(text: str, spans: list[tuple[int, int]]) -> str:
    parts, end = list[str](), 0
    for start, stop in spans:
        if start == stop:
            continue
        if start > end and parts:
            parts[-1] = parts[-1].rstrip("\n") + ("\n\n" if text.endswith("\n\n", 0, start) else "\n")
        is_within_line = start > end and text[start - 1] != "\n"
        parts.append(text[start:stop].lstrip(" ") if is_within_line else text[start:stop])
        end = stop
    return "".join(parts)
