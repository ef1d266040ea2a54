"""`ctx.state`: written after every task that changed it, and rolled back to the last commit in every new view.

The state has no copy at another site. So the server is told of each write, and each view names the write that the
site must have. A commit comes by another site's link, and could overtake that word. So the result of the task that
first writes a state waits for the server's answer: without it, the state's loss would go unnoticed.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from ..errors import Error
from ..execution.loaded_job import LoadedJob
from ..protocol.events import Warned
from ..protocol.messages import StateSaved
from ..storage.recovery_files import STATE, Point, RecoveryFiles
from ..tensors.average import Offload
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.value_codec import NO_STATE

SMALL = 16 * 1024  # bytes of state that stay in memory between tasks
_NO_DIGEST = NO_STATE.digest()

Emit: TypeAlias = Callable[[StateSaved | Warned], None]
_REMEDY = "Restore that file from a backup, or delete it, and resume the job"


class TaskPosition(NamedTuple):
    """The place of a task in its job: its workflow, view and round, and what has been committed before it."""

    workflow: int
    view: int
    line: Mapping[int, int]
    """The last round that was committed in each view."""
    round: int
    saved: StateSaved | None = None
    """The last state that this site wrote in committed work, as far as the server knows."""


class TaskState:
    """One site's `ctx.state`, between its tasks: in memory if it is small, and always in the site's recovery files.

    It needs no lock, since tasks run one at a time and a task of an old view ends before one of a new view begins.
    """

    def __init__(self, job: LoadedJob, site: str, files: RecoveryFiles, offload: Offload, emit: Emit) -> None:
        self._job = job
        self._site = site
        self._files = files
        self._offload = offload
        self._emit = emit
        self.digest = _NO_DIGEST
        self._current: SnapshotFile | Point = NO_STATE  # the state itself, or the point of its file
        self._now = Point(0, 0)
        self._unnoted_view: int | None = None
        self._noted = asyncio.Event()

    def await_note_in(self, view: int) -> None:
        """Have `save` wait for `stop_awaiting_note` in this view, since the server knows of no state here yet."""
        self._unnoted_view = view
        self._noted = asyncio.Event()

    def stop_awaiting_note(self) -> None:
        """The server has noted the state, or the view is over and none of its work will count."""
        self._noted.set()

    async def at(self, position: TaskPosition) -> SnapshotFile:
        """Return the state that a task begins with. The first task of a view gets that of the last commit."""
        now = Point(position.view, position.round)
        new_view = now.view != self._now.view
        current = self._committed(position) if new_view else self._current
        try:
            snapshot: SnapshotFile = (
                await self._offload(self._files.read, current) if isinstance(current, Point) else current
            )
        except Error as error:
            raise Error(f"this site's ctx.state cannot be restored: {error}. {_REMEDY}") from None
        if new_view:
            self._current = current
            self.digest = _NO_DIGEST if snapshot is NO_STATE else snapshot.digest()
        self._now = now if new_view else max(self._now, now)
        return snapshot

    async def save(self, snapshot: SnapshotFile) -> None:
        """Write the state that a task has left, and tell the server, unless the task did not change it."""
        small = len(snapshot.body) + sum(model.layout.nbytes for model in snapshot.models) <= SMALL
        if snapshot == NO_STATE:
            digest = _NO_DIGEST
        else:
            digest = snapshot.digest() if small else await self._offload(snapshot.digest)
        if digest != self.digest:
            await self._offload(self._files.write, self._now, snapshot)
            self._current = snapshot if small else self._now
            self.digest = digest
            self._emit(StateSaved(self._now.view, self._now.round, self._job.attempt))
            if self._now.view == self._unnoted_view:
                await self._noted.wait()

    def _committed(self, position: TaskPosition) -> SnapshotFile | Point:
        """The state to go on from. If the last commit's is missing, that fails a strict job until it is resumed."""
        found = self._files.latest(position.line)
        saved = position.saved
        if saved is not None and (found is None or found < (saved.view, saved.round)):
            workflow = self._job.workflows[position.workflow]
            instead = "an empty one" if found is None else "an older one"
            holds = " (with its local tensors)" if self._job.local else ""
            if not workflow.controller.min_clients and self._job.attempt == saved.attempt:
                raise Error(
                    f"this site's ctx.state{holds} of round {saved.round} is missing, as it is when the site was "
                    "reinstalled, or it or the server was restored from a backup. Resume the job to go on with "
                    f"{instead}, or first put {Point(saved.view, saved.round).file_name(STATE)} back in the site's "
                    "recovery folder"
                )
            message = (
                f"its ctx.state{holds} was missing and it went on with {instead}, "
                "so the model may differ from that of an undisturbed job"
            )
            self._emit(Warned(self._site, workflow.name, position.round, message))
        return found or NO_STATE
