"""Writing result.json, in a layout that people can read and that stays small for thousands of sites."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..disk import replacing
from ..errors import Error
from ..job.integration import integration_of
from .paths import FILE_NAME

_LEVELS_SPREAD = 6  # of nesting that are spread over lines; one site's score in one round then takes one line
_to_json = json.JSONEncoder(allow_nan=False).encode


def write_result(document: dict[str, Any], directory: Path) -> None:
    """Write result.json and, for a job in another framework's layout, the result files of that framework."""
    _write_json(document, directory / FILE_NAME)
    if layout := document.get("provenance", {}).get("layout"):
        for name, content in integration_of(layout).result_files(document).items():
            _write_json(content, directory / name)


def _write_json(document: dict[str, Any], path: Path) -> None:
    try:
        with replacing(path) as partial, partial.open("w", encoding="ascii") as file:
            file.writelines(_json_text(document, _LEVELS_SPREAD))
            file.write("\n")
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"cannot write {path}: {error}") from None


def _json_text(value: object, levels: int, indent: str = "\n") -> Iterator[str]:
    """`value` as JSON, a little at a time, so that the text is never in memory whole.

    In the outer `levels` of nesting each item has a line of its own. Whatever lies deeper stays on its item's line.
    """
    if not levels or not value or not isinstance(value, dict | list):
        yield _to_json(value)
        return
    inner = f"{indent} "
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{inner}{_to_json(key)}: "
            yield from _json_text(item, 1 if key == "logged" else levels - 1, inner)
    else:
        for index, item in enumerate(value):
            yield f"{',' if index else '['}{inner}"
            yield from _json_text(item, levels - 1, inner)
    yield indent + ("}" if isinstance(value, dict) else "]")
