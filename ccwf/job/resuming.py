"""The order for a job's next attempt, and the check of its changes that needs the job's files."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import structs

from ..config.typed_values import free_scalar
from ..errors import ConfigError, NotAuthorized, escaped, listing
from ..options import override
from ..protocol.changes import (
    WAIT_FOR_SITES,
    WHAT_MAY_CHANGE,
    Changes,
    changes_length,
    is_plain_number,
    may_change,
    require_same_cost,
)
from ..protocol.cohorts import check_contributors
from ..protocol.order import Order
from .spec import JobSpec

_NUMBER_TAGS = ("!!int", "!!float", "!!null")


def as_changes(overrides: Mapping[str, str]) -> Changes:
    """Read the overrides of a resume. Raises a ConfigError that names each one that a resume may not make."""
    changes: Changes = {}
    faults = []
    for key, text in overrides.items():
        tag, _, untagged = text.strip().partition(" ")
        value = free_scalar(untagged.strip(), tag[2:]) if tag in _NUMBER_TAGS else free_scalar(text.strip(), "bool")
        if not may_change(key):
            faults.append(f"{override(key)}: a resume cannot change this. {WHAT_MAY_CHANGE}.")
        elif not text.strip() or not is_plain_number(value):
            faults.append(f"{override(key)}: it must be a number, or null, not {text:.60}.")
        else:
            changes[key] = value
    if faults:
        raise ConfigError(*map(escaped, faults))
    return changes


def next_attempt(order: Order, changes: Changes, *, completed: bool) -> Order:
    """The unsigned order that resumes a job. Changes of earlier resumes stay in force.

    It lets the server reopen a workflow only if the admin can mean that: the job has `completed`, or is made longer.
    """
    if order.privacy:
        require_same_cost(changes, reopens=completed)
    resumed = structs.replace(order, attempt=order.attempt + 1, changes=order.changes | changes)
    if changes:
        check_contributors(resumed)  # which the sites would refuse
    may_reopen = completed or changes_length(resumed.changed_since(order))
    return structs.replace(resumed, reopenings=order.reopenings + may_reopen)


def check_changes(spec: JobSpec, changes: Changes) -> None:
    """Raise NotAuthorized unless each change has put its number into an argument of a workflow, and nowhere else.

    `spec` was loaded with the changes among its overrides. A key such as `model.patience` may well name a param.
    """
    names = [workflow.name for workflow in spec.workflows]
    # In job.yaml an argument hides a param with the same key. An integration may change both.
    params = set(_dotted_keys(spec.params)) if spec.layout else set()
    for key, value in changes.items():
        is_argument = key == WAIT_FOR_SITES or key.rpartition(".")[0] in names
        if not is_argument or key in params or spec.overrides.get(key) != value:
            raise NotAuthorized(f"a resume cannot change {key!r}, which is no argument of {listing(names)}")


def _dotted_keys(params: Mapping[str, Any]) -> Iterator[str]:
    for name, value in params.items():
        yield name
        if isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in _dotted_keys(value))
