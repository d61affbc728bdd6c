"""The lookup: it finds the text's ending earlier in the prompt or answer, and proposes what followed it there."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import exp, log, log1p
from typing import NamedTuple

from engine.scheduling.job import Job, Step
from engine.speculation.ngram_index import BYTES_PER_TOKEN, NGRAM_TOKENS, NgramIndex
from engine.speculation.proposal import Candidate, Chain, Path, Proposal, Proposer

INDEXED_TOKENS_PER_STEP = 16_384  # A longer prompt takes several steps, so that no stream waits long for it.
MIN_SPARE_TOKENS = 256  # An index has room for this many more tokens, and for an eighth more, before it is rebuilt.
MAX_FOLLOWED_TOKENS = 256  # After more new tokens than this, matches are searched for afresh.
MIN_COPY_TOKENS = 6  # A match this long means that the text is being copied.
MAX_EDIT_TOKENS = 16  # The most that an edit is expected to remove from a copy, or to add to it.
MAX_CANDIDATES = 3

# A candidate's log-odds are a weighted sum of what `_score` is given. The weights are a logistic regression on 32
# answers of SmolLM2-1.7B to model-written prompts. `Acceptance` corrects them for the model that is served.
WEIGHTS = (-2.8, 2.3, 1.1, -1.0, -0.5, 0.45)


class NgramProposer(Proposer):
    is_free = True

    def propose(self, proposals: Sequence[Proposal], step: Step) -> None:
        allowed_tokens = INDEXED_TOKENS_PER_STEP
        for proposal in proposals:
            if lookup := _lookup_for(job := proposal.job):
                start = lookup.index.length
                lookup.add(job.tokens(start, start + max(allowed_tokens, MAX_FOLLOWED_TOKENS)))
                allowed_tokens -= lookup.index.length - start
                if lookup.index.length == job.length:
                    proposal.lookup, proposal.chain = lookup.candidates, lookup.chain(proposal.max_levels + 1)


def _lookup_for(job: Job) -> "Lookup | None":
    """Return the job's lookup, or a new and larger one if that is full, or None if there is no memory for that."""
    lookup: Lookup | None = job.lookup.value
    if not lookup or lookup.index.capacity < job.length:
        capacity = job.length + job.length // 8 + MIN_SPARE_TOKENS
        lookup = job.lookup.replace(capacity * BYTES_PER_TOKEN, partial(Lookup, capacity))
    return lookup


class _Copy(NamedTuple):
    """The latest long match: where it ended in the earlier text (`source`) and in the answer (`end`)."""

    source: int
    end: int
    length: int


class _Matches(NamedTuple):
    """The earlier places that match one ending of the text: each one's length, by the position that follows it."""

    lengths: dict[int, int]
    copy: _Copy | None = None


