"""What a site keeps of its training for a later workflow that asks for the site's own model."""

import math
from pathlib import Path

from ..codec import decode, encode
from ..execution.calls import Outcome, Task
from ..gate.task_gate import examples_of
from ..storage.recovery_files import RECOVERY, Point, RecoveryFiles
from ..tensors.average import Offload
from ..tensors.snapshot_file import SnapshotFile
from .task_state import TaskPosition


class OwnModels:
    """The files with a site's update of each round and its count of examples. They roll back as its state does."""

    def __init__(self, directory: Path, offload: Offload) -> None:
        self.files = RecoveryFiles(directory / RECOVERY, "own")
        self._offload = offload

    async def save(self, trained: Outcome, position: TaskPosition) -> None:
        """Write an update and its count. Training that gave no update leaves the earlier one in force."""
        if trained.model is not None:
            own = SnapshotFile(_encoded(examples_of(Task.TRAIN, trained.score)), [await trained.model.load()])
            await self._write(own, position)

    async def save_count(self, trained: Outcome, position: TaskPosition, *, lowest: bool) -> None:
        """Write only that the site has trained, for code that answers `submit_model` and so keeps its own model.

        That may be the model of any round, even of one whose update was refused. So where the count decides whether it
        may leave, the `lowest` of all rounds is written.
        """
        examples = examples_of(Task.TRAIN, trained.score)
        if lowest and examples != 0:
            point = self.files.latest({**position.line, position.view: position.round})
            earlier = None if point is None else examples_in(await self.read(point))
            examples = min(examples or 0, math.inf if earlier is None else earlier)
        elif trained.model is None:
            return
        await self._write(SnapshotFile(_encoded(examples), []), position)

    async def read(self, point: Point) -> SnapshotFile:
        own: SnapshotFile = await self._offload(self.files.read, point)
        return own

    async def _write(self, own: SnapshotFile, position: TaskPosition) -> None:
        await self._offload(self.files.write, Point(position.view, position.round), own)


def examples_in(own: SnapshotFile) -> float | None:
    """The count that was saved with a site's own model. There is none if its code gave none, or under release 0.1.0."""
    return float(decode(own.body, float)) if own.body else None


def _encoded(examples: float | None) -> bytes:
    return b"" if examples is None else encode(examples)
