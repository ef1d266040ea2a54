"""Handing over a model or a checkpoint in pieces, sealed to keys that the reader made for this one download."""

import asyncio
import functools
import math
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

from msgspec import structs

from ..codec import decode, decode_message, encode
from ..errors import Error, ProtocolError
from ..protocol.messages import CheckpointRef
from ..protocol.requests import PIECE, OpenModel, ReadCheckpoint, ReadFile, ReadModel, SealedPiece
from ..protocol.results import result_in_words
from ..trust.certificates import Identity, Signed, Signer
from ..trust.credentials import download_scope, make_credential
from ..trust.sealing import Keyring, Lane, ProcessPair, StaleFrame
from .model_copies import checkpoint_path, folder_to_read
from .receipts import Receipt, download_path, read_receipt

WINDOW = 8  # pieces that a reader has asked for at a time


def checkpoint_subject(commit: CheckpointRef, part: int) -> str:
    """What a checkpoint's pieces are labelled with. The server passes the request on, and could name another commit."""
    return f"checkpoint {commit.view} {commit.round} {part}"


def requested_file(directory: Path, request: ReadCheckpoint) -> Path:
    """The checkpoint's file, or that of the frozen part which is asked for."""
    path = checkpoint_path(directory, request.checkpoint)
    if not request.part:
        return path
    from ..tensors.snapshot_file import frozen_files

    try:
        return frozen_files(path)[request.part - 1]
    except (Error, IndexError):  # whose text has a path of the holder's
        raise Error(f"the checkpoint of round {request.checkpoint.round} is missing or damaged.") from None


class ModelSender:
    """The sender of sealed pieces of a job's files, for `holder`: a site, or the server.

    A method's `directory` is the holder's folder of the job.
    """

    def __init__(self, identity: Identity, holder: str) -> None:
        self._identity = identity
        self._holder = holder
        self._pair = functools.lru_cache(64)(self._make_pair)

    def receipt(self, directory: Path, request: OpenModel, admin: Signer) -> SealedPiece:
        receipt = read_receipt(folder_to_read(directory, request.which, request.checkpoint), request.which)
        data = encode(receipt and structs.replace(receipt, whole_sha256=None))
        return self.seal(request, admin, (f"{request.which} receipt", 0, len(data)), data)

    def read(self, directory: Path, request: ReadModel | ReadCheckpoint, reader: Signer) -> SealedPiece:
        if isinstance(request, ReadModel):
            subject: str = request.which
            path = download_path(folder_to_read(directory, subject, request.checkpoint), subject)
        else:
            subject = checkpoint_subject(request.checkpoint, request.part)
            path = requested_file(directory, request)
        try:
            with path.open("rb") as file:
                size = file.seek(0, 2)
                file.seek(request.offset)
                piece = file.read(PIECE)
        except OSError as error:
            what = result_in_words(subject) if isinstance(request, ReadModel) else "the checkpoint"
            raise Error(f"{self._holder} cannot read {what}: {error.strerror}.") from None
        return self.seal(request, reader, (subject, request.offset, size), piece)

    def seal(
        self,
        request: OpenModel | ReadModel | ReadCheckpoint | ReadFile,
        reader: Signer,
        label: tuple[str, int, int],
        data: bytes,
    ) -> SealedPiece:
        """Seal a piece for the request's card. The server can read the `label`: a subject, the offset and the size."""
        pair = self._pair(request.job, reader.name, reader.kind, request.card)
        header, body = pair.seal(Lane.RELAY, encode(label), data)
        return SealedPiece(header, bytes(body))

    def _make_pair(self, job: str, reader: str, kind: str, card: Signed) -> ProcessPair:
        own = make_credential(self._identity, download_scope(job), self._holder)
        return Keyring(own, [reader], kind=kind).pair(reader, card)


class ModelReader:
    """The receiver of one file's sealed pieces from one holder. Its requests carry `card`, to which they are sealed."""

    def __init__(self, identity: Identity, job: str, holder: str) -> None:
        own = make_credential(identity, download_scope(job), identity.name)
        self.card = own.card
        self._holder = holder
        self._keyring = Keyring(own, [holder])

    def receipt(self, piece: SealedPiece, which: str) -> Receipt | None:
        receipt: Receipt | None = decode_message(self._open(piece, f"{which} receipt", 0)[0], Receipt | None)
        return receipt

    async def copy(
        self, ask: Callable[[int], Awaitable[SealedPiece]], subject: str, file: BinaryIO, limit: float = math.inf
    ) -> None:
        """Write all pieces to `file`, up to `limit` bytes. `ask` requests one by its offset, a window ahead."""
        asked = deque([asyncio.ensure_future(ask(0))])
        size = 1
        try:
            while (offset := file.tell()) < size:
                try:
                    data, size = self._open(await asked.popleft(), subject, offset)
                except StaleFrame:  # replies have overtaken each other after a cut
                    data, size = self._open(await ask(offset), subject, offset)
                if size > limit:
                    raise ProtocolError(f"{self._holder} sends more than a download may have")
                if len(data) != min(PIECE, size - offset):
                    raise ProtocolError(f"the model at {self._holder} changed while it was being read")
                file.write(data)
                ahead = range(file.tell() + len(asked) * PIECE, size, PIECE)
                asked.extend(asyncio.ensure_future(ask(later)) for later in ahead[: WINDOW - len(asked)])
        finally:
            for task in asked:
                task.cancel()
            await asyncio.gather(*asked, return_exceptions=True)

    def _open(self, piece: SealedPiece, subject: str, offset: int) -> tuple[memoryview, int]:
        """The piece's bytes, and the size of the whole."""
        frame = self._keyring.read(Lane.RELAY, self._holder, piece.header)
        data = frame.open(piece.body)
        label = decode(frame.header.label, tuple[str, int, int])
        if label[:2] != (subject, offset) or not frame.header.hidden:
            raise ProtocolError(f"a piece of the download from {self._holder} is not the one that was asked for")
        return data, label[2]
