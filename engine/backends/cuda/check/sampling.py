"""The start-up check's special cases for the sampler: seeds that test its filters, and near ties."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import Batch, SamplingRow
from engine.backends.oracle.sampling import sample

FILTER_ERRORS = (0.9, 1.1)  # Factors by which a faulty top-k, top-p or min-p might keep too few tokens, or too many.
MAX_SEEDS = 256  # About one in ten will do.
TEMPERATURE_NUDGES = (1 - 1e-4, 1 + 1e-4)


def with_telling_seeds(logits: NDArray[Any], batch: Batch, filter_error: float) -> list[SamplingRow]:
    """Return the batch's sampling rows, with seeds for which filters that are off by this factor give other tokens.

    With most seeds they would not, since the winning token is seldom near a filter's cutoff.
    """
    return [
        _with_telling_seed(row, how, batch, filter_error) for row, how in zip(logits, batch.sampling_rows, strict=True)
    ]


def _with_telling_seed(logits: NDArray[Any], right: SamplingRow, batch: Batch, error: float) -> SamplingRow:
    faulty = right._replace(
        top_k=right.top_k and round(right.top_k * error + np.sign(error - 1) / 2),
        top_p=right.top_p * error if right.top_p < 1 else 1,
        min_p=right.min_p / error,
    )
    for seed in range(MAX_SEEDS) if faulty != right else ():
        if sample(logits, right._replace(seed=seed), batch) != sample(logits, faulty._replace(seed=seed), batch):
            return right._replace(seed=seed)
    return right


def allow_near_ties(logits: NDArray[Any], batch: Batch, actual: NDArray[Any], expected: NDArray[Any]) -> None:
    """Accept the card's sampled token wherever the oracle samples it too at a very slightly different temperature.

    Such a token replaces the oracle's result in `expected`. The card's exponential rounds differently from NumPy's,
    which can change the token in a near tie.
    """
    for output in np.flatnonzero(actual["token"] != expected["token"]):
        sampling = batch.sampling_rows[output]
        for nudge in TEMPERATURE_NUDGES:
            sampled = sample(logits[output], sampling._replace(temperature=sampling.temperature * nudge), batch)
            if sampled[0] == actual["token"][output, 0]:
                expected[output, 0] = sampled
