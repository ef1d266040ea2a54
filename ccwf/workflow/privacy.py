"""The accountant of differential privacy: what a workflow costs, and how costs add up.

Costs are kept as the rho of zero-concentrated differential privacy, since rho simply adds up over sums and over jobs,
also where each is chosen after seeing the last. People state ε and δ. The conversion is that of Canonne, Kamath and
Steinke: for every order a > 1, a cost of rho gives

    ε = a * rho + log(1 - 1/a) - log(a * δ) / (a - 1)

Since every a gives a true bound, an inexact search for the best one can only err on the safe side.
"""

import math
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

MIN_EPSILON = 1e-3
MAX_EPSILON = 1000.0
MIN_DELTA = 1e-30
MAX_DELTA = 0.01
Epsilon = Annotated[float, Meta(ge=MIN_EPSILON, le=MAX_EPSILON)]
Delta = Annotated[float, Meta(ge=MIN_DELTA, le=MAX_DELTA)]

_SLACK = 1e-12  # the relative error that `fits` forgives
_NINE_DIGITS = Context(prec=9, rounding=ROUND_FLOOR)
_HALVINGS = 100


class PrivacyCost(Struct, frozen=True):
    """What a whole workflow may reveal of one patient at a site, as the ε and δ of differential privacy."""

    epsilon: float
    delta: float
    unit: Literal["patient", "row"] = "patient"
    """With "row" the workflow does not know whose each row is, and so protects single rows only."""

    @property
    def rho(self) -> float:
        """The same as the rho that the workflow may share out among its calls of `private_sum`."""
        return rho_for(self.epsilon, self.delta)


def cost_fault(cost: object) -> str | None:
    """Why this is no cost that a workflow can declare, or None."""
    if not isinstance(cost, PrivacyCost):
        return f"privacy_cost() must return a ccwf.PrivacyCost or None, not {type(cost).__name__}"
    for name, value, least, most in (
        ("epsilon", cost.epsilon, MIN_EPSILON, MAX_EPSILON),
        ("delta", cost.delta, MIN_DELTA, MAX_DELTA),
    ):
        if type(value) not in (int, float) or not least <= value <= most:
            return f"{name} must be a number from {least:g} to {most:g}, not {value!r:.40}"
    if cost.unit not in ("patient", "row"):
        return f"unit must be patient or row, not {cost.unit!r:.40}"
    return None


def total_rho(costs: Sequence[PrivacyCost]) -> float:
    return math.fsum(cost.rho for cost in costs)


def total_cost(costs: Sequence[PrivacyCost]) -> PrivacyCost:
    """What these workflows cost together, at the least δ among them. There is at least one, and all have one unit."""
    if len(costs) == 1:
        return costs[0]
    delta = min(cost.delta for cost in costs)
    return PrivacyCost(epsilon_for(total_rho(costs), delta), delta, costs[0].unit)


def fits(rho: float, budget: float) -> bool:
    """Whether `rho` is within `budget`. Parts of a budget that floats have rounded still add up to it."""
    return rho <= budget * (1 + _SLACK)


@lru_cache(maxsize=1024)
def rho_for(epsilon: float, delta: float) -> float:
    """The most rho that keeps to ε and δ.

    It is rounded down to nine digits, so that machines whose `log` differs in the last bit agree on it. It also leaves
    room for what `fits` forgives.
    """
    if epsilon <= 0:
        return 0.0
    order = _order_where(lambda order: _epsilon_at(order, _rho_with_best(order, delta), delta), epsilon, delta)
    rho = (epsilon - _epsilon_at(order, 0.0, delta)) / order
    return float(_NINE_DIGITS.create_decimal_from_float(rho * (1 - 100 * _SLACK)))


def epsilon_for(rho: float, delta: float) -> float:
    """The least ε that a cost of rho keeps to at this δ."""
    if rho <= 0:
        return 0.0
    order = _order_where(lambda order: _rho_with_best(order, delta), rho, delta)
    return max(0.0, _epsilon_at(order, rho, delta))


def largest_epsilon(rho: float, delta: float) -> float:
    """The largest ε of three digits that a job can declare within this rho, or 0 if there is none."""
    digits = Context(prec=3, rounding=ROUND_CEILING)
    epsilon = digits.create_decimal_from_float(min(epsilon_for(rho, delta), MAX_EPSILON))
    while float(epsilon) >= MIN_EPSILON and not fits(rho_for(float(epsilon), delta), rho):
        epsilon = digits.next_minus(epsilon)
    return float(epsilon) if float(epsilon) >= MIN_EPSILON else 0.0


def cost_in_words(cost: PrivacyCost) -> str:
    words = f"epsilon {cost.epsilon:.6g} at delta {cost.delta:g} (rho {cost.rho:.4g})"
    return f"{words} for each row" if cost.unit == "row" else words


def _epsilon_at(order: float, rho: float, delta: float) -> float:
    return order * rho + math.log1p(-1 / order) - math.log(order * delta) / (order - 1)


def _rho_with_best(order: float, delta: float) -> float:
    """The rho for which this order gives the least ε: where the derivative of `_epsilon_at` by the order is 0."""
    return -math.log(order * delta) / (order - 1) ** 2


def _order_where(falling: Callable[[float], float], value: float, delta: float) -> float:
    """The order between 1 and 1/δ at which a falling function has this value, found by bisecting log(order - 1)."""
    low, high = math.log(1e-9), math.log(1 / delta - 1)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if falling(1 + math.exp(middle)) > value:
            low = middle
        else:
            high = middle
    return 1 + math.exp(high)
