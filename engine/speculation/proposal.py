"""The interface of a proposer, and the draft tokens that the proposers offer for one job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import eq, mul
from typing import NamedTuple

from engine.programs.program import Shape
from engine.scheduling.job import Job, Step
from engine.speculation.acceptance import Acceptance, Scores
from engine.speculation.sampled_scores import as_sampled, chain_as_sampled

Path = tuple[int, ...]  # Draft tokens that follow a job's last known token, in order.


class Candidate(NamedTuple):
    """A token that a proposer offers for one position, and the proposer's own probability for it (`score`)."""

    token: int
    score: float  # Above 0 and up to 1.


class Chain(NamedTuple):
    """Tokens that are each the only candidate after those before them, with the log-odds of their scores."""

    tokens: list[int]
    log_odds: list[float]


@dataclass(eq=False)
class Proposal:
    """A job's draft tokens for one step, from all proposers: the candidates that may follow each path of its tree.

    A draft model fills `levels` with up to `max_levels` lists, one for each position. What a list may follow depends on
    the kind of model:

    - By default, only the first candidates of the lists before it (`best_path`).
    - With `branches`, any path of the right length.
    - With `after`, the list only marks the position as drafted. `after(depth, token)` gives the candidates for
      `levels[depth]`, from a depth of 1, when `token` is their parent. The model may not have offered that token.

    The lookup sets `lookup`, which gives its candidates after any path. In a long copy it also sets `chain`, which has
    the same candidates for `max_levels` + 1 positions, in a form that is much quicker to rank and to learn from.
    """

    job: Job
    max_levels: int
    acceptance: Acceptance
    min_chance: Callable[[Sequence[float], int], float] = lambda chances, passes: 0.0  # See `Pace.min_chance`.
    levels: list[Sequence[Candidate]] = field(default_factory=list)
    branches: bool = False
    after: Callable[[int, int], Sequence[Candidate]] | None = None
    lookup: Callable[[Path], Sequence[Candidate]] | None = None
    chain: Chain | None = None
    passes: int = 0  # How many times the draft model ran, if it drafts one position after another.
    _lookup_scores: dict[Path, Scores] = field(default_factory=dict)
    _chain_log_odds: Sequence[float] = ()  # As sampled. `chain_chances` sets them.
    _path_chances: list[float] = field(default_factory=list)  # The chance of each prefix of `best_path`.

    @property
    def best_path(self) -> list[int]:
        """The first candidate for each position."""
        return [level[0].token for level in self.levels]

    @property
    def last_token(self) -> int:
        """The first candidate of the last position drafted so far, or the job's own last token if none has been."""
        return self.levels[-1][0].token if self.levels else self.job.last_token

    @property
    def is_worth_extending(self) -> bool:
        """Whether there is room for another position, and `best_path` is likely enough for drafting it to pay."""
        is_likely = self._best_path_chance >= self.min_chance(self._path_chances, self.passes)
        return is_likely and len(self.levels) < self.max_levels

    @property
    def _best_path_chance(self) -> float:
        return self._path_chances[-1] if self._path_chances else 1.0

    def add_level(self, candidates: Sequence[Candidate]) -> None:
        """Append a draft model's candidates for the position after `best_path`, with the likeliest one first.

        That need not be the one with the best score, since a chance also depends on the lookup and on sampling noise.
        """
        path = tuple(self.best_path)
        self.levels.append(candidates)
        chances = self.chances(path)
        self.levels[-1] = ranked = sorted(candidates, key=lambda each: -chances[each.token])
        self._path_chances.append(self._best_path_chance * chances[ranked[0].token])

    def chances(self, path: Path) -> dict[int, float]:
        """Return each token that any proposer offers after `path`, with its chance if all of `path` is accepted."""
        return self.acceptance.chances(*self._scores(path))

    def chain_chances(self, chain: Chain) -> list[float]:
        """Return the chance that each prefix of the lookup's `chain` is accepted, if no draft model has offered any."""
        self._chain_log_odds = chain_as_sampled(self.job, *chain)
        return list(accumulate(self.acceptance.lone_chances(self._chain_log_odds), mul))

    def likeliest_path(self, start: Path, min_chance: float, max_tokens: int) -> list[int]:
        """Follow the likeliest tokens from `start`, for as long as the chance of them all is at least `min_chance`."""
        path, chance = list[int](), 1.0
        while len(path) < max_tokens and (chances := self.chances((*start, *path))):
            token = max(chances, key=chances.__getitem__)
            if (chance := chance * chances[token]) < min_chance:
                break
            path.append(token)
        return path

    def learn(self, tokens: Sequence[int]) -> None:
        """Update `acceptance` with each of the target's new `tokens`, and the candidates that were offered for it."""
        if self.chain and self._chain_log_odds and not self.levels:
            self.acceptance.learn_lone(self._chain_log_odds, map(eq, tokens, self.chain.tokens))
            return
        for depth, token in enumerate(tokens):
            self.acceptance.learn(*self._scores(tuple(tokens[:depth])), token)

    def _scores(self, path: Path) -> tuple[Scores, Scores]:
        """Return the draft model's scores after `path`, and the lookup's."""
        if (of_lookup := self._lookup_scores.get(path)) is None and self.lookup:
            of_lookup = self._lookup_scores[path] = as_sampled(self.job, path, dict(self.lookup(path)))
        return as_sampled(self.job, path, dict(self._of_model(path))) if self.levels else {}, of_lookup or {}

    def _of_model(self, path: Path) -> Sequence[Candidate]:
        if (depth := len(path)) >= len(self.levels):
            return ()
        if self.after and path:
            return self.after(depth, path[-1])
        follows = self.branches or all(level[0].token == token for level, token in zip(self.levels, path, strict=False))
        return self.levels[depth] if follows else ()


class Proposer:
    """A source of draft tokens. It keeps what it must remember of a job in `job.sequence.proposer_notes`."""

    is_free = False  # True if it runs no model, so that drafting takes almost no time.

    def propose(self, proposals: Sequence[Proposal], step: Step) -> None:
        """Add candidate tokens to each proposal, in one of the ways that `Proposal` describes."""
        raise NotImplementedError

    def must_run(self, job: Job) -> bool:
        """Whether a draft model must run for a job though the lookup is sure, so as not to fall too far behind."""
        return False

    def prefill(self, step: Step) -> None:
        """Let a draft model that keeps its own KV process a step's prompt tokens. By default, do nothing.

        It is called only if memory for the draft model's pass was leased with the step.
        """

    def after_step(self, shape: Shape, last_rows: Mapping[Job, int]) -> None:
        """Save what the next draft needs from the scratch of the target's step, such as its hidden state.

        `last_rows` has the batch row of the last accepted token of each job that sampled. By default, do nothing.
        """


def extend(proposals: Sequence[Proposal], next_levels: Callable[[Sequence[Proposal]], list[list[Candidate]]]) -> None:
    """Add one position at a time to each proposal, with the candidates that `next_levels` returns for it.

    All are tried once. A proposal drops out when it gets no candidate, is full, or is too unlikely to be accepted.
    """
    while proposals:
        grown = [(each, level) for each, level in zip(proposals, next_levels(proposals), strict=True) if level]
        for proposal, level in grown:
            proposal.add_level(level)
            proposal.passes += 1
        proposals = [proposal for proposal, _ in grown if proposal.is_worth_extending]
