"""How the catalog describes one of NVFlare's classes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

Seconds = Annotated[float, Meta(ge=0)]


class ComponentKind(NamedTuple):
    """One of NVFlare's classes: its role in a job, and what becomes of each argument."""

    role: str
    reads: Mapping[str, tuple[Any, Any]] = MappingProxyType({})
    """The type and default of each argument that is read here."""
    idle: str = ""
    """Arguments that cannot change a result, or that are refused or read elsewhere."""
    passes: str = ""
    """Arguments that go to the workflow, which checks them: `theirs`, or `theirs:ours`."""
    use: str = ""
    """The workflow that it is a half of."""


def texts(**defaults: Any) -> dict[str, tuple[Any, Any]]:
    return {name: (str, default) for name, default in defaults.items()}
