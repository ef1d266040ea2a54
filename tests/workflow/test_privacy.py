"""The accountant. tests/references/test_accountant.py compares it with dp-accounting."""

import math

import pytest

from ccwf import PrivacyCost
from ccwf.workflow.privacy import cost_fault, epsilon_for, fits, largest_epsilon, rho_for, total_cost

EPSILONS = (0.001, 0.1, 1, 3, 8, 1000)
DELTAS = (1e-30, 1e-9, 1e-5, 0.01)


def test_known_answers():
    assert round(epsilon_for(0.5, 1e-5), 4) == 4.7284
    assert round(rho_for(1, 1e-5), 6) == 0.030557


@pytest.mark.parametrize("delta", DELTAS)
def test_rho_is_the_most_that_keeps_to_epsilon_even_with_the_forgiven_rounding(delta):
    for epsilon in EPSILONS:
        rho = rho_for(epsilon, delta)
        assert epsilon_for(rho * (1 + 1e-11), delta) <= epsilon < epsilon_for(rho * (1 + 1e-7), delta)
        assert largest_epsilon(rho, delta) == epsilon
        assert largest_epsilon(rho * (1 - 1e-9), delta) < epsilon


def test_equal_shares_of_a_budget_fit_it_and_one_more_does_not():
    for epsilon in EPSILONS:
        rho = rho_for(epsilon, 1e-5)
        for shares in range(1, 200):
            assert fits(math.fsum([rho / shares] * shares), rho)
            assert not fits(math.fsum([rho / shares] * (shares + 1)), rho)


def test_costs_add_up_in_rho_and_are_stated_at_the_least_delta():
    costs = [PrivacyCost(1, 1e-5), PrivacyCost(1, 1e-6)]
    total = total_cost(costs)
    assert total.delta == 1e-6
    assert 1.4 < total.epsilon < 1.6
    assert total.rho == pytest.approx(costs[0].rho + costs[1].rho)


@pytest.mark.parametrize(
    ("epsilon", "delta"), [(0, 1e-5), (-1, 1e-5), (math.inf, 1e-5), (math.nan, 1e-5), (True, 1e-5), (1, 0), (1, 1)]
)
def test_a_cost_that_means_nothing_is_a_fault(epsilon, delta):
    assert "must be a number from" in cost_fault(PrivacyCost(epsilon, delta))
