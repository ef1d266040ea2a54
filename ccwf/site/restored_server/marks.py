"""How far a job has come by the server's own word, so that a site can tell when the server has forgotten that.

The server stores each view and commit before it tells the sites. So it goes back behind one only if its store did.
A site that followed such a view would delete its newest checkpoint, as work that does not count.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import structs

from ...errors import NotAuthorized
from ...logs import log
from ...protocol.messages import Close, Configure, Down, Recorded, View
from ...trust.credentials import SERVER
from ..conclusion import SERVER_IS_BEHIND, USE_NEWEST_MODEL

MARK = "mark.json"  # within the site's folder of the job
FORMAT = 1
_SIZE = 160  # bytes. The file is overwritten in place after each commit, which is far cheaper than replacing it.


class JobMark(msgspec.Struct, frozen=True, kw_only=True):
    """The latest view that a site has taken in a job, and the latest commit that it has heard to be stored."""

    format: int = FORMAT
    reopenings: int = 0
    """How often a resume had gone back into an ended workflow, by that view."""
    view: int = 0
    commit: tuple[int, int] | None = None
    """Its view and round."""
    at_server: bool = False
    """Whether the server made that commit. Its backup has the checkpoint of its time, so the job can go back."""

    def is_beyond(self, line: dict[int, int]) -> bool:
        """Whether a ledger with that line of committed work lacks the commit."""
        return self.commit is not None and line.get(self.commit[0], -1) < self.commit[1]

    def is_forgotten_by(self, line: dict[int, int], reopenings: int) -> bool:
        """Whether a ledger lacks the commit for no good reason. A reopening since the mark drops commits on purpose."""
        return self.is_beyond(line) and reopenings <= self.reopenings

    def after(self, view: View) -> "JobMark":
        """The mark once the site has taken `view`. Raises NotAuthorized if the server has forgotten something."""
        if self.commit and self.is_forgotten_by(view.line, len(view.reopened)) and not self.at_server:
            fact = f"it does not know that round {self.commit[1]} was committed"
            raise NotAuthorized(f"{SERVER_IS_BEHIND}: {fact} ({USE_NEWEST_MODEL})")
        if view.number <= self.view:  # a site's files are named by their view
            raise NotAuthorized(f"{SERVER_IS_BEHIND}: it sent view {view.number} after {self.view} (resume it)")
        commit = None if self.is_beyond(view.line) else self.commit
        mark = structs.replace(self, reopenings=len(view.reopened), view=view.number, commit=commit)
        for checkpoint in view.checkpoints():  # a commit that ends a view is announced only by the next
            if mark.commit is None or mark.commit < (checkpoint.view, checkpoint.round):
                commit = (checkpoint.view, checkpoint.round)
                mark = structs.replace(mark, commit=commit, at_server=SERVER in checkpoint.holders)
        return mark


class JobMarks:
    """The marks of a site's jobs. They are not synced, since other sites have them too."""

    def __init__(self, directory_of: Callable[[str], Path]) -> None:
        self._directory_of = directory_of
        self._running: dict[str, JobMark] = {}
        self._committing_at_server: dict[str, bool] = {}

    def get(self, job: str) -> JobMark:
        if job in self._running:
            return self._running[job]
        path = self._directory_of(job) / MARK
        try:
            mark = msgspec.json.decode(path.read_bytes().decode(), type=JobMark)
            if mark.format == FORMAT:
                return mark
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError, UnicodeError):
            log.warning("%s is damaged. It is written anew when the job goes on.", path, job=job)
        return JobMark()

    def note(self, job: str, message: Down) -> None:
        """Take a message of the server's for the job. Raises NotAuthorized for a view that goes back."""
        match message:
            case Configure(plan=plan):
                self._committing_at_server[job] = plan.on_server
            case View():
                self._put(job, self.get(job).after(message))
            case Recorded(view, round):
                at_server = self._committing_at_server.get(job, False)
                self._put(job, structs.replace(self.get(job), commit=(view, round), at_server=at_server))
            case Close():
                self._running.pop(job, None)
                self._committing_at_server.pop(job, None)

    def _put(self, job: str, mark: JobMark) -> None:
        self._running[job] = mark
        with suppress(OSError):
            descriptor = os.open(self._directory_of(job) / MARK, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, msgspec.json.encode(mark).ljust(_SIZE))
            finally:
                os.close(descriptor)
