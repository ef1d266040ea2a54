"""The first values of the tensors that a script leaves out of its updates, for a script that cannot go without them.

Its `params` lack those tensors, so that personal layers go on training. But a script with frozen layers may read every
tensor by name, or load the model strictly. It gets their first values exactly where it would otherwise fail.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


class _Params(dict[str, Any]):
    """A task's tensors. Those in `held_back` are not among its keys, but `params[name]` finds them."""

    def __init__(self, given: Mapping[str, Any], held_back: dict[str, Any], on_use: Callable[[], None]) -> None:
        super().__init__(given)
        self.held_back = held_back
        self._on_use = on_use

    def __missing__(self, name: str) -> Any:
        value = self.held_back[name]
        self._on_use()
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy or a saved file an ordinary state dict, with nothing held back."""
        return OrderedDict, (), None, None, iter(self.items())


_current: _Params | None = None  # of the task that the script works on


def params_with(given: dict[str, Any], held_back: dict[str, Any], on_use: Callable[[], None]) -> dict[str, Any]:
    """A dict of `given` that falls back on `held_back` for a missing name, and calls `on_use` whenever it does."""
    global _current
    _current = _Params(given, held_back, on_use)
    if "torch" in sys.modules:
        _complete_strict_loads()
    return _current


def forget() -> None:
    """Drop the tensors of the task that was just answered, so that their memory is freed."""
    global _current
    _current = None


@functools.cache
def _complete_strict_loads() -> None:
    """Wrap PyTorch's `load_state_dict`, so that a strict load gets the held-back tensors that it would miss.

    `_Params.__missing__` cannot serve it: PyTorch copies the dict that it is given, and looks for names in the copy.
    """
    torch = sys.modules["torch"]
    load = torch.nn.Module.load_state_dict

    def as_tensor(value: Any) -> Any:
        return torch.as_tensor(value) if isinstance(value, np.ndarray) else value

    @functools.wraps(load)
    def load_state_dict(module: Any, state_dict: Any, strict: bool = True, *arguments: Any, **keywords: Any) -> Any:
        if strict and _current is not None and isinstance(state_dict, Mapping):
            lacking = (_current.held_back.keys() & module.state_dict().keys()) - state_dict.keys()
            if lacking:
                state_dict = {**state_dict, **{name: as_tensor(_current[name]) for name in lacking}}
        return load(module, state_dict, strict, *arguments, **keywords)

    torch.nn.Module.load_state_dict = load_state_dict
