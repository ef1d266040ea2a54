"""Fetching the files that a job has written at its sites with `ctx.output`. A site is not trusted with their names."""

import io
from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..codec import decode_message
from ..config.names import name_fault as site_name_fault
from ..disk import is_full
from ..errors import Error, JobStateError, NotAuthorized, ProtocolError, Unreachable, escaped
from ..file_names import as_file_name
from ..protocol.requests import ReadFile, SealedPiece
from ..storage.file_download import LIST, LIST_SUBJECT, MAX_LIST, file_subject
from ..storage.model_download import ModelReader
from ..storage.site_files import FILES, MAX_ENTRIES, MAX_FILE, MAX_TOTAL, FileList, SiteFile
from ..workflow.site_files import name_fault
from . import jobs, simulation_guard
from .connection import Connection
from .destination import Destination, StagedFile
from .signed import SignedJob, require_source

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
            if fault := site_name_fault(self._site):  # it becomes a folder's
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
        for number, file in enumerate(listed.files, 1):
            try:
                self._fetch(number, file, f"{subject} {number}")
            except (JobStateError, NotAuthorized, ProtocolError, Unreachable):  # the next would fare no better
                raise
            except Error as error:
                self._brought.left_out.append((file.name, str(error)))
            except OSError as error:
                if is_full(error):
                    raise Error(f"cannot write to {self._destination.directory}: {error.strerror}") from None
                self._brought.left_out.append((file.name, _unwritable(error)))

    def _fetch(self, number: int, file: SiteFile, subject: str) -> None:
        """Stage the file, unless the folder has it already."""
        if fault := name_fault(file.name):
            raise Error(fault)
        path = self._destination.directory / FILES / as_file_name(f"{self._site}/{file.name}")
        if not self._destination.may_replace(path):
            raise Error(_IN_THE_WAY)
        if self._destination.has_version(path, file.version):
            self._brought.here.append(path)
            return
        staged = self._destination.staging / f"file-{number}"
        try:
            with staged.open("wb") as copy:
                limit = min(MAX_FILE, self._room)
                self._connection.run(self._reader.copy(partial(self._ask, number), subject, copy, limit))
                self._room -= copy.tell()
        except BaseException:
            staged.unlink(missing_ok=True)
            raise
        self._staged[StagedFile(staged, path, file.version)] = file.name

    def _ask(self, number: int, offset: int) -> Awaitable[SealedPiece]:
        return self._connection.request(ReadFile(self._site, self._job.order.job, self._reader.card, number, offset))

    def _put_in_place(self) -> None:
        faults = self._destination.put_site_files(list(self._staged))
        for file, name in self._staged.items():
            if (error := faults.get(file)) is None:
                self._brought.here.append(file.path)
            else:
                self._brought.left_out.append((name, _unwritable(error)))


def _unwritable(error: OSError) -> str:
    in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
    return _IN_THE_WAY if in_the_way else f"it cannot be written here ({error.strerror})"
