"""The `meta` of a patched trainer's update."""

from collections.abc import Mapping
from typing import Any

from ...errors import Error
from ..model import MetaKey

_ATTRIBUTE = "__fl_meta__"


def update_meta(model: object, weight: int) -> dict[str, Any]:
    """The site's `weight`, and over it whatever the model gives in its attribute `__fl_meta__`."""
    own = getattr(model, _ATTRIBUTE, None) or {}
    if not isinstance(own, Mapping):
        raise Error(f"the model's {_ATTRIBUTE} must be a dict, not {type(own).__name__}")
    return {MetaKey.NUM_STEPS_CURRENT_ROUND: weight, **own}
