"""The folder of a download. It lists what ccwf wrote there, and only such files are ever replaced."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..disk import move_aside, put_in_place, replacing
from ..errors import ConfigError, Error, too_new
from ..job.files.bundle import Bundle, extract_bundle, files_of, make_bundle
from ..protocol.results import MODELS, ResultName, is_output
from ..report.paths import FILE_NAME, REPORT_NAME
from ..report.result import JobResult
from ..storage.receipts import model_path, output_folder, result_path, sha256_of

LIST_NAME = ".ccwf-download.json"
FORMAT = 1
CODE = "job-code"  # no import can name it, so Python that is run beside it takes nothing from it by chance


class DownloadList(msgspec.Struct):
    """The record, kept in a download's folder, of the files that ccwf wrote there."""

    job: str
    format: int = FORMAT
    hashes: dict[str, list[str]] = {}
    """For each file, its SHA-256. While it is being replaced, that of the new file too."""
    models: dict[ResultName, tuple[str, int | None]] = {}
    """For each result, the digest that the server knows the file by, if any, and its round."""
    versions: dict[str, str] = {}
    """For each of the sites' files, the version that its site has given it."""


class StagedFile(NamedTuple):
    """A site's file that has been fetched to `staged`, and belongs at `path`."""

    staged: Path
    path: Path
    version: str


