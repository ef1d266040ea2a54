"""What the pages need to know of a server, or of a folder of simulations."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from ..protocol.events import JobStarted, SiteActive, Status
from ..protocol.requests import JobInfo, Overview


@dataclass(frozen=True, slots=True)
class JobSnapshot:
    """Where one job stands now."""

    info: JobInfo
    started: JobStarted
    """Made from the job's signed order."""
    history: object
    """Differs whenever the events that were read earlier may no longer be the job's, as after a resume."""
    result_folder: Path | None = None
    """A folder that has the result.json of the job as it has ended."""


class NewEvents(NamedTuple):
    """A page of a job's encoded events, as `Store.events` gives it, with what the sites are doing."""

    rows: Sequence[object]
    next: int
    whole: bool
    activity: Sequence[SiteActive] = ()


class PageSource(Protocol):
    """Where sites and jobs are read from. Any thread may call it, and a method raises an `Error` if it cannot tell."""

    title: str

    def overview(self) -> Overview | None:
        """The server and its sites, if there is a server."""

    def jobs(self, statuses: tuple[Status, ...], before: float | None, limit: int) -> list[JobInfo]:
        """The newest jobs with one of the `statuses` that were submitted `before` that time."""

    def job(self, job_id: str) -> JobSnapshot:
        """Raises JobNotFound if there is none."""

    def events(self, job_id: str, after: int) -> NewEvents: ...

    def origin(self, job: JobInfo) -> str:
        """Who submitted the job, or where it lies."""

    def unreadable(self) -> list[str]:
        """A line for each place whose job is missing from the lists, since it cannot be read."""

    def commands(self, job: JobInfo) -> list[tuple[str, str]]:
        """What this user can do about the job now, each with its shell command."""

    def site_command(self, site: str, org: str, verb: str) -> str:
        """The shell command that gives the console's `verb` for a site, or "" if this user may not."""

    def close(self) -> None: ...
