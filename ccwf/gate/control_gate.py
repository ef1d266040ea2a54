"""The gate between a site's jobs and the server."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from msgspec import structs

from ..errors import relative_to
from ..logs import log
from ..protocol.messages import Closed, Commit, Died, Up
from ..protocol.pieces import Joiner, Piece
from .descriptions import describe_control_message, own_scores
from .kinds import HOLD_NOTHING_OF_A_JOB, Kind
from .record import NO_JOB, CannotRecord, SentEntry, SentRecord
from .repeats import RepeatCounter


class ControlGate:
    """The gate for a site's control messages: reports, commits, logged values, warnings and errors.

    Without a `record`, as in most simulations, they pass as they are. Only a job that the site `knows` has a file in
    the record, so that the server cannot fill its folder by making up ids. No error says where the `private` folders
    are: the site's kit and its state.
    """

    def __init__(
        self, site: str, record: SentRecord | None, knows: Callable[[str], bool], private: Sequence[Path] = ()
    ) -> None:
        self._site = site
        self._record = record
        self._repeats = None if record is None else RepeatCounter(record)
        self._knows = knows
        self._private = private
        self._known: set[str] = set()  # so that the disk is not asked for every message
        self._commits: dict[str, Joiner] = {}  # the large commit that each job is sending in pieces
        self._failing = False

    def to_server(self, job: str, message: Up) -> Up:
        """Record a message and return it. If it cannot be recorded, return the news of that in its place."""
        if isinstance(message, Died):
            message = structs.replace(message, reason=self.without_paths(message.reason))
        if self._record is None:
            return message
        entry = describe_control_message(message, self._site)
        if isinstance(message, Piece):
            entry = self._with_scores_of_whole(job, message, entry)
        try:
            self.add(job, entry)
        except CannotRecord as error:
            return message if isinstance(message, Closed) else Died(str(error), unfit=True)
        finally:
            if isinstance(message, Closed):
                self.flush()
        return message

    def without_paths(self, text: str) -> str:
        """One of the daemon's messages, as it may leave."""
        return relative_to(self._private, text)

    def add(self, job: str, entry: SentEntry, content: Hashable = None) -> None:
        """Write an entry, unless it repeats one. Raises CannotRecord if that means that its thing must not leave.

        `content` says what makes a repeat. By default it is the text of a status or an error, and else the digest.
        """
        if self._repeats is None:
            return
        if job in self._known or (job != NO_JOB and self._knows(job)):
            self._known.add(job)
        else:
            job = NO_JOB
        if job == NO_JOB or entry.kind in HOLD_NOTHING_OF_A_JOB:  # these hold no data, and others can cause any number
            content = entry.kind
        elif content is None:
            content = entry.about if entry.kind in (Kind.STATUS, Kind.ERROR) else entry.digest
        try:
            self._repeats.add(job, entry, content)
        except CannotRecord as error:
            if not self._failing:
                log.error("%s. It is the folder %s.", error, self._record and self._record.folder)
            self._failing = True
            if entry.kind not in HOLD_NOTHING_OF_A_JOB:
                raise
        else:
            self._failing = False

    def flush(self) -> None:
        """Write what has only been counted so far."""
        if self._repeats is not None:
            self._repeats.flush()

    def _with_scores_of_whole(self, job: str, piece: Piece, entry: SentEntry) -> SentEntry:
        """The last piece of a large commit, without which the server cannot read it, gets the commit's figures."""
        commit = self._commits.setdefault(job, Joiner(Commit)).add(piece)
        if commit is None:
            return entry
        del self._commits[job]
        return structs.replace(entry, round=commit.round, about="", scores=own_scores(commit, self._site))
