"""The one request type and the one event stream that every wire dialect is written over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is picked. Bias and penalties come first, then the temperature, top_k, top_p and min_p."""

    temperature: float = 1.0  # 0 always picks the likeliest token.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # Over the output so far.
    frequency_penalty: float = 0.0  # Over the output so far.
    repeat_penalty: float = 1.0  # Over the last 64 tokens, prompt included.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # Any integer; None draws a fresh one.


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each prompt is answered `n` times. Answer `k` to prompt `p` is choice `p * n + k`."""

    id: str
    prompts: Sequence[Sequence[int]]
    n: int = 1
    max_tokens: int | None = None  # None asks for as many as the context and memory allow.
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    starts_text: bool = False  # The answer begins a text, as a chat turn does, rather than continuing one.
    top_logprobs: int | None = None  # None reports no log-probabilities; 0 only each picked token's.
    draft_budget: int | None = None  # The most drafted tokens that a step may verify. By default, `--budget`.


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before bias, penalties and temperature."""

    token: int
    logprob: float
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class Delta:
    """More of one choice. The text is whole characters, and may be empty when only `logprobs` has news."""

    choice: int
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class Finish:
    """The last event of one choice."""

    choice: int
    reason: Literal["stop", "length"]


Event = Delta | Finish


@dataclass(frozen=True)
class Timings:
    queued_ms: float
    prefill_ms: float
    decode_ms: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


@dataclass
class DraftUse:
    requested_width: int
    granted_width: int  # The least that memory allowed any step.
    proposed: int = 0  # Tokens that were verified.
    accepted: int = 0


@dataclass(frozen=True)
class Report:
    """What a request used and how it went. With several choices, `states` and `timings` are the first one's."""

    prompt_tokens: int  # Each prompt counted once.
    completion_tokens: int  # Of all choices.
    max_tokens_granted: int  # The least of any choice.
    states: Sequence[str]
    timings: Timings
    draft: DraftUse | None = None  # Of all choices, if any width was asked for.
