"""The commands of `Supervisor`: what it wants its driver to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..protocol.events import Evaluated, Failure, RoundFinished
from ..protocol.messages import Down
from .waiting.rules import Need


@dataclass(frozen=True, slots=True)
class Send:
    """Send one message to each of these sites. `SERVER` among them is the server's own job process."""

    sites: Sequence[str]
    message: Down


@dataclass(frozen=True, slots=True)
class Save:
    """Store the ledger, which has changed. It must be on the disk before any of the other commands is carried out."""


@dataclass(frozen=True, slots=True)
class Redeploy:
    """Have the site start a new job process."""

    site: str


@dataclass(frozen=True, slots=True)
class Note:
    """Add a `Notice` to the job's events. The driver gives it the time of day."""

    kind: str
    site: str | None
    round: int | None
    detail: str


@dataclass(frozen=True, slots=True)
class Ignore:
    """Log that a site's message was dropped."""

    site: str
    what: str


@dataclass(frozen=True, slots=True)
class LogState:
    """Log how the workflow stands and what led to that, for an operator who wants to know why it is stuck."""

    occasion: str
    state: str


@dataclass(frozen=True, slots=True)
class Finish:
    """Go on to the next workflow or, after a failure, end the job. This is always the last command."""

    failure: Failure | None
    needs: tuple[Need, ...] = ()
    """If the workflow has failed only because sites are away, those with which it could go on."""


Command: TypeAlias = Send | Save | Redeploy | Note | Ignore | LogState | Finish | RoundFinished | Evaluated
"""An event among the commands is to be added to the job's events."""