class Destination:
    """The folder into which a job is downloaded.

    Files are written to `staging`, under the names that they are to have, and then put in place.
    """

    def __init__(self, directory: Path, job: str) -> None:
        self.directory = directory
        self.staging = directory / ".ccwf-download.partial"
        self.code = directory / CODE
        self.changed: list[Path] = []
        """The files that were left as they are, since ccwf did not write them so."""
        self._unlisted = not (directory / LIST_NAME).exists()
        self._written = self._take_over(job) if self._unlisted else self._read_list(job)
        if not self._unlisted and not self.may_replace(directory / FILE_NAME):
            raise ConfigError(f"{directory / FILE_NAME} was changed since its download. Name another folder.")

    def may_replace(self, path: Path) -> bool:
        """Whether nothing is at `path`, or a file that is still as ccwf wrote it."""
        if not path.exists():
            return not path.is_symlink()
        return path.is_file() and not path.is_symlink() and sha256_of(path) in self._hashes(path)

    def result_names(self) -> list[str]:
        """The results that earlier downloads have brought."""
        return list(self._written.models)

    def sha256_if_here(self, which: str, digest: str) -> str | None:
        """The SHA-256 of the model that the server knows by `digest`, if an earlier download has brought it."""
        path = result_path(self.directory, which)
        if digest and self._written.models.get(which, ("",))[0] == digest and path.exists() and self.may_replace(path):
            return sha256_of(path)
        return None

    def put_model(self, which: str, digest: str, round: int | None) -> None:
        self._written.models.pop(which, None)
        staged = result_path(self.staging, which)
        if is_output(which):
            from ..storage.stored_outputs import show_output  # late, since it imports NumPy

            show_output(staged, self.directory, which)
        if self._put(staged):
            self._written.models[which] = (digest, round)
            self._save()

    def restore_output_folder(self, which: str) -> None:
        """Make the folder of an output that is here already, if the user has removed it. A changed one stays."""
        if not is_output(which):
            return
        from ..storage.stored_outputs import is_shown, read_output, show_output

        path = result_path(self.directory, which)
        output = read_output(path)
        if not os.path.lexists(folder := output_folder(self.directory, output.workflow)):
            show_output(path, self.directory, which)
        elif not is_shown(output, self.directory):
            self.changed.append(folder)

    def folder_of_output(self, which: str) -> Path:
        from ..storage.stored_outputs import read_output

        return output_folder(self.directory, read_output(result_path(self.directory, which)).workflow)

    def set_model_aside(self, which: str) -> None:
        """Rename an earlier download's model. It must not pass for this one's, but may be its round's only copy."""
        path = result_path(self.directory, which)
        if path.exists() and self.may_replace(path):
            _, round = self._written.models.pop(which, ("", None))
            tag = "earlier" if round is None else f"round-{round}"
            if is_output(which):
                from ..storage.stored_outputs import set_output_aside

                set_output_aside(self.directory, which, tag)
            else:
                move_aside(path, tag)
            self._save()

    def put_the_rest(self) -> None:
        """Put in place all that is still staged: the result and its report."""
        for file in sorted(path for path in self.staging.rglob("*") if path.is_file()):
            path = self.directory / file.relative_to(self.staging)
            if self._unlisted and path.is_file() and sha256_of(path) != sha256_of(file):
                move_aside(path, "earlier")  # release 0.1.0 kept no list, so nobody knows who wrote it last
            self._put(file)

    def has_version(self, path: Path, version: str) -> bool:
        """Whether an earlier download has put that version of a site's file at `path`, which it may replace."""
        return path.exists() and self._written.versions.get(self._name_of(path)) == version

    def put_site_files(self, files: Sequence[StagedFile]) -> dict[StagedFile, OSError]:
        """Put them in place, and return the faults. There may be thousands, so the list is saved only twice."""
        if not files:
            return {}
        hashes = {file: sha256_of(file.staged) for file in files}
        for file in files:
            self._written.versions.pop(self._name_of(file.path), None)
        before = {file: self._hashes(file.path) for file in files}
        self._written.hashes |= {self._name_of(file.path): [*before[file], hashes[file]] for file in files}
        self._save()
        faults: dict[StagedFile, OSError] = {}
        for file in files:
            name = self._name_of(file.path)
            try:
                if not self.may_replace(file.path):  # two names may be one on this disk, as `a.png` and `A.png`
                    raise FileExistsError
                file.path.parent.mkdir(parents=True, exist_ok=True)
                put_in_place(file.staged, file.path)
                self._written.hashes[name] = [hashes[file]]
                self._written.versions[name] = file.version
            except OSError as error:
                faults[file] = error
                self._written.hashes[name] = before[file]
        self._save()
        return faults

    def has_code(self, digest: str) -> bool:
        """Whether the folder `code` would be submitted as the bundle with this digest."""
        with suppress(Error):
            return self.code.is_dir() and make_bundle(self.code).digest == digest
        return False

    def put_code(self, bundle: Bundle) -> bool:
        """Unpack the bundle as `code`, all at once, and return whether it is there. What is there is never replaced."""
        if not self.code.exists() and not self.code.is_symlink():
            extract_bundle(bundle.data, self.staging / CODE)
            (self.staging / CODE).rename(self.code)
            return True
        for name, (_, contents) in files_of(bundle.data).items():
            if not (self.code / name).is_file() or (self.code / name).read_bytes() != contents:
                self.changed.append(self.code)
                return False
        return True

    def _put(self, file: Path) -> bool:
        """Put a staged file in place and return True, unless that would replace a file of the user's."""
        name = str(file.relative_to(self.staging))
        path = self.directory / name
        sha256 = sha256_of(file)
        if not self.may_replace(path) and not (path.is_file() and sha256_of(path) == sha256):
            self.changed.append(path)
            file.unlink()
            return False
        self._written.hashes[name] = [*self._hashes(path), sha256]
        self._save()
        path.parent.mkdir(parents=True, exist_ok=True)
        put_in_place(file, path)
        self._written.hashes[name] = [sha256]
        self._save()
        return True

    def _hashes(self, path: Path) -> list[str]:
        return self._written.hashes.get(self._name_of(path), [])

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self.directory))

    def _save(self) -> None:
        with replacing(self.directory / LIST_NAME) as partial:
            partial.write_bytes(msgspec.json.encode(self._written))

    def _read_list(self, job: str) -> DownloadList:
        path = self.directory / LIST_NAME
        try:
            written = msgspec.json.decode(path.read_bytes(), type=DownloadList)
        except msgspec.DecodeError:
            raise ConfigError(f"{path} is damaged. Name another folder.") from None
        if written.format > FORMAT:
            raise ConfigError(too_new(path, written.format, FORMAT))
        if written.job != job:
            raise ConfigError(f"{self.directory} holds the result of another job. Name another folder.")
        return written

    def _take_over(self, job: str) -> DownloadList:
        """Make a list for a folder that has none. It may hold this job's files, as release 0.1.0 downloaded them."""
        directory = self.directory
        written = DownloadList(job)
        if (directory / FILE_NAME).exists():
            result = JobResult.load(directory)
            if result.job_id != job:
                raise ConfigError(f"{directory} holds the result of another job. Name another folder.")
            for which in MODELS:
                if (model := result.models.get(which)) and model["sha256"]:
                    written.hashes[str(model_path(Path(), which))] = [model["sha256"]]
                    written.models[which] = (model["sha256"], None)
        elif any(model_path(directory, which).exists() for which in MODELS):
            raise ConfigError(f"{directory / 'models'} holds models already. Name another folder.")
        elif (directory / REPORT_NAME).exists():
            raise ConfigError(f"{directory} holds a {REPORT_NAME} already. Name another folder.")
        return written


@contextmanager
def open_destination(directory: Path, job: str) -> Iterator[Destination]:
    """The folder as a Destination. It is locked, so that downloads into one folder take turns."""
    if directory.exists() and not directory.is_dir():
        raise ConfigError(f"{directory} is a file. Name a folder.")
    directory.mkdir(parents=True, exist_ok=True)
    lock = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # a network file system may not lock a directory
            fcntl.flock(lock, fcntl.LOCK_EX)
        destination = Destination(directory, job)
        shutil.rmtree(destination.staging, ignore_errors=True)  # of a download that was killed
        destination.staging.mkdir()
        try:
            yield destination
        finally:
            shutil.rmtree(destination.staging, ignore_errors=True)
    finally:
        os.close(lock)
