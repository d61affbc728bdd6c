"""The request fields that OpenAI's chat and completions routes share. Null always means absent."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from api import ranges
from engine import MOST_DRAFT_TOKENS, BadRequest, Request, Sampling

MAX_CHOICES = 128  # Prompts times `n`.
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20
MAX_HELD_LOGPROBS = 65_536  # In a reply that is not streamed, which is held whole and outside the ledger.

TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
TokenLimit = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # llama-server's clients send -1 for no limit.
_StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class ResponseFormat(Struct):
    type: str | None = None


class OpenAIBody(Struct, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    draft_budget: Annotated[int, Meta(ge=0, le=MOST_DRAFT_TOKENS)] | None = None
    cache_prompt: bool | None = None
    prefill_compression: Literal["off", "auto", "always"] | None = None
    prefill_keep_ratio: ranges.KeepRatio | None = None
    return_kept: bool | None = None

    temperature: ranges.Temperature | None = None
    top_k: ranges.TopK | None = None
    top_p: ranges.Probability | None = None
    min_p: ranges.Probability | None = None
    presence_penalty: ranges.Penalty | None = None
    frequency_penalty: ranges.Penalty | None = None
    repeat_penalty: ranges.RepeatPenalty | None = None
    repetition_penalty: ranges.RepeatPenalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None

    # Read only to be refused: ignoring one would return something other than what was asked for.
    response_format: ResponseFormat | None = None
    grammar: object = None
    json_schema: object = None
    prompt_logprobs: int | None = None

    @property
    def wants_usage_chunk(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def applied_to(self, request: Request, defaults: Sampling, top_logprobs: int | None) -> Request:
        self._refuse_what_is_lacking()
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        max_tokens = self._token_limit()
        if top_logprobs is not None and not self.stream:
            room = max(MAX_HELD_LOGPROBS // (max(len(request.prompts), 1) * (self.n or 1) * (top_logprobs + 1)), 1)
            max_tokens = min(max_tokens or room, room)
        return replace(
            request,
            n=self.n or 1,
            max_tokens=max_tokens,
            sampling=self._sampling(defaults),
            stop=[text for text in stop if text],
            ignore_eos=bool(self.ignore_eos),
            top_logprobs=top_logprobs,
            draft_budget=self.draft_budget,
            cache_prompt=self.cache_prompt is not False,
            prefill_compression=self.prefill_compression,
            prefill_keep_ratio=self.prefill_keep_ratio,
            return_kept=bool(self.return_kept),
        )

    def _refuse_what_is_lacking(self) -> None:
        if self.response_format and self.response_format.type not in (None, "text"):
            raise lacking("response_format", "structured output")
        if self.grammar or self.json_schema is not None:
            raise lacking("grammar" if self.grammar else "json_schema", "structured output")
        if self.prompt_logprobs is not None:
            raise lacking("prompt_logprobs", "log-probabilities of the prompt")

    def _token_limit(self) -> int | None:
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limit: int | None = getattr(self, field)
        if limit == 0:
            raise BadRequest(field, f"{field} must be at least 1")
        return None if limit == -1 else limit

    def _sampling(self, defaults: Sampling) -> Sampling:
        return replace(
            defaults,
            temperature=_either(self.temperature, defaults.temperature),
            top_k=max(0, defaults.top_k if self.top_k is None else self.top_k),
            top_p=_either(self.top_p, defaults.top_p),
            min_p=_either(self.min_p, defaults.min_p),
            presence_penalty=_either(self.presence_penalty, defaults.presence_penalty),
            frequency_penalty=_either(self.frequency_penalty, defaults.frequency_penalty),
            repeat_penalty=self.repeat_penalty or self.repetition_penalty or defaults.repeat_penalty,
            logit_bias=self.logit_bias or {},
            seed=None if self.seed == -1 else self.seed,  # Front ends send -1 for "any seed".
        )


def lacking(field: str, feature: str) -> BadRequest:
    return BadRequest(field, f"{field}: this version does not support {feature}")


def _either(given: float | None, default: float) -> float:
    return default if given is None else given
