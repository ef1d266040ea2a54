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
    server_controlled: bool = False
    """Whether the workflow has no half in the sites' files, so that all of its components are in the server's."""
    defaults: Mapping[str, str] = MappingProxyType({})
    """NVFlare's defaults for arguments of the workflow that differ from ours, by our names."""
    may_be_empty: str = ""
    """Arguments that it reads, and for which an empty value means "none" and not the default."""
    note: str = ""
    """What `ccwf check` says of it, after its name."""


def texts(**defaults: Any) -> dict[str, tuple[Any, Any]]:
    return {name: (str, default) for name, default in defaults.items()}
