"""Turns the tokens of one answer into events: text, reasoning, tool calls and the finish."""

from collections.abc import Sequence

from engine.chat.checks import Check
from engine.chat.families import Family
from engine.chat.family_reader import FamilyReader
from engine.chat.parts import CallEnd, Part
from engine.chat.reader import Reader
from engine.chat.spelling import tag_tokens
from engine.protocol.request import Delta, Event, Finish, Logprob, Request
from engine.text import Stops, TextStream, Tokenizer


class Answer:
    """Turns one answer's tokens into events: it detokenises them, and parses out any reasoning and tool calls.

    It watches for stop strings in the answer's text, but not in parsed reasoning or calls.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer, choice: int) -> None:
        form = request.form
        self.reasoning_tokens = 0  # Includes the tokens of the thought's tags.
        self._choice = choice
        self._marks = form.syntax.marks if form else {}
        self._spellings = form.syntax.spellings if form else {}
        shown = {*tag_tokens(tokenizer, form.syntax).values(), *self._marks} if form else ()
        self._text = TextStream(tokenizer, starts_text=request.starts_text, shown=shown)
        self._reader = (FamilyReader if isinstance(form.syntax, Family) else Reader)(form, choice) if form else None
        self._stops = Stops(request.stop)
        self._ends_with_call = form is not None and not form.parallel_calls
        self._has_called = False
        self.may_end_early = bool(request.stop) or self._ends_with_call  # Whether `is_complete` can become true.

    @property
    def is_complete(self) -> bool:
        """Whether the answer must end now: it has met a stop string, or made a tool call with parallel calls off."""
        return self._stops.met is not None or (self._has_called and self._ends_with_call)

    def push(self, token: int, logprob: Logprob | None = None) -> list[Event | Check]:
        """Take the next token, and return the events that it completes.

        Among them may be Checks: schema validations that the caller must run, and see pass, before sending later
        events.
        """
        text = self._text.push(token)
        if mark := self._marks.get(token):
            text = text.removesuffix(mark.translate(self._spellings)) + mark
        if self._reader is None:
            events = self._events([Delta(self._choice, text)])
        else:
            was_thinking = self._reader.is_thinking
            events = self._events(self._reader.read(text))
            self.reasoning_tokens += was_thinking or self._reader.is_thinking
        if logprob is None:
            return events
        if events and isinstance(events[0], Delta):
            return [Delta(self._choice, events[0].text, [logprob]), *events[1:]]
        return [Delta(self._choice, "", [logprob]), *events]

    def push_run(self, tokens: Sequence[int]) -> list[Event | Check]:
        """Return the events that `push` would for each token in turn. `may_end_early` must be false."""
        if self._reader is None:
            return [Delta(self._choice, text) for text in map(self._text.push, tokens) if text]
        return [event for token in tokens for event in self.push(token)]

    def end(self, *, is_cut: bool) -> list[Event | Check]:
        """End the answer, and return the events for all the text that was held back, and then the Finish event.

        Among them may be Checks: schema validations that must pass before later events are sent. `is_cut` means that
        the output limit ended the answer.
        """
        text = self._text.flush()
        events = self._events(self._reader.end(text, is_cut=is_cut) if self._reader else [Delta(self._choice, text)])
        events += self._deltas(self._stops.flush())
        if is_cut and not self.is_complete:
            return [*events, Finish(self._choice, "length")]
        return [*events, Finish(self._choice, "tool_calls" if self._has_called else "stop", self._stops.met)]

    def _events(self, parts: list[Part]) -> list[Event | Check]:
        events: list[Event | Check] = []
        for part in parts:
            if self.is_complete:
                break
            if isinstance(part, Delta):
                events += self._deltas(self._stops.read(part.text))
            elif isinstance(part, CallEnd):
                self._has_called = True
            else:
                events += [*self._deltas(self._stops.flush()), part]
        return events

    def _deltas(self, text: str) -> list[Event | Check]:
        return [Delta(self._choice, text)] if text else []
