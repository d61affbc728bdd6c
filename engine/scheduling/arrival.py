"""Decides whether a new request is served or refused, and with what output limit.

The decision is made as if the request were alone on the server, so that load never changes the outcome.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine.errors import Trouble, Unserved
from engine.memory.encoding import EncodingPool
from engine.memory.ledger import Item, Shortfall
from engine.memory.pages import PageCounts, PagePools
from engine.memory.pool import MemoryPool
from engine.models.partition import MAIN
from engine.programs.kv_config import CacheType, KVConfig
from engine.programs.operands import PageKind
from engine.programs.program import Shape
from engine.protocol.images import PromptImages
from engine.scheduling.remedies import Alternatives, Remedy
from engine.scheduling.sharing import fallback_shapes, whole_shapes
from engine.settings import EngineSettings

ASSURED_OUTPUT_TOKENS = 256  # Clients ask for 32,000 or for no limit, so `max_tokens` itself cannot be reserved.
MIN_CHUNK_TOKENS = 32  # With smaller chunks, prefill is too slow to be of use.
# Most accurate first, as measured in docs/models.md. Any other type is both larger and less accurate than one of these.
ADVISED_CACHE_TYPES = [CacheType[f"kvarn{bits}"] for bits in range(8, 1, -1)]


def capacity_tokens(pool: MemoryPool, ubatch_size: int, page_bytes: Mapping[PageKind, int] | None = None) -> int:
    """Return how many tokens of KV one request alone can hold on the pool's device, in whole pages.

    It assumes a parked draft, and a prefill chunk of 32 tokens or `ubatch_size` if less. `page_bytes` replaces the size
    of each kind of page, to price other KV cache types. An encoder needs the scratch for its whole input instead.
    """
    chunk_tokens = min(MIN_CHUNK_TOKENS, ubatch_size)
    pages = pool.page_pools if page_bytes is None else PagePools(pool.ledger, page_bytes)

    def tokens_beside(shapes: frozenset[Shape]) -> int:
        return pages.tokens_within(pool.room_for_pages_bytes(shapes), chunk_tokens)

    if not pool.model.reads_whole:
        return tokens_beside(fallback_shapes(1, chunk_tokens))
    lengths = range(1, (pool.model.max_positions or pool.model.context_tokens) + 1)
    return bisect_left(lengths, True, key=lambda tokens: tokens_beside(whole_shapes(tokens)) < tokens)


class Arrival:
    """Checks a request against the context limit and against the memory that it would have alone."""

    def __init__(
        self,
        pools: Sequence[MemoryPool],
        settings: EngineSettings,
        trained_tokens: int,
        alternatives: Alternatives,
        encoding: EncodingPool | None = None,
        images: PromptImages | None = None,
    ) -> None:
        """With `images`, the checks are those for a request that has them.

        Its embeddings must fit beside the target. They and its KV must also fit beside the encoder, with the target
        parked, since the KV may be cached up to an image, and a preempted request encodes its images again.
        """
        self._pools, self._settings, self._alternatives, self._encoding = pools, settings, alternatives, encoding
        main = pools[MAIN]
        self._main_device, self._tail_tokens = main.ledger.device, settings.kv_tail_tokens
        image_tokens = images.min_step_tokens if images else 0
        self.min_chunk_tokens = max(min(MIN_CHUNK_TOKENS, settings.chunk_tokens), image_tokens)
        # A request that fits beside the largest scratch of these steps can always run alone.
        self.min_steps = fallback_shapes(1, self.min_chunk_tokens)

        self._embeddings: dict[Item, int] = {}
        self._while_encoding: dict[Item, int] = {}
        if images:
            assert encoding is not None
            self._embeddings = {Item.IMAGES: encoding.embedding_bytes(images)}
            state = {Item.RECURRENT: main.recurrent_bytes, **main.fixed_sizes}
            self._while_encoding = encoding.max_needs(images) | self._embeddings | state
            self.capacity_tokens = self._capacity_beside_images()
        else:
            self.capacity_tokens = min(capacity_tokens(pool, settings.chunk_tokens) for pool in pools)

        if settings.max_ctx == "fit":  # If nothing fits at all, let the refusal be about memory.
            self.max_ctx = min(self.capacity_tokens, trained_tokens) or trained_tokens
        else:
            self.max_ctx = settings.max_ctx or trained_tokens
        model = main.model
        self.max_ctx = min(self.max_ctx, model.max_positions or self.max_ctx)
        self.is_pooled, self.reads_whole = model.pooling is not None, model.reads_whole

    def steps_for(self, prompt_tokens: int) -> frozenset[Shape]:
        """Return the shapes of the steps that a request with this prompt may be unable to avoid when it runs alone."""
        return whole_shapes(prompt_tokens) if self.reads_whole else self.min_steps

    def with_images(self, images: PromptImages | None) -> "Arrival":
        """Return the checks for a request with these images. Its context limit is the same as for text."""
        if images is None:
            return self
        settings = replace(self._settings, max_ctx=self.max_ctx)
        alternatives = replace(self._alternatives, fit_ctx_tokens=0, no_draft_tokens=0)  # Those figures are for text.
        return Arrival(self._pools, settings, self.max_ctx, alternatives, self._encoding, images)

    def max_prompt_tokens(self, max_tokens: int | None = None) -> int:
        """Return the length of the longest prompt that the context limit and memory allow a request that runs alone.

        If memory is the tighter limit, room is left for `max_tokens` of output, but for at most 256 tokens.
        """
        if self.max_ctx <= self.capacity_tokens or self.is_pooled:
            return min(self.max_ctx, self.capacity_tokens)
        return max(self.capacity_tokens + 1 - min(max_tokens or self.max_ctx, ASSURED_OUTPUT_TOKENS), 0)

    def pages_for(self, tokens: int) -> PageCounts:
        """Return the fewest pages of each kind with which a request alone can compute this many tokens."""
        return self._pools[MAIN].page_pools.pages_for(tokens, self.min_chunk_tokens)

    def shortfall(self, prompt_tokens: int, output_tokens: int) -> Shortfall | None:
        """Return the needed and available bytes of the first device that could not hold this request alone, or None."""
        return next(iter(self.shortfalls(prompt_tokens, output_tokens)), None)

    def shortfalls(self, prompt_tokens: int, output_tokens: int) -> list[Shortfall]:
        """Return the needed and available bytes of each device that could not hold this request alone."""
        # The last token of the output is sent, but never stored.
        pages = self.pages_for(prompt_tokens + output_tokens - 1)
        costs = [pool.cost(1, pages, pool.costliest(self.steps_for(prompt_tokens))) for pool in self._pools]
        if self._while_encoding:
            encoding = self._while_encoding | self._pools[MAIN].page_pools.items_for(pages)
            costs[MAIN] = max(costs[MAIN] | self._embeddings, encoding, key=lambda cost: sum(cost.values()))
        shortfalls = (pool.ledger.shortfall(cost) for pool, cost in zip(self._pools, costs, strict=True))
        return list(filter(None, shortfalls))

    def assured_tokens(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """Return how many output tokens must fit in memory for the request to be served.

        That is the least of 256, `max_tokens`, and what the context leaves after the prompt, but at least 1.
        """
        return min(self._wanted_tokens(prompt_tokens, max_tokens), ASSURED_OUTPUT_TOKENS)

    def grant(self, prompt_tokens: int, max_tokens: int | None, *, has_tools: bool = False) -> int:
        """Return the request's output limit: what the context and memory hold, or `max_tokens` if that is lower.

        Raises Unserved if the prompt exceeds the context, or does not fit in memory with up to 256 tokens of its
        output. With `has_tools`, the second is reported as an exceeded context too, so that a coding client shortens
        its history.
        """
        if prompt_tokens > self.max_ctx:
            message = _too_long(prompt_tokens, self.max_ctx)
            raise Unserved(Trouble.CONTEXT_EXCEEDED, message, prompt_tokens=prompt_tokens, max_ctx=self.max_ctx)
        assured = self.assured_tokens(prompt_tokens, max_tokens)
        if refusal := self.refusal(prompt_tokens, assured, self.max_prompt_tokens(max_tokens)):
            if not has_tools or (self._embeddings and not self.max_prompt_tokens(max_tokens)):
                raise refusal
            # A coding agent shortens its history when it reads these words, and gives up on a 503.
            message = f"{_too_long(prompt_tokens, self.max_prompt_tokens(max_tokens))}. In memory, {refusal}"
            details = {**refusal.details, "prompt_tokens": prompt_tokens, "max_ctx": self.max_ctx}
            raise Unserved(Trouble.CONTEXT_EXCEEDED, message, retry_after_s=None, **details)
        return min(self._wanted_tokens(prompt_tokens, max_tokens), self.capacity_tokens + 1 - prompt_tokens)

    def refusal(self, prompt_tokens: int, output_tokens: int, longest_prompt_tokens: int) -> Unserved | None:
        """Return the error for a request too large for memory even alone, or None if it fits.

        The error gives figures and remedies. `longest_prompt_tokens` is only quoted in it, as the longest prompt that
        fits.
        """
        if not (shortfall := self.shortfall(prompt_tokens, output_tokens)):
            return None
        remedies = self._remedies(prompt_tokens + output_tokens, self.shortfalls(prompt_tokens, output_tokens))
        advice = self._alternatives.advice(remedies)
        if Item.ENCODER in shortfall.items:
            fix = "To serve it, send smaller images, or lower --image-max-tokens"
            fix += f", or {advice}" if advice else ""
        elif longest_prompt_tokens > 0:
            fix = f"The longest prompt that fits is {longest_prompt_tokens} tokens: shorten it"
            fix += f", or {advice}" if advice else ""
        else:
            fix = f"To serve it, {advice or 'ask for less output, or choose a smaller model'}"
        settings = [each.setting for each in remedies]
        need = "needs" if self.is_pooled else f"and {output_tokens} of output need"
        return Unserved(
            Trouble.NEVER_FITS,
            f"a prompt of {prompt_tokens} tokens {need} {shortfall}. {fix}",
            needed_bytes=shortfall.needed_bytes,
            available_bytes=shortfall.available_bytes,
            max_prompt_tokens=longest_prompt_tokens,
            setting=settings[0] if settings and "--memory" not in settings else "--memory",
        )

    def context_advice(self, wanted_tokens: int) -> str | None:
        """Return None if memory holds a context this long, or else a sentence on what it holds and what would help."""
        if not (shortfalls := self.shortfalls(wanted_tokens, 1)):
            return None
        problem = f"memory holds {self.capacity_tokens:,} tokens of the context of {wanted_tokens:,}"
        if advice := self._alternatives.advice(self._remedies(wanted_tokens, shortfalls)):
            return f"{problem}; to reach it, {advice}"
        if self._alternatives.fit_ctx_tokens > self.capacity_tokens:
            return f"{problem}; no one setting reaches it, and --fit-ctx reaches {self._alternatives.fit_ctx_tokens:,}"
        return f"{problem}; no one setting reaches it"

    def _capacity_beside_images(self) -> int:
        rooms = [pool.room_for_pages_bytes(self.min_steps) for pool in self._pools]
        beside_encoder_bytes = self._pools[MAIN].ledger.budget_bytes - sum(self._while_encoding.values())
        rooms[MAIN] = min(rooms[MAIN] - self._embeddings[Item.IMAGES], beside_encoder_bytes)
        sites = zip(self._pools, rooms, strict=True)
        return min(pool.page_pools.tokens_within(room, self.min_chunk_tokens) for pool, room in sites)

    def _remedies(self, tokens: int, shortfalls: Sequence[Shortfall]) -> list[Remedy]:
        smaller_cache = None if self._embeddings else self._smaller_cache(tokens)
        return self._alternatives.remedies(tokens, smaller_cache, shortfalls, self._main_device)

    def _smaller_cache(self, tokens: int) -> KVConfig | None:
        """Return the most accurate quantised KV cache types with which `tokens` fit on every device, or None."""
        if self.reads_whole:  # Its keys and values are always f16.
            return None
        for kv_config in (KVConfig.of(each, each, self._tail_tokens) for each in ADVISED_CACHE_TYPES):
            sizes = [(pool, pool.shard.page_bytes_with(kv_config)) for pool in self._pools]
            chunk = self.min_chunk_tokens
            if all(size is not None and capacity_tokens(pool, chunk, size) >= tokens for pool, size in sizes):
                return kv_config
        return None

    def _wanted_tokens(self, prompt_tokens: int, max_tokens: int | None) -> int:
        return min(max_tokens or self.max_ctx, max(self.max_ctx - prompt_tokens, 1))


def _too_long(prompt_tokens: int, max_prompt_tokens: int) -> str:
    return f"prompt is too long: {prompt_tokens} tokens > {max_prompt_tokens} maximum"
