"""Adjusts a proposer's scores by a request's sampling settings, so that it guesses what the sampler will pick.

The sampler picks the token with the largest `logit + temperature * noise`, and its noise is known in advance (see
backends/draws.py). A proposer's log-probabilities stand in for the target's logits, and get the same noise. Their
softmax then estimates how likely each token is to be the one picked.
"""

from collections.abc import Sequence
from math import exp, log

from engine.backends.draws import gumbel_noise, token_noise
from engine.scheduling.job import Job
from engine.speculation.acceptance import MIN_SCORE, SURE_LOG_ODDS, Scores

MAX_LOG_ODDS = 700  # A bias may be larger, and would overflow the exponential.
UNLISTED_NOISE = 1.0  # The noise assumed for the tokens that a proposer does not list, which count as one.
SURE_SCORE = 0.99  # Noise is not computed for a token this likely, since it would seldom change the pick.
_NOISELESS_LOG_ODDS = log(SURE_SCORE / (1 - SURE_SCORE))


def as_sampled(job: Job, path: Sequence[int], scores: Scores) -> Scores:
    """Return the scores of what may follow the draft tokens `path`, given the job's bias, penalties and noise.

    The repeat penalty is left out, since it depends on the logits themselves, and so is any grammar.
    """
    how = job.sampling
    is_penalised = how.presence_penalty or how.frequency_penalty
    is_noisy = how.temperature and min(scores.values(), default=1) < SURE_SCORE
    if not scores or not (is_noisy or is_penalised or how.logit_bias):
        return scores
    if len(scores) == 1:
        [(token, score)] = scores.items()
        [log_odds] = _shifted(job, path, [token], [log(score / max(1 - score, MIN_SCORE))])
        return {token: 1 / (1 + exp(-log_odds)) if log_odds > -MAX_LOG_ODDS else 0.0}
    logits = {token: log(score) + how.logit_bias.get(token, 0.0) for token, score in scores.items()}
    for token in logits if is_penalised else ():
        if count := job.output_counts[token] + path.count(token):
            logits[token] -= how.presence_penalty + how.frequency_penalty * count
    unlisted = log(max(1 - sum(scores.values()), MIN_SCORE))
    if is_noisy:
        noise = dict(zip(logits, gumbel_noise(job.seed, job.length - 1 + len(path), [*logits]).tolist(), strict=True))
        for token in _kept_by_filters(job, logits, unlisted):
            logits[token] += how.temperature * noise[token]
        unlisted += how.temperature * UNLISTED_NOISE
    most = max(*logits.values(), unlisted)
    weights = {token: exp(logit - most) for token, logit in logits.items()}
    total = sum(weights.values()) + exp(unlisted - most)
    return {token: weight / total for token, weight in weights.items()}


def chain_as_sampled(job: Job, tokens: Sequence[int], log_odds: Sequence[float]) -> list[float]:
    """Do as `as_sampled` for a chain of lone candidates, but from log-odds to log-odds within `SURE_LOG_ODDS`."""
    most = SURE_LOG_ODDS
    shifted = _shifted(job, (), tokens, [each if each < most else most for each in log_odds])
    return [most if each > most else -most if each < -most else each for each in shifted]


def _shifted(job: Job, path: Sequence[int], tokens: Sequence[int], log_odds: Sequence[float]) -> list[float]:
    """Add the bias, penalties and noise to the log-odds of lone candidates that follow `path`, one after another."""
    how, drafted, shifted = job.sampling, list(path), []
    is_penalised, output_counts = how.presence_penalty or how.frequency_penalty, job.output_counts
    for token, value in zip(tokens, log_odds, strict=True):
        if how.temperature and value < _NOISELESS_LOG_ODDS:
            value += how.temperature * (token_noise(job.seed, job.length - 1 + len(drafted), token) - UNLISTED_NOISE)
        if how.logit_bias:
            value += how.logit_bias.get(token, 0.0)
        if is_penalised and (count := output_counts.get(token, 0) + drafted.count(token)):
            value -= how.presence_penalty + how.frequency_penalty * count
        drafted.append(token)
        shifted.append(value)
    return shifted


def _kept_by_filters(job: Job, logits: Scores, unlisted: float) -> list[int]:
    """Return the tokens that top_k, top_p and min_p would keep if these were the target's logits.

    The others are still offered, since the target may well keep them, but they get no noise.
    """
    how, ranked = job.sampling, sorted(logits, key=logits.__getitem__, reverse=True)
    most = max(logits[ranked[0]], unlisted)
    weights = [exp((logits[token] - most) / how.temperature) for token in ranked]
    left = how.top_p * (sum(weights) + exp((unlisted - most) / how.temperature))
    kept: list[int] = []
    for token, weight in zip(ranked[: how.top_k or None], weights, strict=False):
        if kept and (left <= 0 or weight < how.min_p * weights[0]):
            break
        kept.append(token)
        left -= weight
    return kept
