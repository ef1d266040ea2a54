"""What a site remembers of its sums, so that no restart, rollback or deletion makes it give a slot a second input.

Two sums that differ in one site's input show that difference, whatever their masks. And a peer may know a sum as soon
as the masked inputs have left, long before any commit. So each input passes two steps, both forced onto the disk:

1. `store` writes it, or `store_update` the update from which it is computed. It may still be replaced.
2. `release` or `release_from_update` notes its slot in the journal. From then on the site sends that input or none.
"""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...codec import decode, encode
from ...errors import Error, SiteError, listing, too_new
from ...protocol.messages import CheckpointRef, Reopening
from ...storage.recovery_files import RECOVERY, Point, delete
from ...storage.sum_journal import (
    JOURNAL,
    AgreementEntry,
    CohortEntry,
    HasDataEntry,
    JournalEntry,
    KeptScoreEntry,
    PaymentEntry,
    PinEntry,
    RefusalEntry,
    ReleaseEntry,
    ReopeningEntry,
    Slot,
    SumJournal,
    begin_journal,
)
from ...tensors.frozen.selection import copy_tensors
from ...tensors.packed import Packed, pack_arrays
from ...tensors.snapshot_file import SnapshotFile, read_snapshot
from ...workflow.privacy import fits
from ...workflow.records import Score
from .rings import Vector
from .slots import hash_of

FORMAT = 1  # of the outbox's files, each of which is a `SnapshotFile` whose body begins with it


class StoredInput(NamedTuple):
    """A site's input to one slot, with the hashes of slots.py under which it was made."""

    context: bytes
    origin: bytes
    vector: Vector
    note: bytes = b""
    """What the input was computed from, if later inputs must be computed from the same. It is never sent."""


class UpdateKey(NamedTuple):
    """The place of one training in a job."""

    workflow: int
    round: int
    turn: int
    """How many times the site has trained before it in the round."""


class UpdateStamp(NamedTuple):
    """What the journal is told of a stored update, when an input that is computed from it is released."""

    checksum: bytes
    has_data: bool


