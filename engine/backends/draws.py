"""Computes the random noise that sampling uses, which depends only on the seed, the position and the token.

Sampling uses the Gumbel-max trick: of the tokens that pass the filters, it picks the one with the largest
`logit / temperature + noise`. That picks each token with its softmax probability. A draft model that adds the same
noise to its own logits is likely to pick the same token as the target.

The kernels compute the equivalent "exponential race": a token finishes at `exp(-noise) / probability`, and the first
to finish wins. cpu/native/sample.h and cuda/kernels/sample.cu have the same hash as this file.
"""

from collections.abc import Sequence
from math import log, log1p
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_VECTORISED_TOKENS = 16  # For fewer, NumPy's calls cost more than they save.


def gumbel_noise(seed: int, position: int, tokens: Sequence[int] | NDArray[Any]) -> NDArray[np.float64]:
    """Return standard Gumbel noise for each of `tokens`.

    `position` is that of the row that samples, which is one less than the position that the sampled token gets.
    """
    key = _splitmix64(seed, position)
    if len(tokens) < MIN_VECTORISED_TOKENS:
        return np.array([-log(-log1p(-_uniform(key, int(token)))) for token in tokens])
    noise: NDArray[np.float64] = -np.log(-np.log1p(-_uniform(key, np.asarray(tokens, np.uint64))))
    return noise


def token_noise(seed: int, position: int, token: int) -> float:
    """Return `gumbel_noise` for one token."""
    return -log(-log1p(-_uniform(_splitmix64(seed, position), token)))


def _uniform(key: int, token: Any) -> Any:
    """Return a random number strictly between 0 and 1 for a token, or for each of an array of them."""
    bits = (token + (key & 0xFFFFFFFF)) * 0x9E3779B1 & 0xFFFFFFFF
    bits = ((bits ^ bits >> 16) + (key >> 32)) * 0x21F0AAAD & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * 0x735A2D97 & 0xFFFFFFFF
    return ((bits ^ bits >> 15) + 0.5) * 2.0**-32


def _splitmix64(seed: int, index: int) -> int:
    """Return output number `index`, counted from 0, of a SplitMix64 generator with this seed."""
    state = (int(seed) + (int(index) + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31
