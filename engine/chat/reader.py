"""Splits an answer's text, as it arrives, into thoughts, prose and tool calls."""

import re
from contextlib import suppress

from engine.chat.calls import CallReader
from engine.chat.form import CALL, END_THINK, FUNCTION, THINK, AnswerForm, CallForm
from engine.chat.scanner import Malformed, Reading, Scanner, Sink, discard
from engine.request import CallArguments, CallStart, Delta, Thought

_SPACE_AFTER_TAG = re.compile(r"\A(\s*\n|\s*)")  # The first line keeps its indent.


class CallEnd:
    """The latest call is whole."""


Part = Delta | Thought | CallStart | CallArguments | CallEnd


class Reader:
    def __init__(self, form: AnswerForm, choice: int) -> None:
        self.is_thinking = form.starts_in_thought
        self._form, self._choice = form, choice
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._prose = _Prose(lambda text: self._parts.append(Delta(choice, text)))
        self._call_tags: tuple[str, ...] = (CALL,) if form.tags_calls else ()
        if form.tools and form.calls is CallForm.XML and not form.has_grammar:
            self._call_tags += (FUNCTION,)  # These models often leave the outer tag out.
        self._is_cut = False
        self._named_at = 0  # Where in the text the latest call was announced.
        self._reading = self._answer()

    def read(self, text: str) -> list[Part]:
        self._scanner.text += text
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def end(self, text: str, *, is_cut: bool) -> list[Part]:
        """Read the last of the text, and give out all that was held back."""
        self._scanner.ended, self._is_cut = True, is_cut
        return self.read(text)

    def _answer(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        yield from self._opening_thought()
        while form.tools and (yield from self._comes_next(*self._call_tags or ["{"])):
            if not (yield from self._call()):
                self._pass_over(self._prose)
                break
        tags = () if form.is_json else (*self._call_tags, *[THINK] * form.reasons)
        while tag := (yield from scanner.until(tags, self._prose.add)):
            if tag == THINK:
                scanner.at += len(tag)
                yield from self._thought()
            elif not (yield from self._call()):
                self._pass_over(self._prose)
        self._prose.add(scanner.rest())
        self._prose.end()

    def _opening_thought(self) -> Reading[None]:
        if self._form.is_json:
            self._prose.interrupt()
        is_opened = self._form.reasons and (yield from self._comes_next(THINK))
        if is_opened:
            self._scanner.at += len(THINK)
        if is_opened or self._form.starts_in_thought:
            yield from self._thought()

    def _comes_next(self, *tags: str) -> Reading[bool]:
        self._prose.add((yield from self._scanner.space()))
        return (yield from self._scanner.sees(*tags))

    def _thought(self) -> Reading[None]:
        scanner, ends = self._scanner, self._form.thought_ends
        thought = _Prose(lambda text: self._parts.append(Thought(self._choice, text)))
        thought.interrupt()
        self._prose.interrupt()
        self.is_thinking = True
        while (tag := (yield from scanner.until((*ends, *self._call_tags), thought.add))) and tag not in ends:
            if not ((yield from self._is_last_word()) and (yield from self._call())):
                self._pass_over(thought)
        if tag is None:
            thought.add(scanner.rest())
        yield from scanner.take(END_THINK)
        self.is_thinking = False

    def _is_last_word(self) -> Reading[bool]:
        """Whether a call in a thought is meant. If an answer follows the thought, the call was only being drafted."""
        scanner, start = self._scanner, self._scanner.at
        names: list[str] = []
        trial = CallReader(scanner, self._form, names.append, discard).read()
        with suppress(Malformed):
            for _ in trial:
                if names:
                    break
                yield
        scanner.at = start
        if not names:
            return False
        is_last = True
        if (yield from scanner.until([END_THINK])):
            scanner.at += len(END_THINK)
            yield from scanner.space()
            is_last = not (yield from scanner.peek())
        scanner.at = start
        return is_last

    def _call(self) -> Reading[bool]:
        """Say whether a call was read. If not, its text is still to be read, and so none is lost."""
        scanner, start = self._scanner, self._scanner.at
        scanner.ran_out = False
        try:
            yield from CallReader(scanner, self._form, self._begin_call, self._add_arguments).read()
        except Malformed:
            was_cut = self._is_cut and self._named_at > start and scanner.ran_out
            scanner.at = len(scanner.text) if was_cut else start
            return was_cut
        self._parts.append(CallEnd())
        return True

    def _pass_over(self, prose: "_Prose") -> None:
        """What looked like the start of a call is only text."""
        scanner = self._scanner
        start, scanner.at = scanner.at, max(scanner.at + 1, self._named_at)
        prose.add(scanner.text[start : scanner.at])

    def _begin_call(self, name: str) -> None:
        self._named_at = self._scanner.at
        self._prose.interrupt()
        self._parts.append(CallStart(self._choice, name))

    def _add_arguments(self, text: str) -> None:
        if text:
            self._parts.append(CallArguments(self._choice, text))


class _Prose:
    """Passes text on, less the white space that only sets it off from a tag."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_begun = self._follows_tag = False
        self._space = ""  # Held until it is known what follows.
        self._gap = ""  # What came before the tag. It keeps the words on either side apart.

    def add(self, text: str) -> None:
        text = self._space + text
        words = text.rstrip()
        self._space = text[len(words) :]
        if words:
            self._sink(self._gap + _SPACE_AFTER_TAG.sub("", words) if self._follows_tag else words)
            self._has_begun, self._follows_tag = True, False

    def interrupt(self) -> None:
        if self._has_begun and not self._follows_tag:
            self._gap = self._space
        self._space, self._follows_tag = "", True

    def end(self) -> None:
        if self._space and not self._follows_tag:
            self._sink(self._space)
