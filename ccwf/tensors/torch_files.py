"""Reading the weights out of a PyTorch checkpoint, without running or importing anything that it names."""

import pickle  # for its exception alone
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import shareable
from .arrays import import_torch, is_of_quantised_layer, is_torch
from .extra_state import is_extra_state

KEYS = ("model", "state_dict", "model_state_dict")
_DAMAGE = (pickle.UnpicklingError, RuntimeError, LookupError, ValueError, TypeError, AttributeError, AssertionError)
_REMEDY = "Save model.state_dict()"


class _Unread:
    """A stand-in for an object that PyTorch does not load safely, such as a NumPy number. It does nothing."""

    state: object = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _UnreadDict:
    """A stand-in for a subclass of dict. PyTorch puts items only into the kinds of dict that it knows."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_state_dict(path: Path, warn: Callable[[str], None]) -> dict[str, Any]:
    """A state dict, alone or under one of `KEYS`. Raises ValueError if there is none."""
    found = _load(path)
    for key in KEYS:
        if isinstance(found, Mapping) and isinstance(found.get(key), Mapping):
            found = found[key]
    if isinstance(found, _Unread):
        raise shareable(ValueError(f"it holds more than weights, such as a whole module. {_REMEDY}"))
    if not isinstance(found, Mapping):
        raise shareable(ValueError("it holds no state dict"))
    weights = {name: value for name, value in found.items() if not _is_note(name, value)}
    if not any(map(is_torch, weights.values())):
        raise shareable(ValueError(f"it holds no tensors, alone or under {', '.join(map(repr, KEYS))}. {_REMEDY}"))
    if notes := [repr(name) for name in found if name not in weights]:
        warn(f"the model file holds values that are no tensors, and are not part of the model: {', '.join(notes[:10])}")
    return weights


def _load(path: Path) -> Any:
    torch = import_torch()
    try:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        # NumPy's dtypes are made by calling `numpy.dtype`, so they need no stand-ins of their own.
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except _DAMAGE:
        raise shareable(ValueError(f"it is damaged, or holds more than weights. {_REMEDY}")) from None


def _stand_in(name: str) -> type:
    """A class that is named after what it stands in for, so that an error can say what that was."""
    return _UnreadDict if name.lower().endswith("dict") else type(name, (_Unread,), {})


def _is_note(name: object, value: object) -> bool:
    """Whether an entry beside the weights cannot be one of them. Whatever may be stays, to be refused by name."""
    return not (is_extra_state(name, value) or is_of_quantised_layer(str(name)) or _may_hold_weights(value))


def _may_hold_weights(value: object) -> bool:
    waiting = [value]
    seen = set()
    while waiting:
        value = waiting.pop()
        kind = type(value).__name__
        if is_torch(value) or (isinstance(value, _Unread) and kind.endswith(("._reconstruct", "._frombuffer"))):
            return True
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _Unread):
            waiting.append(value.state)
        elif isinstance(value, Mapping | list | tuple):
            waiting.extend(value.values() if isinstance(value, Mapping) else value)
    return False
