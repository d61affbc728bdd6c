"""Samples a token from a row of logits in NumPy, as the reference for the sampling kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import Batch, SamplingRow
from engine.backends.draws import gumbel_noise

TOP_WEIGHT = 2**30  # The most likely token's weight. Weights are integers, so they sum the same in any order.


def sample(logits: NDArray[Any], sampling: SamplingRow, batch: Batch) -> tuple[int, float]:
    """Sample a token, after applying the row's penalties, bias, mask, temperature, top-k, top-p and min-p.

    Return it with its log-probability under the raw logits, or with 0 unless `sampling.wants_logprob` is set.
    """
    token = _sample_token(logits, sampling, batch)
    return token, logits[token] - np.logaddexp.reduce(logits.astype(np.float64)) if sampling.wants_logprob else 0


def _sample_token(logits: NDArray[Any], sampling: SamplingRow, batch: Batch) -> int:
    logits = logits.copy()
    for token, penalty, shift in batch.adjustments[sampling.first_adjustment :][: sampling.adjustment_count]:
        logits[token] = (logits[token] / penalty if logits[token] > 0 else logits[token] * penalty) + shift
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
