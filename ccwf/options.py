"""How a message names an option: as a command's flag, or as the argument that a Python caller would pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .file_names import refusing_unspellable_names

_ARGUMENTS = {
    "-w": "workspace=",
    "--resume": "resume=True",
    "--relay": "relay=True",
    "--debug": "debug=True",
    "--from": "start_from=",
}
_in_python = ContextVar("in_python", default=False)


@contextmanager
def called_from_python() -> Iterator[None]:
    """Make the messages within the block name Python arguments. The public functions use it; the commands do not."""
    token = _in_python.set(True)
    try:
        with refusing_unspellable_names():
            yield
    finally:
        _in_python.reset(token)


def option(flag: str, value: str | None = None) -> str:
    """Name an option, such as `--backend ray` for a command, and `backend='ray'` in Python."""
    if not _in_python.get():
        return flag if value is None else f"{flag} {value}"
    argument = _ARGUMENTS.get(flag) or f"{flag.lstrip('-').replace('-', '_')}="
    return argument if value is None else f"{argument}{value!r}"


def override(key: str, value: object = None) -> str:
    """Name an override, such as `--set lr` for a command, and `overrides['lr']` in Python."""
    if not _in_python.get():
        return f"--set {key}" if value is None else f"--set {key}={value}"
    return f"overrides[{key!r}]" if value is None else f"overrides={ {key: value} }"