class Lookup:
    """One job's text, with the matches of its ending, and of that ending after any draft tokens.

    An edit breaks a long match, and the few tokens after it match in many places or none. So the place where the copy
    broke off is remembered, and matches just after it count for more.
    """

    def __init__(self, capacity: int) -> None:
        self.index = NgramIndex(capacity)
        self._matches: dict[Path, _Matches] = {}

    def add(self, tokens: Sequence[int]) -> None:
        is_followed = self._matches and len(tokens) <= MAX_FOLLOWED_TOKENS
        matches = self._matches_after(tuple(tokens)) if is_followed else None
        self.index.add(tokens)
        self._matches = {(): matches or self._searched((), _Matches({}))}

    def candidates(self, path: Path) -> list[Candidate]:
        """Return the tokens that followed the matches of the text's ending after `path`, the likeliest first."""
        lengths, copy = self._matches_after(path)
        if len(lengths) == 1:  # A fast path, since most rows after an edit take it.
            [(end, length)] = lengths.items()
            resumed_length = copy.length if copy and self._resumes(copy, end, path) else 0
            return [Candidate(self._token_at(end, path), _score(length, 1, 0, 0, resumed_length))]
        scores = self._scores(path, lengths, copy)
        best = sorted(scores, key=scores.__getitem__, reverse=True)[:MAX_CANDIDATES]
        total = max(sum(map(scores.__getitem__, best)), 1.0)
        return [Candidate(token, scores[token] / total) for token in best]

    def chain(self, count: int) -> Chain | None:
        """Return what `candidates` would give for the next `count` positions, if a long copy leaves only one choice."""
        if not (match := self._long_match()) or match.source + count > self.index.length:
            return None
        bias, for_longest = WEIGHTS[:2]
        log_odds = [bias + for_longest * log1p(length) for length in range(match.length, match.length + count)]
        return Chain(self.index.tokens[match.source : match.source + count].tolist(), log_odds)

    def _long_match(self) -> _Copy | None:
        """Return the match of the text's ending, if it has only one, and that is long enough to be a copy."""
        lengths, copy = self._matches[()]
        is_long = copy and copy.end == self.index.length and copy.length >= MIN_COPY_TOKENS
        return copy if is_long and len(lengths) == 1 else None

    def _scores(self, path: Path, lengths: dict[int, int], copy: _Copy | None) -> dict[int, float]:
        """Return the score of each token that follows one of these matches. The latest comes first."""
        ends_by_token = defaultdict(list)
        for end in sorted(lengths, reverse=True):
            ends_by_token[self._token_at(end, path)].append(end)
        longest = {token: max(map(lengths.__getitem__, ends)) for token, ends in ends_by_token.items()}
        scores = {}
        for token, ends in ends_by_token.items():
            rival_length = max((length for other, length in longest.items() if other != token), default=0)
            resumed_length = copy.length if copy and any(self._resumes(copy, end, path) for end in ends) else 0
            scores[token] = _score(longest[token], len(ends), rival_length, len(lengths) - len(ends), resumed_length)
        return scores

    def _resumes(self, copy: _Copy, end: int, path: Path) -> bool:
        """Whether a match that ends at `end` would take up a copy that has just broken off."""
        added_tokens = self.index.length + len(path) - copy.end
        return 0 < added_tokens <= MAX_EDIT_TOKENS and 0 <= end - copy.source <= MAX_EDIT_TOKENS

    def _matches_after(self, path: Path) -> _Matches:
        if not (matches := self._matches.get(path) or self._copied(path)):
            lengths, copy = self._matches.get(path[:-1]) or self._matches_after(path[:-1])
            kept, longest, source = {}, 0, 0
            for end, length in lengths.items():
                if self._token_at(end, path) == path[-1]:
                    kept[end + 1] = length + 1
                    if (length + 1, end + 1) > (longest, source):
                        longest, source = length + 1, end + 1
            if longest > (MIN_COPY_TOKENS if len(lengths) == 1 else NGRAM_TOKENS[-1]):  # A search would add little.
                matches = _Matches(kept, _Copy(source, self.index.length + len(path), longest))
            else:
                matches = self._searched(path, _Matches(kept, copy))
            self._matches[path] = matches
        return matches

    def _copied(self, path: Path) -> _Matches | None:
        """Return the matches after `path` at once, if all of it continues a long copy."""
        if not (match := self._long_match()) or (source := match.source + len(path)) > self.index.length:
            return None
        if tuple(self.index.tokens[match.source : source]) != path:
            return None
        length = match.length + len(path)
        return _Matches({source: length}, _Copy(source, match.end + len(path), length))

    def _searched(self, path: Path, known: _Matches) -> _Matches:
        """Return the matches that the index has for the ending after `path`, and those where a copy may resume."""
        index, copy = self.index, known.copy
        ending, length = index.ending(path), index.length + len(path)
        lengths = index.longest_matches(ending, length)
        longest = max(lengths.values(), default=0)
        for end, matched in known.lengths.items():
            if matched >= longest:
                lengths[end] = matched
        if copy and length - copy.end <= MAX_EDIT_TOKENS:
            before = index.tokens[copy.source - 1 : min(copy.source + MAX_EDIT_TOKENS, index.length - 1)].tolist()
            last = ending[-1]
            for end, token in enumerate(before, copy.source):
                if token == last:
                    if end not in lengths:
                        lengths[end] = index.match_length(ending, end)
                elif length == copy.end + 1 and end <= copy.source + 1:
                    lengths.setdefault(end, 0)  # Nothing matches yet if a token was inserted or replaced.
        longest, source = max(zip(lengths.values(), lengths, strict=True), default=(0, 0))
        return _Matches(lengths, _Copy(source, length, longest) if longest >= MIN_COPY_TOKENS else copy)

    def _token_at(self, position: int, path: Path) -> int:
        """Return a token of the text or, if the text is looping and a match has run past its end, of `path`."""
        return self.index.tokens[position] if position < self.index.length else path[position - self.index.length]


def _score(longest: int, agreeing: int, rival_length: int, disagreeing: int, resumed_length: int) -> float:
    """Estimate the probability that a token comes next, by logistic regression.

    The token follows `agreeing` matches, of up to `longest` tokens. Other tokens follow `disagreeing` matches, of up to
    `rival_length`. `resumed_length` is the length of the broken copy that it would resume, or 0.
    """
    bias, for_longest, for_agreeing, for_rival, for_disagreeing, for_resumed = WEIGHTS
    log_odds = bias + for_longest * log1p(longest) + for_agreeing * log(agreeing) + for_resumed * log1p(resumed_length)
    if disagreeing:
        log_odds += for_rival * log1p(rival_length) + for_disagreeing * log1p(disagreeing)
    return 1 / (1 + exp(-log_odds))
