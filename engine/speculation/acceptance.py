"""Learns how likely a draft token is to be accepted, from the scores that the proposers gave it."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, auto
from math import exp, log
from operator import mul
from typing import NamedTuple

MIN_SCORE = 1e-4
SURE_LOG_ODDS = log((1 - MIN_SCORE) / MIN_SCORE)  # Those of the highest score that is believed.
SHARED_RATE = 0.01  # The learning rate of the weights that all answers share.
ANSWER_RATE = 0.05  # The learning rate of one answer's own bias, which has only a few dozen tokens to learn from.
NEARLY_CERTAIN = 0.95
FIRST_SURPRISES, FIRST_CERTAIN_TOKENS = 1.0, 30.0  # A prior: one miss in 30 nearly certain tokens.
KEPT_SHARE = 0.997  # Those two counts decay by this factor at each nearly certain token.

Scores = Mapping[int, float]  # A proposer's own probability for each token that it offers for one position.


class Source(IntEnum):
    """Whose scores a chance is estimated from."""

    MODEL = auto()
    LOOKUP = auto()
    BOTH = auto()


# A bias, and then a weight for the log-odds of each score, the lookup's first.
FIRST_WEIGHTS = {Source.MODEL: (0.0, 1.0), Source.LOOKUP: (0.0, 1.0), Source.BOTH: (0.5, 0.1, 1.0)}


class _Estimate(NamedTuple):
    """One token's regression. Its chance is `regressed` times the `share` that other tokens leave to it."""

    token: int
    source: Source
    inputs: Sequence[float]
    regressed: float
    share: float


class Calibration:
    """The weights of a logistic regression for each `Source`, which all answers share and go on improving."""

    def __init__(self) -> None:
        self.weights = {source: list(weights) for source, weights in FIRST_WEIGHTS.items()}


class Acceptance:
    """Turns the scores of a draft model and of the lookup into one chance for each token, for one answer.

    The answer adds a bias of its own to the shared `calibration`, since some answers are far easier to guess. It also
    counts how often a nearly certain token was wrong, as at an edit in a copy. No score foretells that, and it decides
    how deep a tree should go, so no token is taken to be likelier than that record allows.
    """

    def __init__(self, calibration: Calibration | None = None) -> None:
        self._weights = (calibration or Calibration()).weights
        self._biases = dict.fromkeys(Source, 0.0)
        self._surprises, self._certain_tokens = FIRST_SURPRISES, FIRST_CERTAIN_TOKENS

    def chances(self, of_model: Scores, of_lookup: Scores) -> dict[int, float]:
        """Return, for each token that either offers, the chance that the target samples it at this position."""
        if not of_model:
            return dict(zip(of_lookup, self.lone_chances(map(_log_odds, of_lookup.values())), strict=True))
        limit = 1 - self._surprises / self._certain_tokens
        return {each.token: min(each.regressed * each.share, limit) for each in self._estimates(of_model, of_lookup)}

    def lone_chances(self, score_log_odds: Iterable[float]) -> list[float]:
        """Return the chances of tokens that the lookup offers where no model does, from their scores' log-odds."""
        bias, weight = self._weights[Source.LOOKUP]
        bias, limit = bias + self._biases[Source.LOOKUP], 1 - self._surprises / self._certain_tokens
        chances = [_logistic(bias + weight * log_odds) for log_odds in score_log_odds]
        return [chance if chance < limit else limit for chance in chances]

    def learn(self, of_model: Scores, of_lookup: Scores, sampled: int) -> None:
        """Move the weights by one step of gradient descent, given the token that the target sampled."""
        if of_model:
            for token, source, inputs, regressed, share in self._estimates(of_model, of_lookup):
                self._count_if_certain(regressed * share, token == sampled)
                if source is not Source.MODEL or sampled not in of_lookup:
                    self._descend(source, inputs, (token == sampled) - regressed)
        # The lookup's own regression learns beside a model too, since it decides whether the model runs.
        hits = [token == sampled for token in of_lookup]
        self.learn_lone(map(_log_odds, of_lookup.values()), hits, counts_surprises=not of_model)

    def learn_lone(
        self, score_log_odds: Iterable[float], hits: Iterable[bool], *, counts_surprises: bool = True
    ) -> None:
        """Move the weights of `lone_chances` by one step for each of `hits`, which say whether a token was sampled."""
        weights, own_bias = self._weights[Source.LOOKUP], self._biases[Source.LOOKUP]
        for log_odds, is_hit in zip(score_log_odds, hits, strict=False):
            regressed = _logistic(own_bias + weights[0] + weights[1] * log_odds)
            if counts_surprises:
                self._count_if_certain(regressed, is_hit)
            error = is_hit - regressed
            own_bias += ANSWER_RATE * error
            weights[0] += SHARED_RATE * error
            weights[1] += SHARED_RATE * error * log_odds
        self._biases[Source.LOOKUP] = own_bias

    def _count_if_certain(self, chance: float, is_hit: bool) -> None:
        if chance > NEARLY_CERTAIN:
            self._surprises = KEPT_SHARE * self._surprises + (not is_hit)
            self._certain_tokens = KEPT_SHARE * self._certain_tokens + 1

    def _estimates(self, of_model: Scores, of_lookup: Scores) -> list[_Estimate]:
        """Run a regression for each token that either offers, where the model offers some.

        The model's other tokens share the chance that the lookup's leave over, in the proportions that it gave them.
        """
        estimates, left, left_by_model = [], 1.0, 1.0
        unlisted = min(of_model.values()) / 2  # The model lists only its likeliest tokens.
        for token, score in of_lookup.items():
            inputs = [1.0, _log_odds(score), _log_odds(of_model.get(token, unlisted))]
            left_by_model -= of_model.get(token, 0.0)
            estimates.append(_Estimate(token, Source.BOTH, inputs, regressed := self._regress(Source.BOTH, inputs), 1))
            left -= regressed
        left, left_by_model = max(left, MIN_SCORE), max(left_by_model, MIN_SCORE)
        for token, score in of_model.items():
            if token not in of_lookup:
                inputs = [1.0, _log_odds(score / left_by_model)]
                estimates.append(_Estimate(token, Source.MODEL, inputs, self._regress(Source.MODEL, inputs), left))
        return estimates

    def _regress(self, source: Source, inputs: Sequence[float]) -> float:
        return _logistic(self._biases[source] + sum(map(mul, self._weights[source], inputs)))

    def _descend(self, source: Source, inputs: Sequence[float], error: float) -> None:
        self._biases[source] += ANSWER_RATE * error
        weights = self._weights[source]
        for index, value in enumerate(inputs):
            weights[index] += SHARED_RATE * error * value


def _logistic(log_odds: float) -> float:
    return 1 / (1 + exp(-log_odds if log_odds > -50 else 50))


def _log_odds(score: float) -> float:
    score = MIN_SCORE if score < MIN_SCORE else 1 - MIN_SCORE if score > 1 - MIN_SCORE else score
    return log(score / (1 - score))
