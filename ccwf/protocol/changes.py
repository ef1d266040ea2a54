"""What a resume may change: how long a job trains, and how long it waits. None of it changes what a round computes."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, TypeAlias

from msgspec import Meta

from ..errors import NotAuthorized

Changes: TypeAlias = dict[str, int | float | None]
"""New values, under the keys that `--set` takes. They are plain numbers, so that none can name code or a file."""

WaitLimit = Annotated[float, Meta(ge=0, le=10**9)]  # seconds
WAIT_FOR_SITES = "job.wait_for_sites"
LENGTH_ARGUMENTS = ("num_rounds", "patience")
"""The arguments by which a resume can give more rounds to a workflow that has ended."""
WHAT_MAY_CHANGE = (
    f"A resume may change {WAIT_FOR_SITES}, and a workflow's num_rounds, patience, min_clients, "
    "max_status_report_interval and timeouts, as in swarm.num_rounds"
)
MAX_CHANGES = 1000
_ARGUMENTS = (*LENGTH_ARGUMENTS, "min_clients", "max_status_report_interval")
_LARGEST = 2**53
_TAGS = {int: "!!int", float: "!!float", type(None): "!!null"}


def may_change(key: str) -> bool:
    """Whether a resume may change this key, by its spelling. Only the loaded job shows that it names a workflow."""
    workflow, _, argument = key.rpartition(".")
    if workflow in ("", "job") or "params" in workflow.split("."):
        return key == WAIT_FOR_SITES
    return argument in _ARGUMENTS or argument.endswith("_timeout")


def changes_length(keys: Iterable[str]) -> bool:
    return any(key.rpartition(".")[2] in LENGTH_ARGUMENTS for key in keys)


def is_plain_number(value: object) -> bool:
    """Whether a change may have this value. None, which turns a limit off, counts too."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value is None
    return abs(value) <= _LARGEST and math.isfinite(value)


def require_allowed(changes: Mapping[str, object]) -> None:
    """Raise NotAuthorized, with the name of the key, if a resume may not make one of these changes."""
    if len(changes) > MAX_CHANGES:
        raise NotAuthorized(f"a resume cannot change more than {MAX_CHANGES:,} settings")
    for key, value in changes.items():
        if not may_change(key) or not is_plain_number(value):
            raise NotAuthorized(f"a resume cannot change {key!r:.100}")


def require_same_cost(changes: Changes, *, reopens: bool) -> None:
    """Raise NotAuthorized for a resume of a private job that would change which sums its sites give."""
    for key in changes:
        if key.rpartition(".")[2] in (*LENGTH_ARGUMENTS, "min_clients"):
            why = "which has shared out its privacy cost among its rounds"
            raise NotAuthorized(f"a resume cannot change {key!r:.100} of a private job, {why}. Submit a new job")
    if reopens:
        raise NotAuthorized("a private job that has completed cannot be resumed. Submit a new job")


def as_overrides(changes: Changes) -> dict[str, str]:
    """The changes as the texts of overrides. Each is tagged, so that it keeps its type whatever it replaces."""
    return {key: f"{_TAGS[type(value)]} {json.dumps(value)}" for key, value in changes.items()}


def in_words(changes: Changes) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in changes.items()]
