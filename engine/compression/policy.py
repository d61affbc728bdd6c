"""Whether a prompt is compressed, and to how many tokens. It is arithmetic, so planning shares it."""

from engine.request import CompressionMode
from engine.scheduling.arrival import ASSURED_OUTPUT_TOKENS, Arrival

LEAST_ALLOWANCE_TOKENS = 32  # About one sentence. The ratio is a cap, so a text that it leaves less of stays whole.
OUTPUT_SHARE = 1 / 8  # Of what fits, left for the answer when that sets the size.


class Policy:
    def __init__(self, arrival: Arrival, threshold_tokens: int) -> None:
        self._arrival, self._threshold = arrival, threshold_tokens

    def fits(self, prompt_tokens: int, max_tokens: int | None) -> bool:
        return prompt_tokens <= self._arrival.max_prompt_tokens(max_tokens)

    def applies(self, mode: CompressionMode, prompt_tokens: int, max_tokens: int | None) -> bool:
        return mode == "always" or prompt_tokens > self._threshold or not self.fits(prompt_tokens, max_tokens)

    def allowance_tokens(self, bulk_tokens: int, whole_tokens: int, ratio: float, max_tokens: int | None) -> int:
        """What may be kept of the bulk, beside what stays whole. With 0, compression is of no use."""
        longest = self._arrival.max_prompt_tokens(max_tokens)
        total = min(self._arrival.max_ctx, self._arrival.capacity_tokens)
        output = min(max_tokens or total, max(int(OUTPUT_SHARE * total), min(ASSURED_OUTPUT_TOKENS, total // 2)))
        room = max(min(longest, total - output), min(longest, whole_tokens + LEAST_ALLOWANCE_TOKENS)) - whole_tokens
        allowance = min(int(ratio * bulk_tokens), room)
        return allowance if allowance >= LEAST_ALLOWANCE_TOKENS else 0
