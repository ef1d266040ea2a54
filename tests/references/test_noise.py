"""The noise of private sums against the Gaussian, and an audit of their guarantee by experiment."""

import itertools
import math

import numpy as np
import pytest

from ccwf.runtime.sums import discrete_gaussian, private_input
from ccwf.tensors.patients import clipped_sum
from ccwf.testing import run_workflow
from tests.runtime.sums.test_private_sum import workflow
from tests.support.chaos.private_watch import watching_private_releases


@pytest.fixture(autouse=True)
def fixed_keys(monkeypatch):
    numbers = itertools.count()
    monkeypatch.setattr(discrete_gaussian, "new_key", lambda: next(numbers).to_bytes(32))


def test_ten_million_samples_have_the_spread_and_the_tails_of_the_sigma_in_use():
    integers = discrete_gaussian.discrete_gaussian(10**7, 2**24)
    samples = integers / 2**24
    assert samples.std() == pytest.approx(1, rel=0.001)
    assert abs(samples.mean()) < 0.001
    for sigmas in (1, 2, 3, 4):
        expected = samples.size * math.erfc(sigmas / math.sqrt(2))
        assert abs((np.abs(samples) > sigmas).sum() - expected) < 4 * math.sqrt(expected)
    assert np.bincount(integers & 15) == pytest.approx(np.full(16, samples.size / 16), rel=0.005)  # no gaps
    assert abs(np.mean(samples[1:] * samples[:-1])) < 0.0015


def audited_shift(rho, size=200):
    """How far one extreme patient moves what a site releases, in units of the spread of what it releases.

    The shift is measured along that patient's direction, over 64 inputs with the patient and 64 without. So its
    standard error is 0.18. The spread is measured over all numbers.
    """

    def rows(is_present, ctx):
        yield {"x": np.ones((30, size))}, np.arange(30) // 3
        for _ in range(10 * is_present):
            yield {"x": np.full((10, size), -1e6)}, ["extreme"] * 10

    async def run(self):
        for call in range(8):
            await self.private_sum(call, "rows", call % 2, shapes={"x": (size,)}, clip=3, rho=rho)

    with watching_private_releases() as seen:
        run_workflow(*[workflow(run) for _ in range(8)], functions={"rows": rows}, sites=2)
    released = np.array([list(inputs.values()) for inputs in seen.latest.values()], float)
    without, present = (released[start::2].reshape(64, size) for start in (0, 1))
    spread = math.sqrt(np.mean([without.var(axis=0, ddof=1), present.var(axis=0, ddof=1)]))
    return (without - present).mean() * math.sqrt(size) / spread


def audit():
    """The tolerance is almost four standard errors, so it does not rest on the keys that the tests fix."""
    rho = 98
    assert audited_shift(rho) == pytest.approx(math.sqrt(2 * rho), rel=0.05)


def test_the_audit_finds_the_shift_that_rho_promises():
    audit()


def plant_no_clipping(patch):
    patch(clipped_sum, "_clipped", lambda vectors, terms: (vectors / clipped_sum.grid_step(terms)).astype(np.int64))


def plant_half_the_noise(patch):
    patch(
        private_input, "discrete_gaussian", lambda count, sigma: discrete_gaussian.discrete_gaussian(count, sigma // 2)
    )


def plant_half_the_variance(patch):
    draw = discrete_gaussian.discrete_gaussian
    patch(private_input, "discrete_gaussian", lambda count, sigma: draw(count, round(sigma / math.sqrt(2))))


@pytest.mark.parametrize("plant", [plant_no_clipping, plant_half_the_noise, plant_half_the_variance])
def test_the_audit_fails_with_a_planted_bug(monkeypatch, plant):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="Expected: 14"):
        audit()
