"""Checks whether random draws follow a distribution."""

import numpy as np
from numpy.typing import ArrayLike


def follows(draws: ArrayLike, odds: ArrayLike) -> bool:
    """Whether the integers `draws` pass Pearson's chi-square test for the unnormalised probabilities `odds`.

    Correct draws fail about once in 30,000 seeds.
    """
    weights = np.asarray(odds, float)
    counts = np.bincount(np.ravel(draws), minlength=len(weights))
    expected = counts.sum() * weights / weights.sum()
    assert expected.min() >= 5, "there are too few draws for a chi-square test"
    freedom, chi_square = len(weights) - 1, ((counts - expected) ** 2 / expected).sum()
    # The cube root of a chi-square variable is nearly normal (Wilson and Hilferty).
    variance = 2 / (9 * freedom)
    return bool((chi_square / freedom) ** (1 / 3) < 1 - variance + 4 * variance**0.5)
