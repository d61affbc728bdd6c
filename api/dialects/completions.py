"""`/v1/completions`."""

import codecs
from collections.abc import Sequence
from typing import cast

from api.dialects.base import Call, Dialect, Served
from api.dialects.bodies import check_token_ids, decode
from api.dialects.openai_reply import Json, OpenAIWriter, error_body, finite
from api.dialects.openai_request import MAX_CHOICES, OpenAIBody, TopLogprobs, lacking
from engine import BadRequest, Delta, Request, Source

Prompt = str | list[int]


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool | None = None
    logprobs: TopLogprobs | bool | None = None
    suffix: str | None = None
    best_of: int | None = None


def read(data: bytes, request_id: str, served: Served) -> Call:
    body = decode(data, CompletionBody)
    top_logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
    if body.suffix:
        raise lacking("suffix", "filling in the middle")
    if body.echo and top_logprobs is not None:
        raise lacking("logprobs", "log-probabilities of the prompt, which echo asks for")
    if (body.best_of or 1) > (body.n or 1):
        raise lacking("best_of", "picking the best of several answers")
    prompts = _separate(body.prompt)
    if (choices := len(prompts) * (body.n or 1)) > MAX_CHOICES:
        raise BadRequest("prompt", f"prompt and n ask for {choices} answers; the most is {MAX_CHOICES}")

    tokenizer = served.engine.tokenizer
    for prompt in prompts:
        if not isinstance(prompt, str):
            check_token_ids("prompt", prompt, tokenizer.size)
    tokens = [tokenizer.encode(each, add_special=True) if isinstance(each, str) else each for each in prompts]
    echoes = [each if isinstance(each, str) else tokenizer.decode(each) for each in prompts] if body.echo else []
    request = Request(id=request_id, prompts=tokens, source=_source(prompts, served))
    request = body.applied_to(request, served.sampling, top_logprobs)
    writer = CompletionWriter(request, served, usage_chunk=body.wants_usage_chunk, echoes=echoes)
    return Call(request, bool(body.stream), writer)


def _source(prompts: list[Prompt], served: Served) -> Source | None:
    """A lone text can be compressed, as if it were one message."""
    if len(prompts) != 1 or not isinstance(prompts[0], str):
        return None
    encode = served.engine.tokenizer.encode
    return Source([{"role": "user", "content": prompts[0]}], lambda kept: encode(kept[0]["content"], add_special=True))


def _separate(prompt: str | list[str | int | list[int]]) -> list[Prompt]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [cast(Prompt, prompt)]
    if any(isinstance(item, int) for item in prompt):
        raise BadRequest("prompt", "prompt must be a string, strings, token ids or lists of token ids, not a mixture")
    return cast(list[Prompt], prompt)


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: Request, served: Served, *, usage_chunk: bool, echoes: Sequence[str]) -> None:
        super().__init__(request, served, usage_chunk=usage_chunk)
        self._echoes = dict(enumerate(echo for echo in echoes for _ in range(request.n)))
        self._offsets = [_TextOffset() for _ in self._choices]

    def opening(self) -> bytes:
        return b"".join(self.event(Delta(index, echo)) for index, echo in self._echoes.items())

    def _streamed_choice(self, delta: Delta, finish_reason: str | None) -> Json:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        return {"index": delta.choice, "text": delta.text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _whole_choice(self, answer: Delta, finish_reason: str) -> Json:
        return {
            "index": answer.choice,
            "text": self._echoes.get(answer.choice, "") + answer.text,
            "logprobs": self._logprobs(answer) if self._wants_logprobs else None,
            "finish_reason": finish_reason,
        }

    def _logprobs(self, delta: Delta) -> Json:
        entries, offset = delta.logprobs, self._offsets[delta.choice]
        return {
            "tokens": [self._label(entry.token) for entry in entries],
            "token_logprobs": [finite(entry) for entry in entries],
            "top_logprobs": [{self._label(top.token): finite(top) for top in (*each.top, each)} for each in entries],
            "text_offset": [offset.advance(self._piece(entry.token)) for entry in entries],
        }

    def _label(self, token: int) -> str:
        """Labels are keys, so parts of characters are spelt out: as U+FFFD they would collide."""
        piece = self._piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class _TextOffset:
    """Counts the characters of an answer, whose tokens may each hold only part of one."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def advance(self, piece: bytes) -> int:
        """Returns the offset at which `piece` starts."""
        start = self._characters
        self._characters += len(self._decoder.decode(piece))
        return start


COMPLETIONS = Dialect(read, error_body, prompt_field="prompt")
