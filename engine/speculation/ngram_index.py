"""An index of a text's n-grams, which finds where the text's ending occurred before, in constant time."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import numpy as np

NGRAM_TOKENS = (1, 2, 4, 8, 16)  # The lengths that are indexed.
MAX_OCCURRENCES, MAX_PROBES = 8, 32  # Of one length, in one search.
MAX_MATCH_TOKENS = 64  # A match is measured back only this far.
BYTES_PER_TOKEN = 4 + len(NGRAM_TOKENS) * (4 + 2)  # The token, and for each length a link and half a table entry.
_MIN_VECTORISED_TOKENS = 64
_MAX_UNLINKED_TOKENS = 256
# An n-gram's hash is the sum of its tokens, from the last back, times these odd numbers of 36 bits. So one running sum
# gives the hashes of all lengths.
_FACTORS = [pow(0x9E3779B97F4A7C15, power + 1, 2**64) >> 28 | 1 for power in range(NGRAM_TOKENS[-1])]
_DROPPED_BITS = 12


class NgramIndex:
    """Hash chains, as in zlib, for each length of n-gram. They hold up to `capacity` tokens.

    An occurrence is named by its end: the position of the token that follows it. For each length, a table has the
    latest end for each hash, and a list links each end to the one before it with the same hash. 0 means none.

    New tokens are linked only when a search needs them, or many have gathered, since a long copy makes no searches.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length, self._buckets = capacity, 0, capacity // 2 + 1
        self._linked_tokens = 0
        self._tokens = np.zeros(capacity, np.uint32)
        self._latest = np.zeros((len(NGRAM_TOKENS), self._buckets), np.int32)
        self._previous = np.zeros((len(NGRAM_TOKENS), capacity + 1), np.int32)
        # Single items are several times faster to reach through a memoryview.
        self.tokens = self._tokens.data
        self._chains = [(heads.data, links.data) for heads, links in zip(self._latest, self._previous, strict=True)]

    def add(self, tokens: Sequence[int]) -> None:
        start, self.length = self.length, self.length + len(tokens)
        self.tokens[start : self.length] = array("I", tokens)
        if self.length - self._linked_tokens > _MAX_UNLINKED_TOKENS:
            self._link()

    def ending(self, further: Sequence[int]) -> list[int]:
        """Return the last `MAX_MATCH_TOKENS` of the text, as it would be with `further` tokens."""
        known = self.tokens[max(self.length - MAX_MATCH_TOKENS, 0) : self.length].tolist()
        return [*known, *further][-MAX_MATCH_TOKENS:]

    def longest_matches(self, ending: Sequence[int], stop: int) -> dict[int, int]:
        """Return the latest occurrences before `stop` of the longest indexed n-gram that `ending` ends with.

        The result maps the end of each to its `match_length`.
        """
        if self._linked_tokens < self.length:
            self._link()
        matches: dict[int, int] = {}
        for tier, bucket in reversed([*enumerate(self._buckets_of(ending))]):
            latest, previous = self._chains[tier]
            end = latest[bucket]
            for _ in range(MAX_PROBES):
                if not end or len(matches) == MAX_OCCURRENCES:
                    break
                may_match = end < stop and self.tokens[end - 1] == ending[-1]  # Most others only share the hash.
                if may_match and (length := self.match_length(ending, end)) >= NGRAM_TOKENS[tier]:
                    matches[end] = length
                end = previous[end]
            if matches:
                return matches
        return {}

    def match_length(self, ending: Sequence[int], end: int) -> int:
        """Return how many of the last tokens of `ending` equal those just before position `end`."""
        length, limit, tokens = 0, min(len(ending), end), self.tokens
        while length < limit and tokens[end - 1 - length] == ending[-1 - length]:
            length += 1
        return length

    def _buckets_of(self, ending: Sequence[int]) -> list[int]:
        """Return the hash table's slot for each indexed n-gram that `ending` ends with, the shortest first."""
        sums, buckets = [*accumulate(map(mul, _FACTORS, reversed(ending)))], self._buckets
        tiers = NGRAM_TOKENS if len(sums) == NGRAM_TOKENS[-1] else [each for each in NGRAM_TOKENS if each <= len(sums)]
        return [(sums[length - 1] >> _DROPPED_BITS) % buckets for length in tiers]

    def _link(self) -> None:
        """Link the n-grams that end in the new tokens into their chains."""
        start, self._linked_tokens = self._linked_tokens, self.length
        if self.length - start >= _MIN_VECTORISED_TOKENS:
            self._link_many(start)
            return
        ending = self.tokens[max(start - NGRAM_TOKENS[-1], 0) : start].tolist()
        for end, token in enumerate(self.tokens[start : self.length], start + 1):
            ending.append(token)
            for bucket, (latest, previous) in zip(self._buckets_of(ending), self._chains, strict=False):
                previous[end], latest[bucket] = latest[bucket], end

    def _link_many(self, start: int) -> None:
        """Link the n-grams that end after `start` into their chains, as `_link` does one at a time."""
        ends = np.arange(start + 1, self.length + 1)
        mixed = np.zeros(len(ends), np.uint64)
        for length in range(1, NGRAM_TOKENS[-1] + 1):
            if ends[0] < length:
                ends, mixed = ends[1:], mixed[1:]
            mixed += self._tokens[ends[0] - length : self.length + 1 - length] * np.uint64(_FACTORS[length - 1])
            if length in NGRAM_TOKENS:
                tier = NGRAM_TOKENS.index(length)
                keys = np.sort(((mixed >> _DROPPED_BITS) % self._buckets).astype(np.int64) << 32 | ends)
                buckets, sorted_ends = keys >> 32, keys & 0xFFFFFFFF
                is_last = np.append(buckets[1:] != buckets[:-1], True)
                links = np.where(np.roll(is_last, 1), self._latest[tier, buckets], np.roll(sorted_ends, 1))
                self._previous[tier, sorted_ends] = links
                self._latest[tier, buckets[is_last]] = sorted_ends[is_last]
