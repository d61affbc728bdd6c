"""Samples a token from a row of logits in NumPy, as the reference for the sampling kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import REPEAT_WINDOW_TOKENS, Batch, SamplingRow
from engine.backends.draws import gumbel_noise

TOP_WEIGHT = 2**30  # The most likely token's weight. Weights are integers, so they sum the same in any order.


def sample(logits: NDArray[Any], sampling: SamplingRow, batch: Batch) -> tuple[int, float]:
    """Sample a token, after applying the row's penalties, bias, mask, temperature, top-k, top-p and min-p.

    Return it with its log-probability under the raw logits, or with 0 unless `sampling.wants_logprob` is set.
    """
    token = _sample_token(logits, sampling, batch)
    return token, logits[token] - np.logaddexp.reduce(logits.astype(np.float64)) if sampling.wants_logprob else 0


def _penalised(logits: NDArray[Any], sampling: SamplingRow, batch: Batch) -> NDArray[Any]:
    how, row, drafted = batch.penalties[sampling.penalties], batch.rows[sampling.row], list[int]()
    while row.position >= how.known_tokens:
        drafted, row = [row.token, *drafted], batch.rows[row.parent]
    stored = how.history.buffer.read(0, 4 * how.stored_count).view(np.int32) if how.history else ()
    output = [*stored, *how.recent[len(how.recent) - how.unstored_count :], *drafted]
    window = [*how.recent, *drafted][-REPEAT_WINDOW_TOKENS:]

    logits, uses = logits.copy(), np.bincount(np.array(output, int), minlength=len(logits)).astype(np.float32)
    logits[window] = np.where(logits[window] > 0, logits[window] / how.repeat, logits[window] * how.repeat)
    return np.where(uses > 0, logits - (how.presence + how.frequency * uses), logits)


def _sample_token(logits: NDArray[Any], sampling: SamplingRow, batch: Batch) -> int:
    logits = _penalised(logits, sampling, batch) if sampling.penalties >= 0 else logits.copy()
    for token, shift in batch.biases[sampling.first_bias :][: sampling.bias_count]:
        logits[token] += shift
    if sampling.mask >= 0:
        allowed = np.unpackbits(batch.masks[sampling.mask].view(np.uint8), count=len(logits), bitorder="little")
        logits = np.where(allowed, np.fmax(logits, np.finfo(np.float32).min), -np.inf)
    if sampling.temperature == 0:
        return int(logits.argmax())
    weights = (np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature) * TOP_WEIGHT).astype(np.int64)
    if 0 < sampling.top_k < len(weights):
        weights[weights < np.sort(weights)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        ranked = np.sort(weights)[::-1]
        weights[weights < ranked[np.searchsorted(ranked.cumsum(), sampling.top_p * ranked.sum())]] = 0
    weights[weights < int(sampling.min_p * TOP_WEIGHT)] = 0
    kept = np.flatnonzero(weights > 0)
    noise = gumbel_noise(sampling.seed, batch.rows[sampling.row].position, kept)
    return int(kept[(np.log(weights[kept]) + noise).argmax()] if len(kept) else logits.argmax())
