"""The request that the engine takes, and the events and the report that it gives back, for every API dialect."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from engine.protocol.constraint import Constraint, PendingGrammar
from engine.protocol.form import AnswerForm
from engine.protocol.images import PromptImages

CompressionMode = Literal["off", "auto", "always"]
Messages = Sequence[Mapping[str, Any]]

BIAS = np.dtype([("token", "i4"), ("shift", "f4")])  # As the sampling kernels read a logit bias.
_SUPPRESSED = -1e20  # Far below the bias of a token that a request bans, and still finite in float32.


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling settings. Bias and penalties apply first, and then the temperature, top_k, top_p and min_p."""

    temperature: float = 1.0  # 0 always picks the likeliest token.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # Over the output so far.
    frequency_penalty: float = 0.0  # Over the output so far.
    repeat_penalty: float = 1.0  # Over the last 64 tokens, prompt included.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # Any integer; None draws a fresh one.

    @property
    def counts_output(self) -> bool:
        """Whether a penalty depends on all of the output so far."""
        return bool(self.presence_penalty or self.frequency_penalty)

    @cached_property
    def bias_array(self) -> NDArray[np.void]:
        """`logit_bias` as an array of the type BIAS."""
        return np.fromiter(self.logit_bias.items(), BIAS, len(self.logit_bias))

    def suppressing(self, tokens: Sequence[int]) -> "Sampling":
        """Return these settings with a bias that puts the tokens below all others, whatever bias they had."""
        return replace(self, logit_bias={**self.logit_bias, **dict.fromkeys(tokens, _SUPPRESSED)})


@dataclass(frozen=True)
class Source:
    """The messages that a prompt was rendered from, so that compression can render it again with shorter ones.

    `encode` renders and tokenises such messages. That call blocks.
    """

    messages: Messages  # Each has a `role`, and a string of `content`.
    encode: Callable[[Messages], Sequence[int]]  # Given the same messages with other contents. It blocks.
    has_tools: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    """One or more tokenised prompts, each to be answered `n` times. Answer `k` to prompt `p` is choice `p * n + k`."""

    id: str
    prompts: Sequence[Sequence[int]]
    n: int = 1
    max_tokens: int | None = None  # None asks for as many as the context and memory allow.
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()  # Sought in the text, not in thoughts or calls.
    stop_tokens: frozenset[int] = frozenset()  # Each ends an answer as the model's own end token does.
    keeps_stop: bool = False  # Whether the stop string or stop token that ended an answer is left in its text.
    ignore_eos: bool = False
    starts_text: bool = False  # The answer begins a text, as a chat turn does, rather than continuing one.
    top_logprobs: int | None = None  # None reports no log-probabilities; 0 only each picked token's.
    # Whether each answer starts with a Delta without text for each prompt token after the first, which has that token's
    # log-probability. Such a prompt is never compressed, and the token that ends the answer is reported too.
    prompt_logprobs: bool = False
    prefill_only: bool = False  # Whether each answer ends as soon as its prompt is read, with no tokens.
    draft_budget: int | None = None  # The most drafted tokens that a step may verify. By default, `--budget`.
    cache_prompt: bool = True  # Whether it may take from the prefix cache, and add to it.
    cache_salt: str = ""  # Requests share cached state and compressed turns only if their salts are equal.
    source: Source | None = None  # Only for a request with one prompt. Without it, nothing is compressed.
    images: PromptImages | None = None  # Only for a request with one prompt, which is then never compressed.
    prefill_compression: CompressionMode | None = None  # These two default to the flags of their names.
    prefill_keep_ratio: float | None = None
    return_kept: bool = False  # Whether to report the text that compression kept.
    form: AnswerForm | None = None  # Without one, an answer is only text.
    constraint: Callable[[], Constraint] | None = None  # Makes one for each answer.
    grammar: PendingGrammar | None = None  # What `constraint` follows. The engine compiles it, if no one has yet.
    is_pooled: bool = False  # Whether each prompt gets a vector, from a model that embeds or reranks, and no answer.
    second_text_at: Sequence[int] = ()  # For prompts that are pairs of texts, where each one's second text begins.

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.n


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before bias, penalties and temperature.

    `top` has those of the likeliest tokens at the same position, if they were asked for.
    """

    token: int
    logprob: float
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class Delta:
    """The next piece of one choice's text, in whole characters. It may be empty if it only carries `logprobs`."""

    choice: int
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class Thought:
    """The next piece of one choice's reasoning, without its tags."""

    choice: int
    text: str


@dataclass(frozen=True)
class CallStart:
    """The start of a call to the tool `name` in one choice. It also ends the text, reasoning or call before it."""

    choice: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next piece of a choice's latest tool call's arguments. The pieces form a JSON object, unless it broke off."""

    choice: int
    text: str


@dataclass(frozen=True)
class Finish:
    """The last event of one choice: why it ended (stop, length or tool_calls), and the stop string if one ended it."""

    choice: int
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None  # The stop string that ended it, if one did.


Event = Delta | Thought | CallStart | CallArguments | Finish


@dataclass(frozen=True)
class Timings:
    queued_ms: float
    prefill_ms: float
    decode_ms: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    compress_ms: float = 0.0
    encode_ms: float = 0.0  # Of images.


@dataclass
class DraftUse:
    requested_width: int
    granted_width: int  # The smallest width that memory allowed in any step.
    proposed: int = 0  # Tokens that were verified.
    accepted: int = 0


@dataclass(frozen=True)
class CompressionUse:
    source_tokens: int  # The prompt before and after, in the target's tokens.
    kept_tokens: int
    kept: Sequence[str] | None = None  # If it was asked for: what is left of each message that was cut.


@dataclass(frozen=True)
class Report:
    """A request's token counts, granted output limit, timings, and use of cache, drafts and compression.

    With several choices, the counts are totals, in which each prompt counts once. `timings` and `states`, the states
    that a job went through, are the first choice's.
    """

    prompt_tokens: int  # Each prompt counted once, as it was after any compression.
    completion_tokens: int  # Of all choices.
    max_tokens_granted: int  # The least of any choice.
    states: Sequence[str]
    timings: Timings
    draft: DraftUse | None = None  # Of all choices, if any width was asked for.
    cached_tokens: int = 0  # Those of `prompt_tokens` that came from the prefix cache.
    compression: CompressionUse | None = None
    reasoning_tokens: int = 0  # Those of `completion_tokens` that were reasoning.
