"""Learns how likely a draft token is to be accepted, from the scores that the proposers gave it."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from math import exp, log
from operator import mul

MAX_CHANCE = 0.998
MIN_SCORE = 1e-4
SHARED_RATE = 0.01  # The learning rate of the weights that all answers share.
ANSWER_RATE = 0.1  # That of one answer's own bias, which has only a few dozen tokens to learn from.

Scores = Mapping[int, float]  # A proposer's own probability for each token that it offers for one position.


class Source(Enum):
    """Whose scores a chance is estimated from."""

    MODEL = auto()
    LOOKUP = auto()
    BOTH = auto()


# A bias, and then a weight for the log-odds of each score, the lookup's first.
FIRST_WEIGHTS = {Source.MODEL: (0.0, 1.0), Source.LOOKUP: (0.0, 1.0), Source.BOTH: (1.0, 0.7, 0.6)}


class Calibration:
    """The weights of a logistic regression for each `Source`, which all answers share and go on improving."""

    def __init__(self) -> None:
        self.weights = {source: list(weights) for source, weights in FIRST_WEIGHTS.items()}


class Acceptance:
    """Turns the scores of a draft model and of the lookup into one chance for each token, for one answer.

    The answer adds a bias of its own to the shared `calibration`, since some answers are far easier to guess.
    """

    def __init__(self, calibration: Calibration | None = None) -> None:
        self._weights = (calibration or Calibration()).weights
        self._biases = dict.fromkeys(Source, 0.0)

    def chances(self, of_model: Scores, of_lookup: Scores) -> dict[int, float]:
        """Return, for each token that either offers, the chance that the target samples it at this position."""
        chances = {token: self._chance(source, inputs) for token, source, inputs in _lookup_cases(of_model, of_lookup)}
        # The model's other tokens share what the lookup's leave over, in the proportions that the model gave them.
        left = max(1 - sum(chances.values()), MIN_SCORE)
        left_by_model = max(1 - sum(of_model.get(token, 0.0) for token in chances), MIN_SCORE)
        for token, score in of_model.items():
            if token not in of_lookup:
                chances[token] = left * self._chance(Source.MODEL, (1.0, _log_odds(score / left_by_model)))
        return chances

    def learn(self, of_model: Scores, of_lookup: Scores, sampled: int) -> None:
        """Move the weights by one step of gradient descent, given the token that the target sampled."""
        for token, source, inputs in _lookup_cases({}, of_lookup):
            self._learn(source, inputs, token == sampled)
        for token, source, inputs in _lookup_cases(of_model, of_lookup) if of_model else ():
            self._learn(source, inputs, token == sampled)
        if sampled not in of_lookup:
            left_by_model = max(1 - sum(of_model.get(token, 0.0) for token in of_lookup), MIN_SCORE)
            for token, score in of_model.items():
                if token not in of_lookup:
                    self._learn(Source.MODEL, (1.0, _log_odds(score / left_by_model)), token == sampled)

    def _chance(self, source: Source, inputs: tuple[float, ...]) -> float:
        log_odds = self._biases[source] + sum(map(mul, self._weights[source], inputs))
        return min(1 / (1 + exp(min(-log_odds, 50))), MAX_CHANCE)

    def _learn(self, source: Source, inputs: tuple[float, ...], is_hit: bool) -> None:
        error, weights = is_hit - self._chance(source, inputs), self._weights[source]
        self._biases[source] += ANSWER_RATE * error
        for index, value in enumerate(inputs):
            weights[index] += SHARED_RATE * error * value


def _lookup_cases(of_model: Scores, of_lookup: Scores) -> Iterator[tuple[int, Source, tuple[float, ...]]]:
    """Yield each of the lookup's tokens, with the regression that estimates its chance, and that one's inputs."""
    unlisted = min(of_model.values(), default=0.0) / 2  # The model lists only its likeliest tokens.
    for token, score in of_lookup.items():
        if of_model:
            yield token, Source.BOTH, (1.0, _log_odds(score), _log_odds(of_model.get(token, unlisted)))
        else:
            yield token, Source.LOOKUP, (1.0, _log_odds(score))


def _log_odds(score: float) -> float:
    score = min(max(score, MIN_SCORE), 1 - MIN_SCORE)
    return log(score / (1 - score))
