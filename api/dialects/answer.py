"""One choice's events, gathered into blocks: each a run of text, a run of reasoning, or one tool call."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from engine import CallArguments, CallStart, Delta, Event, Finish, Logprob, Thought

Kind = Literal["text", "thought", "call"]


def fresh_id() -> str:
    return secrets.token_hex(12)


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # Of the tool that is called.
    id: str = field(default_factory=fresh_id)
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class Answer:
    finish: Finish  # Once it has come.

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.logprobs: list[Logprob] = []
        self.open_block: Block | None = None

    def add(self, event: Event) -> None:
        match event:
            case Delta():
                self.logprobs += event.logprobs
                self._extend("text", event.text)
            case Thought():
                self._extend("thought", event.text)
            case CallStart():
                self._open("call", event.name)
            case CallArguments():
                self._extend("call", event.text)
            case Finish():
                if self.open_block:
                    self.open_block.cut_short = event.reason == "length"
                self.open_block, self.finish = None, event

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def _extend(self, kind: Kind, text: str) -> None:
        if text:
            block = self.open_block if self.open_block and self.open_block.kind == kind else self._open(kind)
            block.pieces.append(text)

    def _open(self, kind: Kind, name: str = "") -> Block:
        self.open_block = Block(kind, len(self.blocks), name)
        self.blocks.append(self.open_block)
        return self.open_block


def gather(events: Iterable[Event], choices: int) -> list[Answer]:
    answers = [Answer() for _ in range(choices)]
    for event in events:
        answers[event.choice].add(event)
    return answers


class BlockStream(ABC):
    """Streams one answer in a dialect where each block is announced, filled, and stopped before the next."""

    def __init__(self) -> None:
        self._answer = Answer()

    @abstractmethod
    def _start(self, block: Block) -> bytes: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _stop(self, block: Block) -> bytes: ...

    def event(self, event: Event) -> bytes:
        previous = self._answer.open_block
        self._answer.add(event)
        block, frames = self._answer.open_block, b""
        if previous and previous is not block:
            frames += self._stop(previous)
        if block and block is not previous:
            frames += self._start(block)
        if block and not isinstance(event, CallStart | Finish) and event.text:
            frames += self._delta(block, event.text)
        return frames
