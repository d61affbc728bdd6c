"""Speeds in tokens per second as a client sees them, HTTP included."""

import itertools
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from api.client.connection import Client
from api.errors import CommandError

DECODE_PROMPT_TOKENS = 16
_WORDS = "Cars wait on the ramp while the attendant counts the free spaces on each level, and then waves one in."


def prefill_speed(client: Client, prompt_tokens: int) -> float:
    """From sending a prompt to receiving its first token."""
    prompt = _fresh_prompt(client, prompt_tokens)
    sent = time.perf_counter()
    return prompt_tokens / (_arrival_times(client, prompt, 1)[0] - sent)


def decode_speed(client: Client, output_tokens: int, clients: int = 1) -> float:
    """The total of `clients` simultaneous streams, each after a short prompt."""
    prompts = [_fresh_prompt(client, DECODE_PROMPT_TOKENS) for _ in range(clients)]
    pool = ThreadPoolExecutor(clients)
    try:
        return steady_speed(list(pool.map(lambda prompt: _arrival_times(client, prompt, output_tokens), prompts)))
    finally:
        pool.shutdown(wait=False)  # Ctrl-C should not have to wait for the answers.


class DeepContext:
    """A long prompt that the server reads once. Speeds after it are measured by way of the prefix cache."""

    def __init__(self, client: Client, depth_tokens: int) -> None:
        self._client, self._context = client, _fresh_prompt(client, depth_tokens)
        self._first_tokens = itertools.count()  # No two continuations start alike, so none finds another in the cache.
        # With one token more, since recurrent state is saved just before a prompt's last.
        _arrival_times(client, self._continued(1), 1)

    def prefill_speed(self, prompt_tokens: int) -> float:
        prompt = self._continued(prompt_tokens)
        sent = time.perf_counter()
        return prompt_tokens / (_arrival_times(self._client, prompt, 1, len(self._context))[0] - sent)

    def decode_speed(self, output_tokens: int) -> float:
        return steady_speed([_arrival_times(self._client, self._continued(1), output_tokens, len(self._context))])

    def _continued(self, tokens: int) -> list[int]:
        return [*self._context, next(self._first_tokens), *_fresh_prompt(self._client, tokens - 1)]


def steady_speed(streams: Sequence[Sequence[float]]) -> float:
    """The sum of the streams' rates over the span in which all are decoding. A stream is its tokens' arrival times."""
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    spans = [[moment for moment in times if start <= moment <= end] for times in streams]
    if any(len(set(span)) < 2 for span in spans):
        raise CommandError(
            f"the {len(streams)} clients were never all decoding at once; "
            "use fewer --clients or more --max-tokens, or raise the server's --max-running or --memory"
        )
    return sum((len(span) - 1) / (span[-1] - span[0]) for span in spans)


def _fresh_prompt(client: Client, tokens: int) -> list[int]:
    """Ordinary tokens in an order never sent before, so that no cache can help."""
    return random.choices(client.tokenize(_WORDS), k=tokens)


def _arrival_times(
    client: Client, prompt: Sequence[int], output_tokens: int, cached_tokens: int | None = None
) -> list[float]:
    """With `cached_tokens`, exactly that much of the prompt must come from the cache."""
    # Text cannot be counted, since a token may have none; log-probabilities come one for each token.
    body = {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    body["draft_budget"] = 0  # The answer to nonsense often repeats itself, which would flatter a draft.
    body["stream_options"] = {"include_usage": True}
    times: list[float] = []
    found_tokens = None
    with client.stream("/v1/completions", body) as chunks:
        for chunk in chunks:
            if usage := chunk.get("usage"):
                found_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            if chunk["choices"] and (logprobs := chunk["choices"][0]["logprobs"]):
                times += [time.perf_counter()] * len(logprobs["tokens"])
    if len(times) != output_tokens:
        raise CommandError(f"asked for {output_tokens} tokens and got {len(times)}; use a lower --max-tokens")
    if cached_tokens not in (None, found_tokens):
        raise CommandError(
            f"{found_tokens} of the prompt's {len(prompt)} tokens came from the cache, not {cached_tokens}; "
            "a speed at depth needs the prefix cache, and the memory to keep the context in it"
        )
    return times
