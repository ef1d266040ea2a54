"""The built-in strategies. Each names the paper whose update rule it follows."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

import ccwf

from .fedopt import Adam, Adamax, FedOpt

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.float64]

Positive = Annotated[float, Meta(gt=0)]
Decay = Annotated[float, Meta(ge=0, lt=1)]


class FedAvgM(ccwf.Strategy):
    """The average with momentum at the aggregator (Hsu, Qi and Brown, 2019)."""

    slots = ("velocity",)
    lr: Positive = 1.0
    momentum: Decay = 0.9

    def apply(self, current: Floats, reduced: Floats, state: dict[str, Floats], step: int) -> Floats:
        state["velocity"] = self.momentum * state["velocity"] + (reduced - current)
        return current + self.lr * state["velocity"]


class FedAdam(ccwf.Strategy):
    """Adam at the aggregator (Reddi et al., 2021, Algorithm 2).

    As in the paper, `v` starts at tau squared, and there is no bias correction.
    """

    slots = ("m", "v")
    lr: Positive = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    tau: Positive = 1e-3

    def apply(self, current: Floats, reduced: Floats, state: dict[str, Floats], step: int) -> Floats:
        change = reduced - current
        state["m"] = self.beta1 * state["m"] + (1 - self.beta1) * change
        state["v"] = self.second_moment(state["v"] if step else state["v"] + self.tau * self.tau, change**2)
        return current + self.lr * state["m"] / (state["v"] ** 0.5 + self.tau)

    def second_moment(self, v: Floats, square: Floats) -> Floats:
        return self.beta2 * v + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """Yogi at the aggregator: FedAdam with the same paper's other rule for the second moment `v`."""

    def second_moment(self, v: Floats, square: Floats) -> Floats:
        sign = 1.0 * (v > square) - (v < square)
        return v - (1 - self.beta2) * square * sign


class TrimmedMean(ccwf.Strategy):
    """The mean of each number without its highest and lowest values (Yin et al., 2018).

    Every site counts the same, since a dishonest site could claim any number of examples.
    """

    beta: Annotated[float, Meta(ge=0, lt=0.5)] = 0.2
    """The share of the sites that is cut from each end, rounded down."""

    def reduce(self, updates: Floats, weights: Floats) -> Floats:
        return _middle(updates, int(self.beta * len(updates) + 1e-9))


class Median(ccwf.Strategy):
    """The median over the sites of each number on its own (Yin et al., 2018)."""

    def reduce(self, updates: Floats, weights: Floats) -> Floats:
        return _middle(updates, (len(updates) - 1) // 2)


def _middle(updates: Floats, cut: int) -> Floats:
    """The mean of each column, without its `cut` highest and `cut` lowest values."""
    updates.sort(axis=0)
    middle = updates[cut : len(updates) - cut]
    total: Floats = sum(middle[1:], middle[0])  # row by row: NumPy's own order of sums depends on the array's width
    return total / len(middle)


BUILT_IN: dict[str, type[ccwf.Strategy]] = {
    "fedavg": ccwf.Strategy,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedopt": FedOpt,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}


def make_strategy(setting: str | Mapping[str, Any]) -> ccwf.Strategy | None:
    """Build the strategy that a workflow's `strategy` argument names.

    Returns None for the plain average, which needs neither the old model nor any state.
    """
    arguments = {"use": setting} if isinstance(setting, str) else dict(setting)
    use = str(arguments.pop("use", ""))
    module, colon, name = use.partition(":")
    found = _class_in(module, name) if colon else BUILT_IN.get(use)
    if not (isinstance(found, type) and issubclass(found, ccwf.Strategy)):
        choices = f"{', '.join(BUILT_IN)}, or a subclass of ccwf.Strategy as module:Class"
        raise ccwf.ConfigError(f"there is no strategy {use!r}. Its `use` is one of {choices}.")
    strategy = found(**arguments)
    return None if found is ccwf.Strategy else strategy


def needs_each_update(setting: str | Mapping[str, Any]) -> bool:
    """Whether the strategy has a `reduce`, for which the updates' sum is not enough. False if it cannot be built."""
    try:
        strategy = make_strategy(setting)
    except ccwf.ConfigError:
        return False
    return strategy is not None and type(strategy).reduce is not ccwf.Strategy.reduce


def computes_alike_everywhere(strategy: ccwf.Strategy | None) -> bool:
    """Whether the strategy is known to need only arithmetic and square roots, which every machine rounds alike.

    A schedule and Adam's bias correction use powers or cosines, whose last bit depends on the system's library.
    """
    if type(strategy) is FedOpt:
        return strategy.schedule is None and not isinstance(strategy.optimizer, Adam | Adamax)
    return strategy is None or type(strategy) in BUILT_IN.values()


def _class_in(module: str, name: str) -> object:
    if not all(module.split(".")):
        return None
    try:
        return getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports fails
        raise ccwf.ConfigError(f"the strategy's module {module!r} is not in the job's folder, nor installed.") from None
