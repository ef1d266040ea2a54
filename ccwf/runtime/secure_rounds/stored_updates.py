"""A site's updates in a secure job, each of which is on its disk before anything that follows from it leaves."""

import weakref
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from ...codec import decode, encode
from ...execution.calls import Outcome
from ...storage.sum_journal import Slot
from ...tensors.frozen.split_model import changing_part
from ...tensors.model import source_of
from ...tensors.packed import Packed, Source
from ...tensors.snapshot_file import SnapshotFile
from ...workflow.records import Score, Update
from ..sums.outbox import Outbox, UpdateKey, UpdateStamp
from ..task_runner import TaskRunner
from ..task_state import TaskPosition

NO_UPDATE = UpdateStamp(b"none", has_data=False)
"""Stands for the update of a site that does not train, and whose inputs are all 0."""


class TrainedUpdate(NamedTuple):
    """The result of one training, and where it belongs."""

    key: UpdateKey
    base: bytes
    """The digest of the shared model that the training began with."""
    outcome: Outcome
    checksum: bytes | None
    """That of its file, if it was read from the outbox."""

    @property
    def has_data(self) -> bool:
        return self.outcome.model is not None and self.outcome.score.examples > 0

    def gave(self, update: Update) -> bool:
        """Whether `update` has this model, and all that an average reads of this score."""
        counted = attrgetter("examples", "rounded_up_by", "counted", "omitted")
        has_model = self.outcome.model is None or self.outcome.model is source_of(update.model)
        return has_model and bool(counted(update.score) == counted(self.outcome.score))


class _UpdateFields(NamedTuple):
    """What an update's file holds besides its models. Those are the state's, and then the update's if it has one."""

    base: bytes
    score: Score
    state: bytes
    has_model: bool


class StoredUpdates:
    """The trainings of one view. One that an earlier view has stored is not done again, even after a restart.

    `KeptUpdates` does the same in memory, to save time. Here a second update would show what the first one held.
    """

    def __init__(self, tasks: TaskRunner, outbox: Outbox) -> None:
        self._tasks = tasks
        self._outbox = outbox
        self._turns: Counter[int] = Counter()  # by round
        self.bases: weakref.WeakKeyDictionary[Source, bytes] = weakref.WeakKeyDictionary()
        """For each update that this site has trained, the digest of the shared model that it comes from."""

    async def train(self, model: Packed, base: bytes, position: TaskPosition) -> TrainedUpdate:
        """Train `model`, which is the shared model with the digest `base` or one of this site's updates of it."""
        key = UpdateKey(position.workflow, position.round, self._turns[position.round])
        self._turns[position.round] += 1
        stored, checksum = await self._tasks.offload(self._read, key, base)
        outcome = await self._tasks.train(model, position, stored)
        if outcome.model is not None:
            self.bases[outcome.model] = base
        return TrainedUpdate(key, base, outcome, checksum)

    async def store(self, trained: TrainedUpdate, first: Slot) -> UpdateStamp:
        """Put the update and `ctx.state` on the disk, unless they are there. `first` is the first slot to use them."""
        checksum = trained.checksum
        if checksum is None:
            outcome = trained.outcome
            own = [] if outcome.model is None else [changing_part(await outcome.model.load())]
            fields = encode(_UpdateFields(trained.base, outcome.score, outcome.state.body, bool(own)))
            models = [*outcome.state.models, *own]
            checksum = await self._tasks.offload(
                self._outbox.store_update, trained.key, first, trained.has_data, fields, models
            )
        return UpdateStamp(checksum, trained.has_data)

    def _read(self, key: UpdateKey, base: bytes) -> tuple[Outcome | None, bytes | None]:
        """The stored outcome and its checksum, if it comes from that model. It lacks any frozen part."""
        if (found := self._outbox.read_update(key)) is None:
            return None, None
        encoded, models, checksum = found
        fields: _UpdateFields = decode(encoded, _UpdateFields)
        if fields.base != base:
            return None, None
        of_state = list(models)
        model = of_state.pop() if fields.has_model else None
        return Outcome(model, fields.score, state=SnapshotFile(fields.state, of_state)), checksum
