"""State dicts that hold more than plain values, such as a schedule with a function in it.

`ccwf.client.state` takes no such object. So it is left out, and after a recovery the newly built one stands in for it.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import Error
from ...tensors.arrays import is_torch
from ...tensors.plain import Flattener

_FUNCTION = "ccwf: a function was left out here"  # which holds no state, so nothing is lost
_OBJECT = "ccwf: an object was left out here"


def plain_part(value: Any) -> Any:
    """`value` with its tensors on the CPU, and a mark in place of each part that cannot be kept."""
    if type(value) in (dict, OrderedDict) and _is_plain(list(value)):
        return type(value)((key, plain_part(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(plain_part(item) for item in value)
    if is_torch(value):
        value = value.detach().cpu()
    if _is_plain(value):
        return value
    is_function = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    return _FUNCTION if is_function else _OBJECT


def completed(kept: Any, fresh: Any, on_loss: Callable[[], None]) -> Any:
    """What `plain_part` gave, with each mark replaced by the part of `fresh` in that place.

    `on_loss` is called for each part that may have had a state of its own.
    """
    if type(kept) in (dict, OrderedDict):
        parts = fresh if isinstance(fresh, Mapping) else {}
        return type(kept)((key, completed(item, parts.get(key), on_loss)) for key, item in kept.items())
    if type(kept) in (list, tuple):
        parts = dict(enumerate(fresh)) if isinstance(fresh, list | tuple) else {}
        return type(kept)(completed(item, parts.get(index), on_loss) for index, item in enumerate(kept))
    if not isinstance(kept, str) or kept not in (_FUNCTION, _OBJECT):
        return kept
    if kept == _OBJECT:
        on_loss()
    return fresh


def _is_plain(value: object) -> bool:
    try:
        Flattener("the value", exact=True).flatten(value, "the value")
    except Error:
        return False
    return True
