"""The built-in strategies. Each names the paper whose update rule it follows."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

import ccwf

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.float64]

Positive = Annotated[float, Meta(gt=0)]
Decay = Annotated[float, Meta(ge=0, lt=1)]


class FedAvgM(ccwf.Strategy):
    """Hsu, Qi and Brown, 2019: momentum at the aggregator."""

    slots = ("velocity",)
    lr: Positive = 1.0
    momentum: Decay = 0.9

    def apply(self, current: Floats, reduced: Floats, state: dict[str, Floats], step: int) -> Floats:
        state["velocity"] = self.momentum * state["velocity"] + (reduced - current)
        return current + self.lr * state["velocity"]


class FedAdam(ccwf.Strategy):
    """Reddi et al., 2021, Algorithm 2. As there, `v` starts at tau squared, and there is no bias correction."""

    slots = ("m", "v")
    lr: Positive = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    tau: Positive = 1e-3

    def apply(self, current: Floats, reduced: Floats, state: dict[str, Floats], step: int) -> Floats:
        change = reduced - current
        state["m"] = self.beta1 * state["m"] + (1 - self.beta1) * change
        state["v"] = self.second_moment(state["v"] if step else state["v"] + self.tau**2, change**2)
        return current + self.lr * state["m"] / (state["v"] ** 0.5 + self.tau)

    def second_moment(self, v: Floats, square: Floats) -> Floats:
        return self.beta2 * v + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """The same algorithm's other rule for `v`."""

    def second_moment(self, v: Floats, square: Floats) -> Floats:
        return v - (1 - self.beta2) * square * (1.0 * (v > square) - (v < square))


class TrimmedMean(ccwf.Strategy):
    """Yin et al., 2018. Every site counts the same, since a bad one could claim any number of examples."""

    beta: Annotated[float, Meta(ge=0, lt=0.5)] = 0.2
    """The share of the sites that is cut from each end, rounded down."""

    def reduce(self, updates: Floats, weights: Floats) -> Floats:
        return _middle(updates, int(self.beta * len(updates) + 1e-9))


class Median(ccwf.Strategy):
    """Yin et al., 2018: of each number on its own."""

    def reduce(self, updates: Floats, weights: Floats) -> Floats:
        return _middle(updates, (len(updates) - 1) // 2)


def _middle(updates: Floats, cut: int) -> Floats:
    updates.sort(axis=0)
    kept = updates[cut : len(updates) - cut]
    total: Floats = sum(kept[1:], kept[0])  # row by row, so that the width of a range cannot change it
    return total / len(kept)


BUILT_IN: dict[str, type[ccwf.Strategy]] = {
    "fedavg": ccwf.Strategy,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}


def make_strategy(setting: str | Mapping[str, Any]) -> ccwf.Strategy | None:
    """None for the plain average, which needs neither the old model nor any state."""
    arguments = {"use": setting} if isinstance(setting, str) else dict(setting)
    use = str(arguments.pop("use", ""))
    module, colon, name = use.partition(":")
    found = _class_in(module, name) if colon else BUILT_IN.get(use)
    if not (isinstance(found, type) and issubclass(found, ccwf.Strategy)):
        choices = f"{', '.join(BUILT_IN)}, or a subclass of ccwf.Strategy as module:Class"
        raise ccwf.ConfigError(f"there is no strategy {use!r}. Its `use` is one of {choices}.")
    strategy = found(**arguments)
    return None if found is ccwf.Strategy else strategy


def _class_in(module: str, name: str) -> object:
    if not all(module.split(".")):
        return None
    try:
        return getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports fails
        raise ccwf.ConfigError(f"the strategy's module {module!r} is not in the job's folder, nor installed.") from None
