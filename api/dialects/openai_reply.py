"""The envelope, stream order and error shape that OpenAI's chat and completions routes share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from api.dialects.base import Served, data_event, parkade_object
from api.dialects.failures import Failure
from engine import Delta, Event, Finish, Logprob, Report, Request

Json = dict[str, object]


def error_body(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {**failure.details, "message": failure.message, "type": kind, "param": failure.param, "code": failure.code}
    return {"error": error, "parkade": parkade_object(failure.report)}


def finite(entry: Logprob) -> float:
    """JSON has no minus infinity, and this is what OpenAI sends in its place."""
    return max(entry.logprob, -9999.0)


class OpenAIWriter(ABC):
    """A route says what one choice looks like; the rest is here."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: Request, served: Served, *, usage_chunk: bool) -> None:
        self._piece = served.engine.tokenizer.piece
        self._wants_logprobs = request.top_logprobs is not None
        self._usage_chunk = usage_chunk
        self._choices = range(len(request.prompts) * request.n)
        self._unfinished = set(self._choices)
        self._last_finish: list[Json] = []
        self._envelope: Json = {
            "id": self.id_prefix + request.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": served.name,
        }

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def _streamed_choice(self, delta: Delta, finish_reason: str | None) -> Json: ...

    @abstractmethod
    def _whole_choice(self, answer: Delta, finish_reason: str) -> Json: ...

    def whole(self, events: Sequence[Event], report: Report) -> Json:
        deltas: list[list[Delta]] = [[] for _ in self._choices]
        reasons = {}
        for event in events:
            if isinstance(event, Delta):
                deltas[event.choice].append(event)
            elif isinstance(event, Finish):
                reasons[event.choice] = event.reason
        return self._envelope | {
            "object": self.whole_object,
            "choices": [self._whole_choice(_joined(index, deltas[index]), reasons[index]) for index in self._choices],
            "usage": _usage(report),
            "parkade": parkade_object(report),
        }

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return self._chunk([self._streamed_choice(event, None)])
        if not isinstance(event, Finish):
            return b""
        self._unfinished.remove(event.choice)
        choices = [self._streamed_choice(Delta(event.choice, ""), event.reason)]
        if self._unfinished:
            return self._chunk(choices)
        self._last_finish = choices  # Kept for `closing`, since it may have to carry the report.
        return b""

    def heartbeat(self) -> bytes:
        """An empty delta, because some clients choke on comments and others do not count them as life."""
        return self.event(Delta(min(self._unfinished, default=0), ""))

    def closing(self, report: Report) -> bytes:
        parkade = parkade_object(report)
        if self._usage_chunk:
            chunks = self._chunk(self._last_finish) + self._chunk([], usage=_usage(report), parkade=parkade)
        else:
            chunks = self._chunk(self._last_finish, parkade=parkade)
        return chunks + b"data: [DONE]\n\n"

    def failure(self, failure: Failure) -> bytes:
        return data_event(error_body(failure))

    def _chunk(self, choices: list[Json], **extra: object) -> bytes:
        return data_event({**self._envelope, "choices": choices, **extra})


def _joined(choice: int, deltas: Sequence[Delta]) -> Delta:
    logprobs = [entry for delta in deltas for entry in delta.logprobs]
    return Delta(choice, "".join(delta.text for delta in deltas), logprobs)


def _usage(report: Report) -> Json:
    return {
        "prompt_tokens": report.prompt_tokens,
        "completion_tokens": report.completion_tokens,
        "total_tokens": report.prompt_tokens + report.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": report.cached_tokens},
    }