class Outbox:
    """A site's journal, and its inputs to the sums of the rounds that are not committed yet.

    Its methods wait for the disk, so call them in a thread. They take a lock, since the thread of a cancelled view
    runs on beside the next view.
    """

    def __init__(self, directory: Path) -> None:
        """`directory` is the site's folder of the job."""
        self._directory = directory
        self._folder = directory / RECOVERY / "outbox"
        self._journal: SumJournal | None = None
        self._lock = threading.Lock()
        self.reopened: Sequence[Reopening] = ()
        """Those of the present view, which has been checked. The journal takes them in before it is next used."""

    def journal(self, cohort: Sequence[str]) -> SumJournal:
        """Return the journal, which is begun if there is none. Raises an Error unless it allows a sum over `cohort`."""
        with self._lock:
            journal = self._open_journal()
        _check_cohort(journal, cohort)
        if journal.refuses:
            raise Error("it was told a false total earlier in this job, and joins no more of its sums")
        return journal

    def require_same_journals(self, peers: Mapping[str, str]) -> None:
        """Raise an Error that names a peer whose journal is not the one that it had in the earlier sums."""
        with self._lock:
            cohort = self._open_journal().cohort
        _check_peers(cohort.journals if cohort else {}, peers)

    def require_new_start(self, last: CheckpointRef | None) -> None:
        """Raise an Error unless the sites have agreed on the commit `last` since the job's latest reopening."""
        with self._lock:
            agreed = self._open_journal().agreed_since_reopening
        if last is None or (last.view, last.round) not in agreed:
            raise Error(
                "an earlier workflow was reopened, and this one is to run from a model of before that. "
                "A second input to its sums could show this site's data"
            )

    def refuse_for_good(self) -> None:
        """Join no more sums. Whether a site fails on a total tells of its input, so it must not be asked twice."""
        with self._lock:
            self._open_journal().add(RefusalEntry())

    def pin(self, name: str, text: str) -> bool:
        """Whether `text` is the first that the job has given under that name."""
        with self._lock:
            journal = self._open_journal()
            if name not in journal.pins:
                journal.add(PinEntry(name, hash_of(text)))
            return journal.pins[name] == hash_of(text)

    # Inputs that are stored as they are sent.

    def pay(self, slot: Slot, rho: float, budget: float) -> None:
        """Pay for the input of a private sum, out of the workflow's `budget`, before it is computed.

        Only one input to a slot can ever leave, so a second attempt at the same price is free.
        """
        with self._lock:
            journal = self._open_journal()
            if is_released(slot, journal.released):
                raise _second_input(slot)
            if journal.paid.get(slot) == rho:
                return
            spent = math.fsum(each.rho for each in journal.payments if each.slot.workflow == slot.workflow)
            if not fits(spent + rho, budget):
                raise Error(
                    f"a private_sum asks for rho = {rho:.6g}, but the workflow has spent {spent:.6g} of the "
                    f"{budget:.6g} that its privacy_cost declares. Note that `self.rounds` has fewer rounds after a "
                    "recovery, so share the cost out by `num_rounds`. A sum that is needed once must come before `run` "
                    "first reads `self.rounds`, or have its total kept in the commit's state"
                )
            journal.add(PaymentEntry(slot, rho))

    def store(self, slot: Slot, given: StoredInput) -> None:
        """Write the input of a slot that has not been released."""
        with self._lock:
            if is_released(slot, self._open_journal().released):
                raise _second_input(slot)
            fields = (given.context, given.origin, given.note)
            _write(self._path("input", *slot), fields, [pack_arrays({"input": given.vector})])

    def release(self, slot: Slot, context: bytes, cohort: CohortEntry) -> StoredInput:
        """Return the slot's stored input, for the caller to mask and send."""
        with self._lock:
            journal = self._open_journal()
            entries = _new_cohort(journal, cohort)
            if slot in journal.from_updates:
                raise _another_sum(slot)
            if (stored := self._read_input(slot)) is None:
                raise _gone(slot)
            _check_context(slot, stored.context, context)
            if journal.released is None or slot > journal.released:
                entries.append(ReleaseEntry(slot))
            if entries:
                journal.add(*entries)
        return stored

    # Inputs that are computed from an update.

    def read_update(self, key: UpdateKey) -> tuple[Any, Sequence[Packed], bytes] | None:
        """Return what `store_update` was given, and the checksum that it returned."""
        with self._lock:
            if not (path := self._path("update", *key)).exists():
                return None
            file = read_snapshot(path)
        return _fields_of(path, file), file.models, file.digest()

    def store_update(self, key: UpdateKey, first: Slot, has_data: bool, fields: Any, models: Sequence[Packed]) -> bytes:
        """Write an update whose `first` slot has not been released, and return its file's checksum."""
        with self._lock:
            journal = self._open_journal()
            path = self._path("update", *key)
            if is_released(first, journal.released):
                raise _another_sum(first) if path.exists() else _gone(first)
            _check_contribution(journal, has_data)
            return _write(path, fields, models)

    def release_from_update(self, slot: Slot, context: bytes, cohort: CohortEntry, update: UpdateStamp) -> None:
        """Allow the caller to mask and send an input that follows from the context and a stored update alone."""
        with self._lock:
            journal = self._open_journal()
            entries = _new_cohort(journal, cohort)
            _check_contribution(journal, update.has_data)
            if journal.has_data is None:
                entries.append(HasDataEntry(update.has_data))
            if not is_released(slot, journal.released):
                entries.append(ReleaseEntry(slot, context, update.checksum))
            elif (earlier := journal.from_updates.get(slot)) is None:
                raise _another_sum(slot)
            elif earlier.update != update.checksum:
                raise _gone(slot)
            else:
                _check_context(slot, earlier.context, context)
            if entries:
                journal.add(*entries)

    def note_agreement(self, agreement: AgreementEntry) -> None:
        """Note a round's model. With a second one, result sites could be given different ones."""
        with self._lock:
            journal = self._open_journal()
            earlier = journal.agreed.get(Point(agreement.view, agreement.round))
            if earlier is None:
                journal.add(agreement)
            elif earlier != agreement.model:
                raise Error(
                    f"the sites have agreed on another model for round {agreement.round}. "
                    "A secure workflow that averages must commit each round's average, unchanged"
                )

    # What a workflow needs when it runs again, after an earlier one was reopened.

    def commit_of(self, digest: bytes, commits: Iterable[CheckpointRef]) -> Point | None:
        """Return the first of these commits for which the sites have agreed on a model with that digest."""
        with self._lock:
            agreed = self._open_journal().agreed
        points = (Point(commit.view, commit.round) for commit in commits)
        return next((point for point in points if agreed.get(point) == digest), None)

    def first_score(self, name: str, score: Score) -> Score:
        """Return the score that was first given under that name. It stays for as long as the checkpoints do."""
        with self._lock:
            journal = self._open_journal()
            path = self._directory / RECOVERY / "scores" / name
            if name not in journal.scores:
                _write(path, encode(score), [])
                journal.add(KeptScoreEntry(name))
                return score
            if not path.exists():
                raise Error("its score of a model is gone, and a second one could show its data. Submit the job anew")
            first: Score = decode(_fields_of(path, read_snapshot(path)), Score)
        return first

    # What a repeated round needs besides.

    def first_model(self, workflow: int, round: int, built: Packed) -> Packed:
        """Return the model that was first `built` for that round. A job's code need not build the same one twice."""
        with self._lock:
            if (path := self._path("model", workflow, round)).exists():
                _fields_of(path, file := read_snapshot(path))
                return Packed(file.models[0].layout, copy_tensors(file.models[0], file.models[0].layout))
            _write(path, None, [built])
        return built

    def keep_total(self, workflow: int, name: bytes, total: Vector) -> None:
        """Write a total of the workflow's first round, which stays until the workflow closes."""
        with self._lock:
            _write(self._path(f"total{name.hex()}", workflow), None, [pack_arrays({"total": total})])

    def total_in_place_of(self, slot: Slot, context: bytes, name: bytes) -> Vector | None:
        """Return the total that was kept under `name`, unless the slot's stored input has that context."""
        with self._lock:
            path = self._path(f"total{name.hex()}", slot.workflow)
            if not path.exists() or ((stored := self._read_input(slot)) and stored.context == context):
                return None
            _fields_of(path, file := read_snapshot(path))
        return np.array(file.models[0].data)

    # The files.

    def has_inputs(self) -> bool:
        """Whether there may be any to discard. This is quick enough for the event loop."""
        return self._folder.exists()

    def discard(self, workflow: int, round: float) -> None:
        """Delete the files up to that round of that workflow, which is committed. Their slots stay released."""
        with self._lock:
            delete(self._folder.glob(".*.partial"))  # of a process that was killed as it wrote
            delete([path for path, place in self._files() if place <= [workflow, round]])

    def _files(self) -> list[tuple[Path, list[float]]]:
        """Each file, with its workflow and round. A kept total counts as after all rounds."""
        paths = self._folder.glob("[!.]*-*")
        return [(path, [*map(int, path.name.split("-")[1:]), math.inf][:2]) for path in paths]

    def _open_journal(self) -> SumJournal:
        if self._journal is None:
            begin_journal(self._directory)
            self._journal = SumJournal(self._directory)
        for reopening in self.reopened[self._journal.reopenings :]:
            delete([path for path, place in self._files() if place[0] > reopening.workflow])
            self._journal.add(ReopeningEntry(reopening.workflow))
        return self._journal

    def _path(self, kind: str, *place: int) -> Path:
        return self._folder / "-".join([kind, *map(str, place)])

    def _read_input(self, slot: Slot) -> StoredInput | None:
        if not (path := self._path("input", *slot)).exists():
            return None
        context, origin, note = _fields_of(path, file := read_snapshot(path))
        return StoredInput(context, origin, np.array(file.models[0].data), note)


