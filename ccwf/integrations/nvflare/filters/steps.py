"""The three filters that ccwf runs. NumPy is imported late, since `ccwf check` loads this module."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ....errors import Error, listing, suggest
from ....workflow.filters import Filter

if TYPE_CHECKING:
    from ....tensors.arrays import Array
    from ....tensors.packed import Weights


@dataclass(frozen=True, kw_only=True)
class ExcludeVars(Filter):
    """The filter that keeps back the tensors with one of `names`, and those in whose name `pattern` is found."""

    name = "ExcludeVars"

    names: frozenset[str] = frozenset()
    pattern: str = ""

    def keeps(self, name: str) -> bool:
        return name not in self.names and not (self.pattern and re.search(self.pattern, name))

    def check_names(self, tensors: Collection[str]) -> None:
        """What matches nothing is probably mistyped, and the tensor that was meant would then leave the site."""
        if unknown := sorted(self.names.difference(tensors)):
            fact = f"names {unknown[0]!r}, which is no tensor of the model"
            hint = suggest(unknown[0], tensors)
            remedy = "Correct the name, or remove it from exclude_vars"
        elif self.pattern and all(map(self.keeps, tensors)):
            fact = f"has the pattern {self.pattern!r}, which matches no tensor of the model"
            hint = suggest(self.pattern, tensors)
            remedy = "Correct the pattern, or remove the filter from the job's configuration"
        else:
            return
        hint = hint or f" Its tensors are {listing([*map(repr, tensors)], 5)}."
        raise Error(f"the filter ExcludeVars {fact}.{hint} {remedy}: as it is, it excludes nothing")


@dataclass(frozen=True, kw_only=True)
class PercentilePrivacy(Filter):
    """The filter that zeroes the smallest `percentile` of all numbers, and limits the others to `gamma` for each step.

    It computes in each tensor's own precision, as NVFlare does: a number near the cutoff falls on the same side.
    """

    name = "PercentilePrivacy"
    changes_numbers = True

    percentile: float
    gamma: float

    def apply(self, tensors: Weights, steps: float) -> Weights:
        import numpy as np

        if not any(values.size for values in tensors.values()):
            return tensors
        sizes = np.concatenate([np.abs(values.reshape(-1) / steps) for values in tensors.values()])
        cutoff = np.percentile(sizes, self.percentile, overwrite_input=True)
        del sizes

        def filtered(values: Array) -> Array:
            each_step = values / steps
            return np.where(np.abs(each_step) < cutoff, 0, each_step.clip(-self.gamma, self.gamma)) * steps

        return {name: filtered(values) if values.ndim else values for name, values in tensors.items()}


@dataclass(frozen=True, kw_only=True)
class SVTPrivacy(Filter):
    """The sparse vector technique, with the scales of noise of NVFlare 2.8 and later.

    A `fraction` of the numbers is chosen among those whose noised size passes a noised threshold. These are limited to
    `gamma` for each step and get Laplace noise, and all others become 0.
    """

    name = "SVTPrivacy"
    changes_numbers = True
    draws_noise = True

    fraction: float
    epsilon: float
    noise_var: float
    gamma: float
    tau: float
    replace: bool
    epsilon_threshold: float | None = None
    epsilon_query: float | None = None
    epsilon_release: float | None = None

    def scales(self, count: int) -> tuple[float, float, float]:
        """The scales of the noise on the threshold, on each comparison and on each of `count` released numbers."""
        if self.epsilon_threshold is not None:
            for_threshold = self.epsilon_threshold
        elif self.epsilon_query is not None:
            for_threshold = self.epsilon - self.epsilon_query
        else:
            for_threshold = self.epsilon / (1 + (2 * count) ** (2 / 3))
        for_queries = self.epsilon_query or self.epsilon - for_threshold
        for_release = self.epsilon_release or count * self.noise_var
        spread = 2 * self.gamma * count
        return self.gamma / for_threshold, spread / for_queries, spread / for_release

    def apply(self, tensors: Weights, steps: float) -> Weights:
        import numpy as np

        random = np.random.default_rng(secrets.randbits(128))  # every participant knows the job's seed
        limited = np.concatenate([np.zeros(0), *(values.reshape(-1) for values in tensors.values())])
        limited /= steps
        limited.clip(-self.gamma, self.gamma, out=limited)
        released = np.zeros(limited.size)
        if count := math.ceil(limited.size * min(self.fraction, 1)):
            on_threshold, on_queries, on_release = self.scales(count)
            threshold = self.tau + random.laplace(scale=on_threshold)
            # Numbers are compared in passes until enough have passed. Drawing the pass in which each first does so
            # gives the same choice, and ends also where passing is very unlikely.
            chance = _chance_of_at_least((threshold - np.abs(limited)) / on_queries)
            with np.errstate(divide="ignore", over="ignore"):
                first_pass = np.floor(random.standard_exponential(limited.size) / -np.log1p(-chance))
            del chance
            passed = np.flatnonzero(first_pass <= np.partition(first_pass, count - 1)[count - 1])
            chosen = np.unique(random.choice(passed, count, replace=self.replace))
            released[chosen] = (limited[chosen] + random.laplace(scale=on_release, size=chosen.size)) * steps
        ends = np.cumsum([values.size for values in tensors.values()], dtype=np.intp)
        return {
            name: part.reshape(values.shape).astype(values.dtype)
            for (name, values), part in zip(tensors.items(), np.split(released, ends)[:-1], strict=True)
        }


def _chance_of_at_least(bounds: Array) -> Array:
    """The probability that Laplace noise of scale 1 is at least each bound."""
    import numpy as np

    tail = np.exp(-np.abs(bounds)) / 2
    return np.where(bounds > 0, tail, 1 - tail)
