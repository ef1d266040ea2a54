"""Unpacking a Flower App Bundle: a zip file that lists the hash of each of its files. It may come from anyone."""

import atexit
import hashlib
import io
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path

from ...errors import ConfigError, Error, escaped
from ...job.files.bundle import extract_bundle, pack
from ...job.files.folder import MAX_PATHS, path_faults, unreadable

MAX_BYTES = 32 * 2**20  # Flower builds none of more than 10 MiB
MAX_UNPACKED_BYTES = 256 * 2**20
MANIFEST = ".info/CONTENT"
_HASH_IN_NAME = re.compile(r"[^.]+\.[^.]+\.[^.]+\.([0-9a-f]{8})\.fab")  # after publisher, name and version
_MANIFEST_LINE = re.compile(r"(.+),([0-9a-f]{64}),\d+")  # path, SHA-256, size in bits
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)
_unpacked: dict[tuple[str, str], Path] = {}  # by hash and name. Each is removed when the process ends


def folder_of(path: Path) -> Path:
    """A temporary folder with the app's files. It has the name of the .fab, so that messages show which is meant."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise unreadable(error, path) from None
    digest = hashlib.sha256(data).hexdigest()
    name = path.name.lstrip(".")  # a job without a name takes its folder's
    if (digest, name) not in _unpacked:
        try:
            if len(data) > MAX_BYTES:
                raise Error(f"it is larger than {MAX_BYTES >> 20} MiB")
            files = _files_in(data)
            if (named := _HASH_IN_NAME.fullmatch(path.name)) and not digest.startswith(named[1]):
                raise Error(f"its hash begins with {digest[:8]}, and its name says {named[1]}, so it has been changed")
            scratch = tempfile.mkdtemp(prefix="ccwf-")
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)
            extract_bundle(pack((each, False, files[each]) for each in sorted(files)).data, Path(scratch, name))
        except Error as error:
            raise ConfigError(escaped(f"{path}: {str(error).rstrip('.')}.")) from None
        _unpacked[digest, name] = Path(scratch, name)
    return _unpacked[digest, name]


def _files_in(data: bytes) -> dict[str, bytes]:
    """The files that the manifest lists, each with the hash that it gives. Raises an Error for any other."""
    files = _unzipped(data)
    if MANIFEST not in files:
        raise Error(f"it has no {MANIFEST}, so `flwr build` did not make it")
    hashes = {}
    for line in files[MANIFEST].decode(errors="replace").strip().split("\n", MAX_PATHS):
        if not (entry := _MANIFEST_LINE.fullmatch(line.strip())):
            raise Error(f"its {MANIFEST} has a line that is no path, hash and size: {line!r:.80}")
        hashes[entry[1]] = entry[2]
    for name in files:
        if name not in hashes and not name.startswith(".info/"):
            raise Error(f"it holds {name!r:.200}, which its {MANIFEST} does not list")
    for name, digest in hashes.items():
        if name not in files:
            raise Error(f"it lacks {name!r:.200}, which its {MANIFEST} lists")
        if hashlib.sha256(files[name]).hexdigest() != digest:
            raise Error(f"{name!r:.200} does not have the hash that its {MANIFEST} lists, so it has been changed")
    return {name: files[name] for name in hashes}


def _unzipped(data: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
            if fault := next(path_faults(entry.filename for entry in entries), None):
                raise Error(fault)
            if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
                raise Error(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB")
            return {entry.filename: _contents(archive, entry) for entry in entries}
    except _DAMAGE as error:
        raise Error(f"this is no .fab, or it is damaged: {error!s:.200}") from None


def _contents(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise Error(f"{entry.filename!r} is a link")
    # Only with these two, and with a size to read, does `zipfile` expand no more than the entry declares.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Error(f"{entry.filename!r} is compressed in a way that `flwr build` does not use")
    with archive.open(entry) as file:
        return file.read(entry.file_size)
