"""Fetching the files that a job has written at its sites with `ctx.output`. A site is not trusted with their names."""

import asyncio
import io
import itertools
from collections.abc import Awaitable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias

from ..codec import decode_message
from ..config.names import name_fault
from ..errors import Error, JobStateError, NotAuthorized, ProtocolError, Unreachable, escaped, is_disk_full
from ..file_names import as_file_name, file_name_fault
from ..protocol.requests import PIECE, ReadFile, SealedPiece
from ..storage.file_download import LIST, LIST_SUBJECT, MAX_LIST, file_subject
from ..storage.model_download import ModelReader
from ..storage.site_files import FILES, MAX_FILE, MAX_TOTAL, FileList, SiteFile
from ..storage.untrusted_folder import MAX_ENTRIES
from . import jobs, simulation_guard
from .connection import Connection
from .destination import Destination, StagedFile
from .signed import SignedJob, require_source

_Numbered: TypeAlias = tuple[int, SiteFile]
_OF_THE_SITE = (JobStateError, NotAuthorized, ProtocolError, Unreachable)  # faults that are not of one file
_AT_ONCE = 16  # small files; well below the requests that a site's connection takes
_SHOWN = 5  # files of a site whose faults a note lists
_IN_THE_WAY = "something else is in its place here, and was left alone. Move that, and download again"


@dataclass
class FilesOfSite:
    """What a download has brought from one site, and what it has not."""

    site: str
    here: list[Path] = field(default_factory=list)
    """The site's files that the download's folder has now, also from an earlier download."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """The name of each other file that the site has listed, and the reason."""
    error: Error | None = None
    """Why the site has handed over nothing, or nothing more."""

    @property
    def has_failed(self) -> bool:
        """A refusal by the site's policy is not a failure of the download."""
        return bool(self.left_out) or not isinstance(self.error, NotAuthorized | None)

    def note(self) -> str | None:
        """What is lacking, if anything is."""
        faults = [f"{name}: {why}" if name else why for name, why in self.left_out[:_SHOWN]]
        faults += [f"and {len(self.left_out) - _SHOWN:,} more"] if len(self.left_out) > _SHOWN else []
        faults += [str(self.error)] if self.error else []
        if not faults:
            return None
        which = "some files" if self.here else "the files"
        reasons = "; ".join(escaped(fault[:1000].rstrip(".")) for fault in faults)
        return f"{which} of {self.site} were not downloaded: {reasons}."


def bring_files(connection: Connection, job: SignedJob, destination: Destination) -> list[FilesOfSite]:
    """Fetch each site's files into `files/<site>/`. No site's fault keeps those of another from coming."""
    return [_SiteDownload(connection, job, site, destination).run() for site in job.order.sites]


class _SiteDownload:
    """The download of one site's files."""

    def __init__(self, connection: Connection, job: SignedJob, site: str, destination: Destination) -> None:
        self._connection = connection
        self._job = job
        self._site = site
        self._destination = destination
        self._reader = ModelReader(connection.identity, job.order.job, simulation_guard.speaker_for(job.order, site))
        self._brought = FilesOfSite(site)
        self._staged: dict[StagedFile, str] = {}  # with its name at the site
        self._room = MAX_TOTAL

    def run(self) -> FilesOfSite:
        try:
            if fault := name_fault(self._site):  # it becomes a folder's
                raise Error(f"the site's name {fault}")
            require_source(self._connection, self._job, self._site)
            self._fetch_all()
        except Error as error:
            self._brought.error = error
            jobs.find(self._connection, self._job.order.job)  # raises if it is the server that has gone
        finally:  # what has come is kept after Ctrl-C too
            self._put_in_place()
        return self._brought

    def _fetch_all(self) -> None:
        encoded = io.BytesIO()
        self._connection.run(self._reader.copy(partial(self._ask, LIST), LIST_SUBJECT, encoded, MAX_LIST))
        listed: FileList = decode_message(encoded.getvalue(), tuple[bytes, FileList])[1]
        if len({file.name for file in listed.files}) != len(listed.files) or len(listed.files) > MAX_ENTRIES:
            raise ProtocolError("its list has a name twice, or too many")
        self._brought.left_out += listed.left_out
        subject = file_subject(encoded.getvalue())
        wanted = [(number, file) for number, file in enumerate(listed.files, 1) if self._is_wanted(file)]
        for batch in _batches(wanted):
            outcomes = self._connection.run(self._fetch_batch(batch, subject))
            for (_, file), outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, StagedFile):
                    self._staged[outcome] = file.name
                    self._room -= outcome.staged.stat().st_size
            for (_, file), outcome in zip(batch, outcomes, strict=True):
                if not isinstance(outcome, StagedFile):
                    self._leave_out(file, outcome)

    def _is_wanted(self, file: SiteFile) -> bool:
        """Whether the file is to be fetched. If not, it is noted as being here already, or as left out."""
        try:
            if fault := file_name_fault(file.name):
                raise Error(f"its name {fault}")
            path = self._path_of(file)
            if not self._destination.may_replace(path):
                raise Error(_IN_THE_WAY)
            if not self._destination.has_version(path, file.version):
                return True
            self._brought.here.append(path)
        except (Error, OSError) as error:
            self._leave_out(file, error)
        return False

    def _leave_out(self, file: SiteFile, error: BaseException) -> None:
        """Note a fault of one file. One that the next file would meet too is raised."""
        if isinstance(error, _OF_THE_SITE) or not isinstance(error, Error | OSError):
            raise error
        if isinstance(error, OSError) and is_disk_full(error):
            raise Error(f"cannot write to {self._destination.directory}: {error.strerror}")
        self._brought.left_out.append((file.name, str(error) if isinstance(error, Error) else _unwritable(error)))

    async def _fetch_batch(self, batch: list[_Numbered], subject: str) -> list[StagedFile | BaseException]:
        limit = min(MAX_FILE, self._room // len(batch))
        fetches = (self._fetch(number, file, f"{subject} {number}", limit) for number, file in batch)
        return await asyncio.gather(*fetches, return_exceptions=True)

    async def _fetch(self, number: int, file: SiteFile, subject: str, limit: int) -> StagedFile:
        staged = self._destination.staging / f"file-{number}"
        try:
            with staged.open("wb") as copy:
                await self._reader.copy(partial(self._ask, number), subject, copy, limit)
        except BaseException:
            staged.unlink(missing_ok=True)
            raise
        return StagedFile(staged, self._path_of(file), file.version)

    def _path_of(self, file: SiteFile) -> Path:
        return self._destination.directory / FILES / as_file_name(f"{self._site}/{file.name}")

    def _ask(self, number: int, offset: int) -> Awaitable[SealedPiece]:
        return self._connection.request(ReadFile(self._site, self._job.order.job, self._reader.card, number, offset))

    def _put_in_place(self) -> None:
        faults = self._destination.put_site_files(list(self._staged))
        for file, name in self._staged.items():
            if (error := faults.get(file)) is None:
                self._brought.here.append(file.path)
            else:
                self._brought.left_out.append((name, _unwritable(error)))


def _batches(files: Iterable[_Numbered]) -> Iterator[list[_Numbered]]:
    """Files of one piece are asked for together, or each would cost a round trip. A larger one has its own window."""
    for is_small, group in itertools.groupby(files, lambda numbered: numbered[1].size <= PIECE):
        while batch := list(itertools.islice(group, _AT_ONCE if is_small else 1)):
            yield batch


def _unwritable(error: OSError) -> str:
    in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
    return _IN_THE_WAY if in_the_way else f"it cannot be written here ({error.strerror})"
