"""Parkade's speeds deep in a context, as a client sees them."""

import itertools
import time

from api.client.connection import Client
from api.client.measure import ORDINARY, Traffic, arrival_times, steady_speed


class DeepContext:
    """Prefills a long prompt once, and then measures continuations of it, which find it in the prefix cache."""

    def __init__(self, client: Client, depth_tokens: int, traffic: Traffic = ORDINARY) -> None:
        self._client, self._traffic, self._context = client, traffic, traffic.prompt(client, depth_tokens)
        self._first_tokens = itertools.count()  # No two continuations start alike, so none finds another in the cache.
        # The server saves recurrent state just before a prompt's last token, so this prompt has one token more.
        arrival_times(client, self._continued(1), 1)

    def prefill_speed(self, prompt_tokens: int) -> float:
        prompt = self._continued(prompt_tokens)
        sent = time.perf_counter()
        return prompt_tokens / (arrival_times(self._client, prompt, 1, len(self._context))[0] - sent)

    def decode_speed(self, output_tokens: int) -> float:
        times = arrival_times(self._client, self._continued(1), output_tokens, len(self._context), self._traffic)
        return steady_speed([times])

    def _continued(self, tokens: int) -> list[int]:
        return [*self._context, next(self._first_tokens), *self._traffic.prompt(self._client, tokens - 1)]
