"""Command lines with `{name}` in them. They are split first, so a value is never split or seen by a shell."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ccwf

BUILT_IN = ("site", "data", "workdir", "job_id")
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.-]*\})\}|(?<!\$)\{([A-Za-z_][\w.-]*)\}")
# A use of the params other than by a quoted name.
_ALL_PARAMS = re.compile(r"""(\bctx\.params\b|\bjob_params['"]\])(?!\[['"]|\.get\(['"])""")


def split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise ccwf.Error(f"cannot split {line!r} into words: {str(error).lower()}.") from None


def faults(line: str, params: Mapping[str, Any]) -> Iterator[str]:
    """Yield a fault for each placeholder that names neither a param nor a built-in value."""
    known = [*BUILT_IN, *dict(_flat(params))]
    for name in dict.fromkeys(match[2] for match in _PLACEHOLDER.finditer(line)):
        if name and name not in known:
            yield f"{{{name}}} is none of {', '.join(known)}. Add it to params, or write {{{{{name}}}}} for the text."


def unused(line: str, params: Mapping[str, Any], folder: Path) -> list[str]:
    """The params that are in no placeholder of `line`, and that none of the job's Python files can be reading."""
    placed = [f"{match[2]}." for match in _PLACEHOLDER.finditer(line) if match[2]]
    names = [name for name in params if not any(path.startswith(f"{name}.") for path in placed)]
    for path in folder.rglob("*.py") if names else ():
        source = path.read_text(errors="replace") if path.is_file() else ""
        if _ALL_PARAMS.search(source):
            return []
        names = [name for name in names if f'"{name}"' not in source and f"'{name}'" not in source]
    return names


def placed_params(line: str, params: Mapping[str, Any]) -> str:
    """The values that `params` give the placeholders of `line`, as text by which two workflows' can be compared."""
    values = dict(_flat(params))
    return repr([values.get(match[2]) for match in _PLACEHOLDER.finditer(line) if match[2] not in (None, *BUILT_IN)])


def expand(line: str, ctx: ccwf.Context) -> list[str]:
    """The words of `line`, with each placeholder replaced by its value at this site."""
    values = dict(_flat(ctx.params)) | {name: getattr(ctx, name) for name in BUILT_IN}
    for fault in faults(line, ctx.params):
        raise ccwf.Error(fault)

    def replace(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        if match[2] == "data" and ctx.data is None:
            raise ctx._tables.no_data("the executor uses {data}")
        value = values[match[2]]
        return json.dumps(value) if isinstance(value, bool | list | dict | None) else str(value)

    return [_PLACEHOLDER.sub(replace, word) for word in split(line)]


def _flat(params: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every param at any depth, under its dotted name."""
    for name, value in params.items():
        yield prefix + name, value
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
