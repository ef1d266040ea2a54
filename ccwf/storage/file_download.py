"""Handing over the files of `ctx.output`, in the sealed pieces in which a model is downloaded.

A download begins with the list of the files, which is sealed too, and then asks for each by its number in that list.
So no request and no label has a file's name.
"""

import asyncio
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..codec import encode
from ..errors import Error, JobStateError
from ..protocol.requests import PIECE, ReadFile, SealedPiece
from ..trust.certificates import Signer
from .model_download import ModelSender
from .site_files import FileList, list_files, opened_file
from .untrusted_folder import UnfitFile

LIST = 0  # the number by which the list is asked for
LIST_SUBJECT = "files"
MAX_LIST = 32 * PIECE  # bytes; above what the limits on the files' number and names allow
MAX_OPEN = 16  # downloads that are remembered; an older one has to begin again
_CHANGED = "it has changed while it was being read"


def file_subject(encoded_list: bytes) -> str:
    """What labels a file's pieces, before its number. It ties them to the list in which the number has its meaning."""
    return f"file of {hashlib.sha256(encoded_list).hexdigest()}"


class SentFile(NamedTuple):
    """What a site's record says of a file, or of the list."""

    about: str
    size: int
    sha256: str


class _Hashed(NamedTuple):
    """A file as it was when its download began."""

    sent: SentFile
    pieces: list[bytes]
    """The hash of each piece. Only a piece that still has it leaves, so the record's digest is that of what left."""


@dataclass
class _OpenDownload:
    """One admin's download of one job's files."""

    listed: FileList
    encoded: bytes
    subject: str
    sent_list: SentFile
    hashed: dict[int, _Hashed] = field(default_factory=dict)


class FileSender:
    """The sender of a job's files. Its caller has checked that the admin may have them."""

    def __init__(self, sealer: ModelSender) -> None:
        self._sealer = sealer
        self._open: dict[tuple[Path, bytes], _OpenDownload] = {}  # by the job's folder and the reader's card

    async def read(self, directory: Path, request: ReadFile, admin: Signer) -> tuple[SealedPiece, SentFile]:
        """Return the piece that is asked for, and what it is a piece of."""
        download = await self._download_of(directory, request)
        number = request.number
        offset = request.offset
        if number == LIST:
            label = (LIST_SUBJECT, offset, len(download.encoded))
            data = download.encoded[offset : offset + PIECE]
            return self._sealer.seal(request, admin, label, data), download.sent_list
        if number > len(download.listed.files):
            raise Error("the list has no file of that number.")
        name = download.listed.files[number - 1].name
        if number not in download.hashed:
            download.hashed.setdefault(number, await asyncio.to_thread(_hash, directory, name))
        hashed = download.hashed[number]
        data = _piece(directory, name, hashed, offset)
        label = (f"{download.subject} {number}", offset, hashed.sent.size)
        return self._sealer.seal(request, admin, label, data), hashed.sent

    async def _download_of(self, directory: Path, request: ReadFile) -> _OpenDownload:
        key = (directory, request.card.signature)
        if key not in self._open:
            if request.number != LIST:
                raise JobStateError(
                    "the site has restarted, or has had too many other downloads since. Download again."
                )
            self._open.setdefault(key, await asyncio.to_thread(_begin, directory))
        download = self._open.pop(key)
        self._open[key] = download  # as the one that was used last
        if len(self._open) > MAX_OPEN:
            del self._open[next(iter(self._open))]
        return download


def _begin(directory: Path) -> _OpenDownload:
    listed = list_files(directory)
    encoded = encode((os.urandom(16), listed))  # the random bytes keep the server from guessing names by the label
    sent = SentFile("the list of its files", len(encoded), hashlib.sha256(encoded).hexdigest())
    return _OpenDownload(listed, encoded, file_subject(encoded), sent)


def _hash(directory: Path, name: str) -> _Hashed:
    """Hash as many bytes as the file has now. So a log that grows meanwhile is handed over up to there."""
    whole = hashlib.sha256()
    pieces = []
    with opened_file(directory, name) as (file, size):
        for offset in range(0, size or 1, PIECE):  # an empty file has one piece too
            length = min(PIECE, size - offset)
            if len(data := file.read(length)) != length:
                raise UnfitFile(_CHANGED)
            whole.update(data)
            pieces.append(hashlib.sha256(data).digest())
    return _Hashed(SentFile(f"the file {name}", size, whole.hexdigest()), pieces)


def _piece(directory: Path, name: str, hashed: _Hashed, offset: int) -> bytes:
    index, within = divmod(offset, PIECE)
    if within or index >= len(hashed.pieces):
        raise Error("no piece of the file begins at that offset.")
    with opened_file(directory, name) as (file, _):
        file.seek(offset)
        data = file.read(min(PIECE, hashed.sent.size - offset))
    if hashlib.sha256(data).digest() != hashed.pieces[index]:
        raise UnfitFile(_CHANGED)
    return data
