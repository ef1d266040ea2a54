"""From what a job's code reports or logs to plain numbers under flat names, such as `dice/liver`."""

import math
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from ..errors import Error, shareable
from .pooling.parts import Pooled, PooledNumber

MAX_METRICS = 1000  # numbers in one task's metrics, or in one call of `log`
MAX_ITEMS = 256  # numbers in one list or array. A longer list is likelier to be per patient than per class
MAX_DEPTH = 8
MAX_NAME = 200


class _Unfit(Exception):
    """The reason why a value cannot be recorded, as the end of a sentence about it. It never quotes the value."""


def flatten(values: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, str]]:
    """Return the numbers in `values` by their flat names, and the reason for each key that is not wholly in them.

    Those of a `Sum`, `Mean` or `AUC` are `PooledNumber`s.
    """
    numbers: dict[str, float] = {}
    faults: dict[str, str] = {}
    # Single numbers come first, so that no list takes the room or the name of a job's key metric.
    for key, value in sorted(values.items(), key=lambda item: as_number(item[1]) is None):
        try:
            found = dict(_numbers_in(key, value, faults, key, depth=0))
            if len(numbers) + len(found) > MAX_METRICS:
                raise _Unfit(f"goes over the limit of {MAX_METRICS:,} numbers in all")
            if not numbers.keys().isdisjoint(found):
                raise _Unfit("gives a name that is taken")
            numbers |= found
        except _Unfit as fault:
            faults[key] = str(fault)
    return numbers, faults


def as_number(value: Any) -> float | None:
    """The value of a number, or of an array or tensor that holds just one. None for anything else."""
    try:
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def as_step(value: Any) -> int | None:
    """The value as a whole number of 64 bits, or None if it is not one."""
    if not isinstance(value, Integral):
        value = as_number(value)
        if value is None or not value.is_integer():
            return None
    return int(value) if abs(int(value)) < 2**63 else None


def checked_name(name: object) -> str:
    """Return `name` as text that can be encoded, or raise if it cannot be a metric's name."""
    if not isinstance(name, str) or len(name) > MAX_NAME:
        rule = f"a metric's name must be text of at most {MAX_NAME} characters"
        raise shareable(Error(f"{rule}, not {repr(name)[:MAX_NAME]}"), rule)
    return name.encode(errors="replace").decode()


def _numbers_in(name: str, value: Any, faults: dict[str, str], key: str, depth: int) -> list[tuple[str, float]]:
    """Return the numbers in `value`, each with a flat name that begins with `name`.

    A part that is no number is noted in `faults` under `key`, and the rest is kept. Going over a limit raises `_Unfit`.
    """
    if len(name) > MAX_NAME:
        raise _Unfit(f"gives a name of more than {MAX_NAME} characters")
    if isinstance(value, Pooled):
        value = value._numbers
    if not hasattr(value, "to_dict") and (number := as_number(value)) is not None:
        return [(name.encode(errors="replace").decode(), value if isinstance(value, PooledNumber) else number)]
    if depth >= MAX_DEPTH:
        raise _Unfit(f"is nested more than {MAX_DEPTH} deep")
    parts = _parts(value)
    if parts is None:
        faults[key] = f"{'holds' if depth else 'is'} a {type(value).__name__}, not a number"
        return []
    limit = MAX_METRICS if isinstance(value, Mapping) else MAX_ITEMS
    found: dict[str, float] = {}
    for label, part in parts:
        for flat_name, number in _numbers_in(f"{name}/{label}", part, faults, key, depth + 1):
            if flat_name in found:
                raise _Unfit("gives a name that is taken")
            found[flat_name] = number
        if len(found) > limit:
            raise _Unfit(f"holds more than {limit:,} numbers")
    return list(found.items())


def _parts(value: Any) -> Iterator[tuple[object, Any]] | None:
    """The labels and items of a container, or None if `value` is no container."""
    shape = getattr(value, "shape", None)
    if shape and math.prod(shape) > MAX_ITEMS:
        raise _Unfit(f"holds more than {MAX_ITEMS:,} numbers")
    if shape and hasattr(value, "to_dict"):  # pandas, which has labels
        value = value.to_dict()
    elif shape and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    return enumerate(value) if isinstance(value, list | tuple) else None
