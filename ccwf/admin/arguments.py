"""Checks of callers' arguments, so that a wrong one is a `ConfigError` that names it."""

import math
import numbers
import os
import reprlib
from contextlib import suppress
from pathlib import Path

from ..errors import ConfigError


def wrong(argument: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"{argument} must be {wanted}, not {reprlib.repr(value)}.")


def as_name(argument: str, value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or len(value) > 255:
        raise wrong(argument, "printable text of at most 255 characters", value)
    return str(value)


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
