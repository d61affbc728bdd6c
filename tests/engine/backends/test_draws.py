import numpy as np
import pytest

from engine.backends.draws import gumbel_noise
from testkit.statistics import follows


def bins(noise, count):
    """Sort Gumbel noise into `count` bins that are equally likely."""
    return (np.exp(-np.exp(-noise)) * count).astype(int)


def test_a_tokens_noise_does_not_depend_on_the_other_tokens_asked_for():
    whole = gumbel_noise(2**64 - 1, 77, np.arange(250_000))
    np.testing.assert_allclose(gumbel_noise(2**64 - 1, 77, [249_999, 0, 5]), whole[[249_999, 0, 5]], atol=1e-12)


@pytest.mark.parametrize(
    ("seed", "position", "distance"), [(0, 0, 1), (0, 0, 2), (0, 0, 1024), (0, 0, 2**17), (1, 0, 0), (0, 1, 0)]
)
def test_noise_is_gumbel_and_independent_of_a_neighbouring_seed_position_or_token(seed, position, distance):
    tokens = np.arange(2**17)
    first, second = gumbel_noise(0, 0, tokens), gumbel_noise(seed, position, tokens + distance)
    assert follows(16 * bins(first, 16) + bins(second, 16), np.ones(256))


def test_the_largest_noisy_logit_follows_the_softmax_at_successive_positions():
    odds = np.array([8.0, 4, 2, 1, 1])
    picks = np.array([(np.log(odds) + gumbel_noise(3, position, range(5))).argmax() for position in range(6000)])
    assert follows(5 * picks[::2] + picks[1::2], np.outer(odds, odds).ravel())
    assert not follows(picks, odds**0.9)
