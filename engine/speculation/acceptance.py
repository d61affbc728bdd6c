"""Learns how likely a draft token is to be accepted, from the scores that the proposers gave it."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from math import exp, log
from operator import mul

MIN_SCORE = 1e-4
SHARED_RATE = 0.01  # The learning rate of the weights that all answers share.
ANSWER_RATE = 0.05  # That of one answer's own bias, which has only a few dozen tokens to learn from.
NEARLY_CERTAIN = 0.95
FIRST_SURPRISES, FIRST_CERTAIN_TOKENS = 1.0, 30.0  # An answer starts as if it had had this record.
KEPT_SHARE = 0.997  # Of that record, at each nearly certain token.

Scores = Mapping[int, float]  # A proposer's own probability for each token that it offers for one position.


class Source(Enum):
    """Whose scores a chance is estimated from."""

    MODEL = auto()
    LOOKUP = auto()
    BOTH = auto()


# A bias, and then a weight for the log-odds of each score, the lookup's first.
FIRST_WEIGHTS = {Source.MODEL: (0.0, 1.0), Source.LOOKUP: (0.0, 1.0), Source.BOTH: (0.5, 0.1, 1.0)}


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
        limit = 1 - self._surprises / self._certain_tokens
        return {token: min(chance, limit) for token, chance in self._regressed(of_model, of_lookup).items()}

    def _regressed(self, of_model: Scores, of_lookup: Scores) -> dict[int, float]:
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
        for token, chance in self._regressed(of_model, of_lookup).items():
            if chance > NEARLY_CERTAIN:
                self._surprises = KEPT_SHARE * self._surprises + (token != sampled)
                self._certain_tokens = KEPT_SHARE * self._certain_tokens + 1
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
        return 1 / (1 + exp(min(-log_odds, 50)))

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
