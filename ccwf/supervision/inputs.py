"""The inputs of `Supervisor`: all that can happen to a workflow."""

from dataclasses import dataclass
from typing import TypeAlias

from ..protocol.messages import Answer, Commit, Copied, Died, Report


@dataclass(frozen=True, slots=True)
class Begin:
    """The workflow's turn has come. This is always the first input."""


@dataclass(frozen=True, slots=True)
class Received:
    """A message has come from a site, or from the server's own job process."""

    site: str
    message: Answer | Report | Commit | Copied | Died


@dataclass(frozen=True, slots=True)
class Connectivity:
    """A site's daemon has stopped acknowledging what the server sends it, or has caught up again."""

    site: str
    connected: bool


@dataclass(frozen=True, slots=True)
class Arrived:
    """A site's job process has shown its keys. If it comes `again`, all that was sent to the site before is lost."""

    site: str
    again: bool


@dataclass(frozen=True, slots=True)
class Tick:
    """The time that `Supervisor.deadline` named has come."""


@dataclass(frozen=True, slots=True)
class AbortRequested:
    """An admin, or the user of a simulation, wants the job stopped."""

    reason: str


@dataclass(frozen=True, slots=True)
class Fault:
    """The server has found that the job cannot go on, for a cause at that site."""

    site: str
    reason: str


Input: TypeAlias = Begin | Received | Connectivity | Arrived | Tick | AbortRequested | Fault
