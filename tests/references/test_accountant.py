"""The accountant against dp-accounting."""

import math

import dp_accounting
import pytest

from ccwf.workflow.privacy import epsilon_for, rho_for


def exact_epsilon(rho, delta):
    return dp_accounting.get_epsilon_gaussian(1 / math.sqrt(2 * rho), delta)


@pytest.mark.parametrize("delta", [1e-12, 1e-9, 1e-6, 1e-5, 1e-3, 0.01])
def test_our_epsilon_is_never_below_the_exact_one_of_the_gaussian(delta):
    for rho in (10 ** (power / 4) for power in range(-24, 9)):
        assert epsilon_for(rho, delta) >= exact_epsilon(rho, delta)
    for epsilon in (0.001, 0.01, 0.1, 0.5, 1, 3, 8, 30, 100):
        assert exact_epsilon(rho_for(epsilon, delta), delta) <= epsilon


@pytest.mark.parametrize("epsilon", [1, 3, 8])
def test_that_costs_less_than_a_tenth_more_noise(epsilon):
    assert 1 < 1 / math.sqrt(2 * rho_for(epsilon, 1e-5)) / dp_accounting.get_sigma_gaussian(epsilon, 1e-5) < 1.1


def test_thirty_rounds_cost_what_its_renyi_accountant_says():
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(dp_accounting.GaussianDpEvent(math.sqrt(30)), 30)
    assert epsilon_for(0.5, 1e-5) == pytest.approx(accountant.get_epsilon(1e-5), abs=2e-4)
    assert round(exact_epsilon(0.5, 1e-5), 4) == 4.3772
