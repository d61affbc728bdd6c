"""The decision on arrival: what of a request is to be compressed, and what has been already."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from engine.compression.history import History, digests_of
from engine.compression.outline import outline_of
from engine.compression.policy import Policy
from engine.compression.scorer import Scorer
from engine.compression.task import Contents, Cutting, Task, with_contents
from engine.request import CompressionUse, Request
from engine.scheduling.job import Compression
from engine.settings import EngineSettings
from engine.text import Tokenizer


class Compressor:
    def __init__(self, scorer: Scorer, tokenizer: Tokenizer, policy: Policy, settings: EngineSettings) -> None:
        self._scorer, self._tokenizer, self._policy, self._settings = scorer, tokenizer, policy, settings
        self._history = History()

    def begin(self, request: Request) -> Compression | None:
        """None if the prompt is to be served, or refused, as it is. Blocks; raises BadRequest."""
        source, mode = request.source, request.prefill_compression or self._settings.prefill_compression
        if source is None or mode == "off" or (source.has_tools and mode != "always"):
            return None
        ratio, max_tokens = request.prefill_keep_ratio or self._settings.prefill_keep_ratio, request.max_tokens
        remembers = request.cache_prompt and not self._settings.no_prefix_cache
        digests = digests_of(source.messages, ratio) if remembers else []
        settled, earlier = self._history.recall(digests)
        if mode == "always" and settled == len(digests) and not earlier:  # The same request, but served by `auto`.
            settled = 0
        [whole] = request.prompts
        prompt = source.encode(with_contents(source.messages, earlier)) if earlier else whole

        def finish(compression: Compression, contents: Contents, tokens: Sequence[int], old: Contents) -> None:
            contents = {**old, **contents}
            if digests:
                self._history.remember(digests[-1], contents)
            kept = [contents[index] for index in sorted(contents)] if request.return_kept else None
            compression.use, compression.prompt = CompressionUse(len(whole), len(tokens), kept), tokens

        # Old turns stay as they were, unless the prompt cannot be served so. Then all but the question is bulk.
        fits = self._policy.fits(len(prompt), max_tokens)
        tries = [(settled, earlier, len(prompt), False), *[(0, {}, len(whole), True)] * (not fits)]
        for first, old, tokens, takes_short in tries if self._policy.applies(mode, len(prompt), max_tokens) else ():
            messages = with_contents(source.messages, old)
            outline = outline_of(messages, self._tokenizer.specials, settled=first, takes_short=takes_short)
            if not outline.bulk or (ratio == 1 and fits):
                continue
            cutting = Cutting(replace(source, messages=messages), outline)
            staying = len(cutting.encode(cutting.keeping(())))
            if allowance := self._policy.allowance_tokens(tokens - staying, staying, ratio, max_tokens):
                then = partial(finish, old=old)
                return Task(cutting, self._scorer, self._tokenizer, allowance, staying + allowance, then)

        as_before = Compression(len(prompt))
        if fits:
            finish(as_before, {}, prompt, earlier)
        return as_before if fits and earlier else None
