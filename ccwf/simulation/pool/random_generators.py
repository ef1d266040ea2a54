"""Saving and restoring the random generators that a whole process shares: Python's, NumPy's and PyTorch's.

A job that seeds them on import expects each site to have its own, although one worker serves many sites.
"""

import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_GIVEN_SEEDS = 2**32  # a seed below this was given by a person, since PyTorch draws its own from a far wider range


def reseed() -> dict[str, Any]:
    """Seed the generators as a new process would, and return the states that `used_since` needs."""
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    return states(["random", "numpy"])


def used_since(before: Mapping[str, Any]) -> list[str]:
    """The names of the generators that have been seeded since `reseed` returned `before`, or that may have been."""
    now = states(before)
    used = [name for name in before if now[name] != before[name]]
    torch = sys.modules.get("torch")  # it may have been imported only since, so `before` has no state for it
    if torch and torch.initial_seed() < _GIVEN_SEEDS:
        used.append("torch")
    return used


def states(names: Iterable[str]) -> dict[str, Any]:
    return {name: _state(name) for name in names}


def restore(saved: Mapping[str, Any]) -> None:
    for name, state in saved.items():
        if name == "random":
            random.setstate(state)
        elif name == "numpy":
            np.random.set_state(state)
        else:
            torch = sys.modules["torch"]
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _state(name: str) -> Any:
    if name == "random":
        return random.getstate()
    if name == "numpy":
        algorithm, key, *rest = np.random.get_state()
        return algorithm, np.asarray(key).tolist(), *rest
    return sys.modules["torch"].get_rng_state().numpy().tobytes()
