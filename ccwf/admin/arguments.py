"""Checks of callers' arguments, so that a wrong one is a `ConfigError` that names it."""

import math
import numbers
import os
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

from ..errors import ConfigError
from ..protocol.events import Status

_STATUSES = {  # what each word of a filter stands for
    **{status.removeprefix("FINISHED:"): [status] for status in Status},
    "FINISHED": [status for status in Status if status.finished],
    "FAILED": [Status.CAN_NOT_SCHEDULE, Status.FAILED_TO_RUN, Status.EXECUTION_EXCEPTION, Status.ABNORMAL],
}


def wrong(argument: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"{argument} must be {wanted}, not {reprlib.repr(value)}.")


def as_name(argument: str, value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or len(value) > 255:
        raise wrong(argument, "printable text of at most 255 characters", value)
    return str(value)


def as_names(argument: str, value: object) -> list[str]:
    """One name, or a collection of any number."""
    is_collection = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
    return [as_name(argument, name) for name in (cast(Collection[object], value) if is_collection else [value])]


def as_statuses(argument: str, value: object) -> tuple[Status, ...]:
    """The statuses that one word or several stand for. Case does not count, and `FINISHED:` may be left out."""
    wanted = f"one of {', '.join(_STATUSES)}, or several"
    statuses = []
    for word in as_names(argument, value):
        if not (meant := _STATUSES.get(word.upper().removeprefix("FINISHED:"))):
            raise wrong(argument, wanted, word)
        statuses += meant
    if not statuses:
        raise wrong(argument, wanted, value)
    return tuple(dict.fromkeys(statuses))


def as_count(argument: str, value: object, most: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and 0 <= int(value) <= (most or math.inf):
        return int(value)
    raise wrong(argument, f"a whole number from 0 to {most:,}" if most else "a whole number from 0 up", value)


def as_seconds(argument: str, value: object) -> float:
    """A timeout in seconds. None and 0 mean that there is no limit, and give infinity."""
    if value is None:
        return math.inf
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0:
            return float(value) or math.inf
    raise wrong(argument, "a number of seconds, or None", value)


def as_path(argument: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value)) or "\0" in text:
        raise wrong(argument, "a folder's path", value)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
