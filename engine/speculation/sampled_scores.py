"""Adjusts a proposer's scores by a request's sampling settings, so that it guesses what the sampler will pick.

The sampler picks the token with the largest `logit + temperature * noise`, and its noise is known in advance (see
backends/draws.py). A proposer's log-probabilities stand in for the target's logits, and get the same noise. Their
softmax then estimates how likely each token is to be the one picked.
"""

from collections.abc import Sequence
from math import exp, log

from engine.backends.draws import gumbel_noise
from engine.scheduling.job import Job
from engine.speculation.acceptance import MIN_SCORE, Scores

MAX_LOG_ODDS = 700  # A bias may be larger, and would overflow the exponential.
UNLISTED_NOISE = 1.0  # The noise assumed for the tokens that a proposer does not list, which count as one.
SURE_SCORE = 0.99  # Noise is not computed for a token this likely, since it would seldom change the pick.


def as_sampled(job: Job, path: Sequence[int], scores: Scores) -> Scores:
    """Return the scores of what may follow the draft tokens `path`, given the job's bias, penalties and noise.

    The repeat penalty is left out, since it depends on the logits themselves, and so is any grammar.
    """
    how = job.sampling
    is_penalised = how.presence_penalty or how.frequency_penalty
    is_noisy = how.temperature and min(scores.values(), default=1) < SURE_SCORE
    if not scores or not (is_noisy or is_penalised or how.logit_bias):
        return scores
    if len(scores) == 1:  # A fast path, since nearly every row of a copy takes it.
        [(token, score)] = scores.items()
        log_odds = log(score / max(1 - score, MIN_SCORE)) + how.logit_bias.get(token, 0.0)
        if is_penalised and (count := job.output_counts.get(token, 0) + path.count(token)):
            log_odds -= how.presence_penalty + how.frequency_penalty * count
        if is_noisy:
            [drawn] = gumbel_noise(job.seed, job.length - 1 + len(path), [token]).tolist()
            log_odds += how.temperature * (drawn - UNLISTED_NOISE)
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
