"""The noise of private sums has the distribution that their guarantee assumes."""

import numpy as np
import pytest

from ccwf.runtime.sums import discrete_gaussian as sampler
from ccwf.runtime.sums.discrete_gaussian import discrete_gaussian

CHI_SQUARED_AT_0_001 = {8: 26.12, 16: 39.25, 24: 51.18}  # by the degrees of freedom


@pytest.fixture
def fixed_key(monkeypatch):
    monkeypatch.setattr(sampler, "new_key", lambda: bytes(32))


@pytest.mark.parametrize("sigma", [1, 2, 3])
def test_the_samples_pass_chi_squared_at_a_small_sigma(fixed_key, sigma):
    """At sigma = 1 and 2, a Gaussian of floats that is rounded would fail."""
    count, edge = 400_000, 4 * sigma
    values = np.arange(-40, 41)
    weights = np.exp(-(values**2) / (2 * sigma**2))
    expected = count * np.bincount(values.clip(-edge, edge) + edge, weights / weights.sum())

    def statistic(samples):
        return ((np.bincount(samples.clip(-edge, edge) + edge) - expected) ** 2 / expected).sum()

    rounded = np.rint(np.random.default_rng(0).normal(0, sigma, count)).astype(int)
    assert statistic(discrete_gaussian(count, sigma)) < CHI_SQUARED_AT_0_001[2 * edge]
    assert sigma > 2 or statistic(rounded) > CHI_SQUARED_AT_0_001[2 * edge]


def test_a_bound_that_does_not_divide_the_words_favours_no_value():
    draws = sampler._Coins(bytes(32)).below(3 * 2**61, 30_000)
    assert np.bincount(draws >> 61) == pytest.approx([10_000] * 3, rel=0.04)


def test_each_vector_has_a_new_key_from_the_system(monkeypatch):
    assert not np.array_equal(discrete_gaussian(4, 2**24), discrete_gaussian(4, 2**24))
    monkeypatch.setattr(sampler.os, "urandom", bytes)
    assert np.array_equal(discrete_gaussian(4, 2**24), discrete_gaussian(4, 2**24))
