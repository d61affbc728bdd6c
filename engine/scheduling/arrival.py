"""The decision on arrival. It is made as if the request were alone, so that load never changes the outcome."""

from engine.errors import Trouble, Unserved
from engine.memory.ledger import Shortfall
from engine.memory.pool import MemoryPool
from engine.programs.operands import PAGE_TOKENS
from engine.programs.program import Shape
from engine.settings import EngineSettings
from engine.units import MIB, ceil_div

ASSURED_OUTPUT_TOKENS = 256  # Clients ask for 32,000 or for no limit, so `max_tokens` itself cannot be reserved.
LEAST_CHUNK_TOKENS = 32  # Below this, prefill is a crawl.


class Arrival:
    def __init__(self, pool: MemoryPool, settings: EngineSettings, trained_tokens: int) -> None:
        self._pool = pool
        self.least_chunk_tokens = min(LEAST_CHUNK_TOKENS, settings.ubatch_size)

        # The dearest step that a request may be unable to avoid. Whoever has room for it can always advance alone.
        shapes = {Shape.holding(rows + 1, outputs) for rows in range(self.least_chunk_tokens) for outputs in (0, 1)}
        self.least_step = max(sorted(shapes), key=pool.scratch_bytes)
        spare_bytes = pool.ledger.budget_bytes - sum(pool.cost(1, 0, self.least_step).values())
        self.capacity_tokens = pool.pages.pages_within(spare_bytes) * PAGE_TOKENS
        if settings.max_ctx == "fit":  # If nothing fits at all, let the refusal be about memory.
            self.max_ctx = min(self.capacity_tokens, trained_tokens) or trained_tokens
        else:
            self.max_ctx = settings.max_ctx or trained_tokens

    def max_prompt_tokens(self, max_tokens: int | None = None) -> int:
        """The longest prompt that is served."""
        if self.max_ctx <= self.capacity_tokens:
            return self.max_ctx
        return max(self.capacity_tokens + 1 - min(max_tokens or self.max_ctx, ASSURED_OUTPUT_TOKENS), 0)

    def shortfall(self, prompt_tokens: int, output_tokens: int) -> Shortfall | None:
        # The last token of the output is sent, but never stored.
        return self._pool.shortfall(1, ceil_div(prompt_tokens + output_tokens - 1, PAGE_TOKENS), self.least_step)

    def assured_tokens(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """The output that must fit for the request to be served."""
        return min(self._wanted_tokens(prompt_tokens, max_tokens), ASSURED_OUTPUT_TOKENS)

    def grant(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """The output limit that this request gets. Raises Unserved if it is refused."""
        if prompt_tokens > self.max_ctx:
            message = f"prompt is too long: {prompt_tokens} tokens > {self.max_ctx} maximum"
            raise Unserved(Trouble.CONTEXT_EXCEEDED, message, prompt_tokens=prompt_tokens, max_ctx=self.max_ctx)
        assured = self.assured_tokens(prompt_tokens, max_tokens)
        if shortfall := self.shortfall(prompt_tokens, assured):
            longest = self.max_prompt_tokens(max_tokens)
            raise Unserved(
                Trouble.NEVER_FITS,
                f"a prompt of {prompt_tokens} tokens and {assured} of output need {shortfall}. "
                + (f"The longest prompt that fits is {longest} tokens: shorten it, or " if longest else "To serve it, ")
                + remedy(shortfall),
                needed_bytes=shortfall.needed_bytes,
                available_bytes=shortfall.available_bytes,
                max_prompt_tokens=longest,
                setting="--memory",
            )
        return min(self._wanted_tokens(prompt_tokens, max_tokens), self.capacity_tokens + 1 - prompt_tokens)

    def _wanted_tokens(self, prompt_tokens: int, max_tokens: int | None) -> int:
        return min(max_tokens or self.max_ctx, max(self.max_ctx - prompt_tokens, 1))


def remedy(shortfall: Shortfall) -> str:
    return f"raise --memory to {ceil_div(shortfall.needed_bytes, MIB)}MiB"
