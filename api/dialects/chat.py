"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from api.dialects.base import Call, Dialect, Served
from api.dialects.bodies import decode
from api.dialects.openai_reply import Json, OpenAIWriter, error_body, finite
from api.dialects.openai_request import OpenAIBody, TopLogprobs, lacking
from engine import BadRequest, Chat, Delta, Logprob, Message

MAX_MESSAGES = 10_000


class Part(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part | str] | None = None
    tool_calls: object = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: object = None
    tool_choice: object = None
    functions: object = None
    modalities: list[str] | None = None


def read(data: bytes, request_id: str, served: Served) -> Call:
    body = decode(data, ChatBody)
    if body.tools and body.tool_choice != "none":
        raise lacking("tools", 'tool calls; leave the tools out, or set tool_choice to "none"')
    if body.tool_choice not in (None, "none", "auto"):
        raise lacking("tool_choice", "tool calls")
    if body.functions:
        raise lacking("functions", "tool calls")
    if set(body.modalities or ()) - {"text"}:
        raise lacking("modalities", "output other than text")
    if body.top_logprobs and not body.logprobs:
        raise BadRequest("top_logprobs", "top_logprobs needs logprobs to be true")

    messages = [_plain(message, f"messages[{index}]") for index, message in enumerate(body.messages)]
    request = served.engine.chats.request(request_id, Chat(messages=messages))
    top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
    request = body.applied_to(request, served.sampling, top_logprobs)
    return Call(request, bool(body.stream), ChatWriter(request, served, usage_chunk=body.wants_usage_chunk))


def _plain(message: ChatMessage, field: str) -> Message:
    """A message as templates expect it: one of the classic roles, and one string."""
    if message.tool_calls:
        raise lacking(f"{field}.tool_calls", "tool calls")
    parts = message.content if isinstance(message.content, list) else [message.content or ""]
    return Message(
        "system" if message.role == "developer" else message.role,
        "\n".join(_text(part, f"{field}.content[{index}]") for index, part in enumerate(parts)),
    )


def _text(part: Part | str, field: str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in (None, "text", "input_text", "output_text", "refusal"):
        raise lacking(field, f"{part.type!r:.40} parts, only text")
    text = part.refusal if part.text is None else part.text
    if text is None:
        raise BadRequest(f"{field}.text", f"{field}.text is required")
    return text


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk([{"index": index, **role}]) for index in self._choices)

    def _streamed_choice(self, delta: Delta, finish_reason: str | None) -> Json:
        return {
            "index": delta.choice,
            "delta": {"content": delta.text} if delta.text else {},
            "logprobs": self._logprobs(delta.logprobs) if delta.logprobs else None,
            "finish_reason": finish_reason,
        }

    def _whole_choice(self, answer: Delta, finish_reason: str) -> Json:
        return {
            "index": answer.choice,
            "message": {"role": "assistant", "content": answer.text},
            "logprobs": self._logprobs(answer.logprobs) if self._wants_logprobs else None,
            "finish_reason": finish_reason,
        }

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        content = [self._token(entry) | {"top_logprobs": [self._token(top) for top in entry.top]} for entry in entries]
        return {"content": content}

    def _token(self, entry: Logprob) -> Json:
        piece = self._piece(entry.token)
        return {"token": piece.decode(errors="replace"), "logprob": finite(entry), "bytes": list(piece)}


CHAT = Dialect(read, error_body, prompt_field="messages")
