"""Which parts of a chat are bulk that may be cut, and which part is the question."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from engine.compression.sentences import sentence_ends
from engine.request import Messages
from engine.text.literals import Literals

LEAST_BULK_CHARS = 1024
EDGE_CHARS = 800  # A question beside bulk is sought this far from either end.
LONGEST_QUESTION_CHARS = 8192
QUESTION_SHARE = 1 / 8  # A last message that is no more than this of the rest is a question, and not more bulk.
LONGEST_ROLE_CHARS = 16
NO_QUESTION = "What is this text about?"

_QUESTION_MARK = re.compile(r"[?？؟]\W*$|^\W*(question|query|q|task)\s*:", re.IGNORECASE)
_ORDER = re.compile(
    r"\W*(please|now|what|who|whom|whose|which|when|where|why|how|answer|reply|respond|find|list|name|tell|give|explain"
    r"|describe|summari[sz]e|extract|identify|translate|quote|write|review|compare|count|state|say"
    r"|based on|according to)\b",
    re.IGNORECASE,
)
_PARAGRAPH_END = re.compile(r"\n\s*\n\Z")


class Passage(NamedTuple):
    message: int
    start: int
    stop: int

    @property
    def chars(self) -> int:
        return self.stop - self.start


class _Candidate(NamedTuple):
    passage: Passage
    force: int  # 2 if it asks, 1 if it orders, and 0 if it only stands where a question might.
    stands_apart: bool


@dataclass(frozen=True)
class Outline:
    bulk: Sequence[Passage]
    question: str


def outline_of(messages: Messages, specials: Literals, *, settled: int, takes_short: bool) -> Outline:
    """The first `settled` messages are left alone, and so are short ones unless it `takes_short`."""
    passages = [
        passage
        for index, message in enumerate(messages)
        if message["role"] != "system"
        for passage in _between_markers(index, message.get("content") or "", specials)
    ]
    of_users = [passage for passage in passages if messages[passage.message]["role"] == "user"]
    found = _find_question(messages, of_users, sum(passage.chars for passage in passages))
    bulk = []
    for passage in passages:
        if passage.message >= settled and (takes_short or passage.chars >= LEAST_BULK_CHARS):
            own = [each.passage for each in found if each.passage.message == passage.message]
            start = next((each.stop for each in own if each.start == passage.start), passage.start)
            stop = next((each.start for each in own if each.stop == passage.stop), passage.stop)
            bulk += [Passage(passage.message, start, stop)] if start < stop else []

    force = max((each.force for each in found), default=0)
    latest = found[0].passage.message if found else 0
    asking = [each.passage for each in found if each.force == force or (each.force and each.passage.message == latest)]
    asking = [each.passage for each in found if each.force == 2 and each.passage.message == latest] or asking
    texts = [messages[index]["content"][start:stop].strip() for index, start, stop in sorted(asking)]
    if not force:
        systems = (each.get("content") or "" for each in messages if each["role"] == "system")
        texts += [text[-EDGE_CHARS:] for text in systems if _QUESTION_MARK.search(text[-EDGE_CHARS:])]
    return Outline(bulk, "\n".join(texts) or NO_QUESTION)


def _between_markers(index: int, text: str, specials: Literals) -> Iterator[Passage]:
    """A prompt that is not a chat may spell one out. Its special tokens stay, with the roles that follow them."""
    spellings = {token: spelling for spelling, token in specials.tokens.items()}
    start = 0
    for part in specials.split(text):
        stop = start + len(part if isinstance(part, str) else spellings[part])
        if isinstance(part, str):
            role_end = text.find("\n", start, min(start + LONGEST_ROLE_CHARS, stop)) + 1 if start else 0
            if text[start:role_end] != "system\n" and text[max(start, role_end) : stop].strip():
                yield Passage(index, max(start, role_end), stop)
        start = stop


def _find_question(messages: Messages, of_users: Sequence[Passage], all_chars: int) -> list[_Candidate]:
    """From the last message back, until one clearly asks. Bulk may begin or end with a question by chance."""
    found: list[_Candidate] = []
    for passage in of_users[:-9:-1]:
        text = messages[passage.message]["content"]
        is_last = passage is of_users[-1]
        longest = min(QUESTION_SHARE * (all_chars - passage.chars), LONGEST_QUESTION_CHARS) if is_last else 0
        if passage.chars < max(LEAST_BULK_CHARS, longest):
            here = [_Candidate(passage, max(_forces(text, _cuts(text, passage.start, passage.stop))), True)]
        else:
            here = list(filter(None, (_edge(text, passage, at_end=True), _edge(text, passage, at_end=False))))
            here = [each for each in here if each.force] if any(each.force == 2 for each in here) else here
        found += here
        if any(each.force and each.stands_apart for each in here):
            break
    return found


def _edge(text: str, passage: Passage, *, at_end: bool) -> _Candidate | None:
    """From one end of a passage to the nearest sentence that asks or orders, and on to the end of its paragraph."""
    reach = min(EDGE_CHARS, passage.chars // 2)
    if at_end:
        cuts = _cuts(text, passage.stop - reach, passage.stop)[1:][::-1]  # From the end inwards.
    else:
        cuts = _cuts(text, passage.start, passage.start + reach)[:-1]
    forces = _forces(text, cuts)
    breaks = [index for index, cut in enumerate(cuts) if index and _PARAGRAPH_END.search(text, max(cut - 8, 0), cut)]
    force = max(forces, default=0)
    depth = forces.index(force) + 1 if forces else 0
    if apart := next((index for index in breaks if index >= depth), None):
        depth = apart
    elif not force:
        depth = min(depth, 1)
    else:
        while depth < len(forces) and forces[depth]:
            depth += 1
    if not depth:
        return None
    start, stop = sorted((cuts[0], cuts[depth]))
    return _Candidate(Passage(passage.message, start, stop), force, bool(apart) and depth in breaks[:1])


def _cuts(text: str, start: int, stop: int) -> list[int]:
    return [start, *sentence_ends(text, start, stop)]


def _forces(text: str, cuts: Sequence[int]) -> list[int]:
    sentences = (text[min(pair) : max(pair)] for pair in pairwise(cuts))
    return [2 if _QUESTION_MARK.search(each) else int(bool(_ORDER.match(each))) for each in sentences]
