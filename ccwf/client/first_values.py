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
        """A copy or a saved file is an ordinary state dict."""
        return OrderedDict, (), None, None, iter(self.items())


_current: _Params | None = None  # of the task that the script works on


def params_with(given: dict[str, Any], held_back: dict[str, Any], on_use: Callable[[], None]) -> dict[str, Any]:
    """`given`, with `held_back` to fall back on. `on_use` is called whenever that happens."""
    global _current
    _current = _Params(given, held_back, on_use)
    if "torch" in sys.modules:
        _complete_strict_loads()
    return _current


def forget() -> None:
    """The task is answered, so the memory of its tensors can go."""
    global _current
    _current = None


@functools.cache
def _complete_strict_loads() -> None:
    """Wrap PyTorch's `load_state_dict`, which copies the keys of what it is given and so never asks for another."""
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
