"""What a site remembers of its sums, so that no restart, rollback or deletion makes it give a slot a second input.

Two sums that differ in one site's input show that difference, whatever their masks. And a peer may know a sum as soon
as the masked inputs have left, long before any commit. So each input passes two steps, both forced onto the disk:

1. `store` writes it. It may still be replaced.
2. `release` notes its slot in the journal. From then on the site sends that input or none.
"""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...codec import decode, encode
from ...disk import replacing
from ...errors import Error, SiteError, listing, too_new
from ...storage.recovery_files import RECOVERY, delete
from ...tensors.packed import pack_arrays
from ...tensors.snapshot_file import SnapshotFile, read_snapshot
from .rings import Vector
from .slots import Slot

JOURNAL = "sums.json"  # beside the recovery folder and not in it, since `delete_job` removes that
FORMAT = 1


class SumJournal(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of a job's sums.json at a site. It holds no data, and only moves forward."""

    format: int
    id: str
    """Random. Peers pin it, and so notice a site that has lost its journal."""
    released: Slot | None = None
    """The latest slot whose input may have left."""
    cohort: tuple[str, ...] = ()
    """The sites of every sum in the job."""
    peers: dict[str, str] = {}
    """The ids of their journals."""


class StoredInput(NamedTuple):
    """A site's input to one slot, with the hashes of slots.py under which it was made."""

    context: bytes
    origin: bytes
    vector: Vector


class Outbox:
    """A site's journal, and its inputs to the sums of the round that is not committed yet.

    Its methods wait for the disk, so call them in a thread. They take a lock, since the thread of a cancelled view
    runs on beside the next view.
    """

    def __init__(self, directory: Path) -> None:
        """`directory` is the site's folder of the job."""
        self._journal_file = directory / JOURNAL
        self._folder = directory / RECOVERY / "outbox"
        self._lock = threading.Lock()

    def journal(self, cohort: Sequence[str]) -> SumJournal:
        """Return the journal, which is begun if there is none. Raises an Error if it is for another cohort."""
        with self._lock:
            if not self._journal_file.exists():
                self._write(SumJournal(format=FORMAT, id=os.urandom(16).hex()))
            journal = self._read()
        _check_cohort(journal, cohort)
        return journal

    def store(self, slot: Slot, given: StoredInput) -> None:
        """Write the input of a slot that has not been released."""
        with self._lock:
            if is_released(slot, self._read().released):
                raise Error(f"it was asked for a second input to a sum of round {slot.round}, and gives only one")
            body = encode((given.context, given.origin))
            SnapshotFile(body, [pack_arrays({"input": given.vector})]).write(self._path(slot))

    def release(self, slot: Slot, context: bytes, cohort: Sequence[str], peers: Mapping[str, str]) -> StoredInput:
        """Return the slot's stored input, for the caller to mask and send. `peers` has the ids of their journals."""
        with self._lock:
            journal = self._read()
            _check_peers(journal, peers)
            stored = self._read_input(slot)
            _check_context(slot, stored, context)
            latest = max(slot, journal.released or slot)
            pinned = journal.peers | dict(peers)
            moved = msgspec.structs.replace(journal, released=latest, cohort=tuple(cohort), peers=pinned)
            if moved != journal:
                self._write(moved)
        return stored

    def has_inputs(self) -> bool:
        """Whether there may be any to discard. This is quick enough for the event loop."""
        return self._folder.exists()

    def discard(self, workflow: int, round: float) -> None:
        """Delete the inputs up to that round of that workflow, which is committed. Their slots stay released."""
        with self._lock:
            delete(self._folder.glob(".*.partial"))  # of a process that was killed as it wrote
            for path in list(self._folder.glob("input-*-*-*")):
                if tuple(map(int, path.name.split("-")[1:3])) <= (workflow, round):
                    delete([path])

    def _path(self, slot: Slot) -> Path:
        return self._folder / f"input-{slot.workflow}-{slot.round}-{slot.number}"

    def _read_input(self, slot: Slot) -> StoredInput:
        if not self._path(slot).exists():
            raise Error(
                f"its input to a sum of round {slot.round} is gone, and a second one could show its data. "
                "The job has gone back behind a commit, or its files were deleted. Submit it anew"
            )
        file = read_snapshot(self._path(slot))
        context, origin = decode(file.body, tuple[bytes, bytes])
        return StoredInput(context, origin, np.array(file.models[0].data))

    def _read(self) -> SumJournal:
        try:
            fields = msgspec.json.decode(self._journal_file.read_bytes(), type=dict[str, Any])
            if (found := msgspec.convert(fields.get("format"), int)) > FORMAT:
                raise Error(too_new(JOURNAL, found, FORMAT))
            return msgspec.convert(fields, SumJournal)
        except OSError as error:
            raise Error(f"cannot read the job's {JOURNAL}: {error.strerror}") from None
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            raise Error(f"the job's {JOURNAL} is damaged, so the site cannot tell what it has sent") from None

    def _write(self, journal: SumJournal) -> None:
        try:
            with replacing(self._journal_file) as partial:
                partial.write_bytes(msgspec.json.encode(journal))
        except OSError as error:
            raise Error(f"cannot write the job's {JOURNAL}: {error.strerror}. Make room, then resume the job") from None


def is_released(slot: Slot, latest: Slot | None) -> bool:
    """Whether a site whose journal has come to `latest` can give the slot no new input."""
    return latest is not None and slot <= latest


def _check_cohort(journal: SumJournal, cohort: Sequence[str]) -> None:
    if journal.cohort and set(journal.cohort) != set(cohort):
        raise Error(
            f"all sums of a job need the same participants, and the earlier ones had {listing(journal.cohort)}. "
            "The difference of two sums would show a site's input"
        )


def _check_peers(journal: SumJournal, peers: Mapping[str, str]) -> None:
    for site, found in peers.items():
        if journal.peers.get(site, found) != found:
            problem = f"it has lost the job's {JOURNAL}, and so may give a sum a second input. Submit the job anew"
            raise SiteError(site, problem)


def _check_context(slot: Slot, stored: StoredInput, context: bytes) -> None:
    if stored.context != context:
        raise Error(
            f"sum {slot.number + 1} of round {slot.round} is not the one that it was before the recovery: its label, "
            "its arrays' names or shapes, or an earlier sum differs. A repeated round must make the same sums in the "
            "same order, so sum what comes before the first round only if `self.checkpoint` is None"
        )
