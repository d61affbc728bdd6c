"""Measures a server's speed in tokens per second as a client sees it, HTTP included."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from api.client.connection import Client
from api.errors import CommandError
from engine.files import ModelFile

DECODE_PROMPT_TOKENS = 16
_WORDS = "Cars wait on the ramp while the attendant counts the free spaces on each level, and then waves one in."


@dataclass(frozen=True)
class Traffic:
    """The tokens that a server is timed on. By default they are a few ordinary words, and a greedy answer to them.

    Such tokens repeat, so a model with experts would reuse the same few. With `vocabulary_size`, prompts and answers
    are instead random tokens of the whole vocabulary, as llama-bench's are.
    """

    vocabulary_size: int | None = None

    @classmethod
    def fair_for(cls, file: ModelFile) -> Self:
        """Return random tokens for a model with experts. Any other model's speed does not depend on its tokens."""
        has_experts = any("_exps." in name for name in file.tensors)
        return cls(len(file.texts("tokenizer.ggml.tokens", [])) or None) if has_experts else cls()

    @property
    def sampling(self) -> dict[str, float]:
        return {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0} if self.vocabulary_size else {"temperature": 0}

    def prompt(self, client: Client, tokens: int) -> list[int]:
        """Return a prompt in random order, so that the prefix cache cannot help with it."""
        choices: Sequence[int] = range(self.vocabulary_size) if self.vocabulary_size else client.tokenize(_WORDS)
        return random.choices(choices, k=tokens)


ORDINARY = Traffic()


def prefill_speed(client: Client, prompt_tokens: int, traffic: Traffic = ORDINARY) -> float:
    """Return prompt tokens per second, timed from sending a random prompt to receiving the first output token."""
    prompt = traffic.prompt(client, prompt_tokens)
    sent = time.perf_counter()
    return prompt_tokens / (arrival_times(client, prompt, 1)[0] - sent)


def decode_speed(client: Client, output_tokens: int, clients: int = 1, traffic: Traffic = ORDINARY) -> float:
    """Return the combined output tokens per second of `clients` simultaneous streams, each with a short prompt.

    Only the period in which all of them were decoding is timed. Raises CommandError if there was none.
    """
    prompts = [traffic.prompt(client, DECODE_PROMPT_TOKENS) for _ in range(clients)]
    pool = ThreadPoolExecutor(clients)
    try:
        streams = pool.map(lambda prompt: arrival_times(client, prompt, output_tokens, traffic=traffic), prompts)
        return steady_speed(list(streams))
    finally:
        pool.shutdown(wait=False)  # Ctrl-C should not have to wait for the answers.


def steady_speed(streams: Sequence[Sequence[float]]) -> float:
    """Return the streams' combined tokens per second, over the period in which all of them were decoding.

    Each stream is given as the arrival times of its tokens. Raises CommandError if there was no such period.
    """
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    spans = [[moment for moment in times if start <= moment <= end] for times in streams]
    if any(len(set(span)) < 2 for span in spans):
        raise CommandError(
            f"the {len(streams)} clients were never all decoding at once; "
            "use fewer --clients or more --max-tokens, or raise the server's --max-running or --memory"
        )
    return sum((len(span) - 1) / (span[-1] - span[0]) for span in spans)


def arrival_times(
    client: Client,
    prompt: Sequence[int],
    output_tokens: int,
    cached_tokens: int | None = None,
    traffic: Traffic = ORDINARY,
) -> list[float]:
    """Generate `output_tokens` tokens after `prompt`, and return the time at which each one arrived.

    Decoding has no draft. Raises CommandError if the answer is shorter, or if `cached_tokens` is given and
    another number of the prompt's tokens came from the prefix cache.
    """
    # Tokens are counted by their log-probabilities, because a token may have no text.
    body = {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "logprobs": 0, **traffic.sampling}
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
