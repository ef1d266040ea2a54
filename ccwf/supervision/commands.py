"""The vocabulary of `Supervisor`: what happens to it, and what it wants done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..protocol.events import Evaluated, Failure, RoundFinished
from ..protocol.messages import Answer, Commit, Copied, Died, Down, Report


@dataclass(frozen=True, slots=True)
class Begin:
    pass


@dataclass(frozen=True, slots=True)
class Received:
    site: str
    message: Answer | Report | Commit | Copied | Died


@dataclass(frozen=True, slots=True)
class Connectivity:
    site: str
    connected: bool


@dataclass(frozen=True, slots=True)
class Arrived:
    """A site's job process has shown its keys. If it comes `again`, what was sent to it before is lost."""

    site: str
    again: bool


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class AbortRequested:
    reason: str


@dataclass(frozen=True, slots=True)
class Fault:
    """The server has found that the job cannot go on, for a cause at that site."""

    site: str
    reason: str


@dataclass(frozen=True, slots=True)
class Send:
    sites: Sequence[str]
    message: Down


@dataclass(frozen=True, slots=True)
class Save:
    """The ledger has changed. It must be on the disk before any of the other commands is carried out."""


@dataclass(frozen=True, slots=True)
class Redeploy:
    site: str


@dataclass(frozen=True, slots=True)
class Note:
    kind: str
    site: str
    round: int | None
    detail: str


@dataclass(frozen=True, slots=True)
class Ignore:
    site: str
    what: str


@dataclass(frozen=True, slots=True)
class Finish:
    failure: Failure | None


Input: TypeAlias = Begin | Received | Connectivity | Arrived | Tick | AbortRequested | Fault
Command: TypeAlias = Send | Save | Redeploy | Note | Ignore | RoundFinished | Evaluated | Finish
