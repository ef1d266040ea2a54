"""What a site keeps of the workflow `alone`: its model, and a `ctx.state` apart from the rest of the job's.

No checkpoint holds these, so they never reach another site by themselves. The model and the state share one file for
each round, and so are never of different rounds. The files roll back with the job, as those of `ctx.state` do.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from ..codec import decode, encode
from ..errors import Error, too_new
from ..execution.calls import Outcome, Task
from ..gate.task_gate import examples_of
from ..storage.recovery_files import RECOVERY, Point, RecoveryFiles
from ..tensors.average import Offload
from ..tensors.packed import Packed
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.value_codec import NO_STATE, freeze, thaw
from .task_state import TaskPosition

FORMAT = 1


class _KeptFormat(Struct):
    """The one field that the stored form has in every format. It is read first, so that a newer one can be named."""

    format: int


class _KeptBody(_KeptFormat):
    """The body of a file. Its models are the kept one, then those of `ctx.state`, then those of `workflow_state`."""

    workflow: int
    ctx_state: bytes
    ctx_models: int
    workflow_state: bytes
    trained: bool
    """Whether any round so far has given an update."""
    examples: float | None
    """The count of the latest update, if the job's code gave one."""
    best_round: int | None


class KeptModel(NamedTuple):
    """One round of a site's training alone."""

    round: int
    model: Packed
    ctx_state: SnapshotFile
    """With the local tensors."""
    workflow_state: Mapping[str, Any]
    body: _KeptBody


class AloneModels:
    """The files of a site's latest and best round alone. In such a workflow it also stands in for `TaskState`."""

    def __init__(self, directory: Path, offload: Offload) -> None:
        self.latest_files = RecoveryFiles(directory / RECOVERY, "alone")
        self.best_files = RecoveryFiles(directory / RECOVERY, "alone-best")
        self._offload = offload
        self._view = 0
        self._state = NO_STATE
        self.digest = b""
        self._trained = False
        self._examples: float | None = None
        self._best_round: int | None = None

    async def at(self, position: TaskPosition) -> SnapshotFile:
        """Return the state that a task begins with. The first task of a view gets the one that was last kept."""
        if position.view != self._view:
            kept = await self.latest(position)
            await self.save(kept.ctx_state if kept else NO_STATE)
            self._trained = kept.body.trained if kept else False
            self._examples = kept.body.examples if kept else None
            self._best_round = kept.body.best_round if kept else None
            self._view = position.view
        return self._state

    async def save(self, snapshot: SnapshotFile) -> None:
        """Hold the state that a task has left, for the next task and for `keep`."""
        self._state = snapshot
        self.digest = await self._offload(snapshot.digest)

    def note_training(self, trained: Outcome) -> None:
        if trained.model is not None:
            self._trained = True
            self._examples = examples_of(Task.TRAIN, trained.score)

    async def keep(self, model: Packed, state: Mapping[str, Any], position: TaskPosition, best: bool) -> None:
        own = await self.at(position)
        given = freeze(dict(state), "the kept state")
        if best:
            self._best_round = position.round
        body = _KeptBody(
            format=FORMAT,
            workflow=position.workflow,
            ctx_state=own.body,
            ctx_models=len(own.models),
            workflow_state=given.body,
            trained=self._trained,
            examples=self._examples,
            best_round=self._best_round,
        )
        stored = SnapshotFile(encode(body), [model, *own.models, *given.models])
        for files in (self.best_files, self.latest_files) if best else (self.latest_files,):
            await self._offload(files.write, Point(position.view, position.round), stored)

    async def latest(self, position: TaskPosition) -> KeptModel | None:
        """The last committed round that the site has kept in this workflow."""
        kept = await self._read(self.latest_files, position.line)
        return kept if kept and kept.body.workflow == position.workflow else None

    async def chosen(self, line: Mapping[int, int]) -> KeptModel | None:
        """The model that stands for the site: its best, or else its last. None if it has trained none."""
        last = await self._read(self.latest_files, line)
        if last is None or not last.body.trained:
            return None
        if last.body.best_round in (None, last.round):
            return last
        best = await self._read(self.best_files, line)
        if best is None or (best.body.workflow, best.round) != (last.body.workflow, last.body.best_round):
            raise Error(
                f"the best model that this site trained alone, of round {last.body.best_round}, is missing from its "
                "recovery folder. Restore it from a backup, or delete the other files named alone-*, and resume the job"
            )
        return best

    async def _read(self, files: RecoveryFiles, line: Mapping[int, int]) -> KeptModel | None:
        if (point := files.latest(line)) is None:
            return None
        try:
            stored: SnapshotFile = await self._offload(files.read, point)
        except Error as error:
            remedy = "Restore that file from a backup, or delete it, and resume the job"
            raise Error(f"the model that this site trained alone cannot be restored: {error}. {remedy}") from None
        if (version := decode(stored.body, _KeptFormat).format) > FORMAT:
            raise Error(too_new("the file of the model that this site trained alone", version, FORMAT))
        body = decode(stored.body, _KeptBody)
        model, *others = stored.models
        ctx_state = SnapshotFile(body.ctx_state, others[: body.ctx_models])
        workflow_state = thaw(SnapshotFile(body.workflow_state, others[body.ctx_models :]))
        return KeptModel(point.round, model, ctx_state, workflow_state, body)