def is_released(slot: Slot, latest: Slot | None) -> bool:
    """Whether a site whose journal has come to `latest` can give the slot no new input."""
    return latest is not None and slot <= latest


def _write(path: Path, fields: Any, models: Sequence[Packed]) -> bytes:
    return SnapshotFile(encode((FORMAT, fields)), models).write(path)


def _fields_of(path: Path, file: SnapshotFile) -> Any:
    found, fields = decode(file.body, tuple[int, Any])
    if found > FORMAT:
        raise Error(too_new(path.name, found, FORMAT))
    return fields


def _new_cohort(journal: SumJournal, cohort: CohortEntry) -> list[JournalEntry]:
    """Check a sum's sites against the journal, and return the entry that pins them, if it lacks any of that."""
    _check_cohort(journal, cohort.sites)
    pinned = journal.cohort.journals if journal.cohort else {}
    _check_peers(pinned, cohort.journals)
    if journal.cohort and cohort.journals.keys() <= pinned.keys():
        return []
    return [CohortEntry(cohort.sites, pinned | cohort.journals)]


def _check_cohort(journal: SumJournal, cohort: Sequence[str]) -> None:
    if journal.cohort and set(journal.cohort.sites) != set(cohort):
        raise Error(
            f"all sums of a job need the same participants, and the earlier ones had {listing(journal.cohort.sites)}. "
            "The difference of two sums would show a site's input"
        )


def _check_peers(pinned: Mapping[str, str], peers: Mapping[str, str]) -> None:
    for site, found in peers.items():
        if pinned.get(site, found) != found:
            problem = f"it has lost the job's {JOURNAL}, and so may give a sum a second input. Submit the job anew"
            raise SiteError(site, problem)


def _check_contribution(journal: SumJournal, has_data: bool) -> None:
    if journal.has_data not in (None, has_data):
        raise Error(
            "in a secure job a site has examples in every round or in none, since the difference of two rounds would "
            "show its update. This site's data has changed in that respect. Restore it, then resume the job"
        )


def _check_context(slot: Slot, earlier: bytes, context: bytes) -> None:
    if earlier != context:
        raise _another_sum(slot)


def _second_input(slot: Slot) -> Error:
    return Error(f"it was asked for a second input to a sum of round {slot.round}, and gives only one")


def _another_sum(slot: Slot) -> Error:
    return Error(
        f"sum {slot.number + 1} of round {slot.round} is not the one that it was before the recovery: its label, its "
        "arrays' names or shapes, the round's model or an earlier sum differs. A repeated round must make the same "
        "sums in the same order"
    )


def _gone(slot: Slot) -> Error:
    return Error(
        f"its input to a sum of round {slot.round} is gone, and a second one could show its data. "
        "The job has gone back behind a commit, or its files were deleted. Submit it anew"
    )
