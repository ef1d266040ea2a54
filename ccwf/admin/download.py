"""Fetching a model from a site, sealed to keys that exist for this one download."""

import asyncio
import hashlib
import os
from collections import deque
from pathlib import Path
from typing import Literal

from ..errors import Error, ProtocolError
from ..server.requests import PIECE, ReadModel, SealedPiece
from ..trust.certificates import Identity
from ..trust.credentials import download_scope, make_credential
from ..trust.encoding import decode
from ..trust.sealing import Keyring, Lane, Stale
from .link import Link

WINDOW = 8


async def download_model(
    link: Link, admin: Identity, job: str, site: str, which: Literal["last", "best"], sha256: str, path: Path
) -> None:
    own = make_credential(admin, download_scope(job), admin.name)
    keyring, digest = Keyring(own, [site]), hashlib.sha256()

    def ask(offset: int) -> asyncio.Task[SealedPiece]:
        return asyncio.create_task(link.request(ReadModel(site, job, own.card, which, offset)))

    def unseal(piece: SealedPiece, offset: int) -> tuple[memoryview, int]:
        frame = keyring.read(Lane.RELAY, site, piece.header)
        data, label = frame.open(piece.body), decode(frame.header.label, tuple[str, int, int])
        if label[:2] != (which, offset) or not frame.header.hidden:
            raise ProtocolError(f"a piece of the model from {site} is not the one that was asked for")
        return data, label[2]

    partial, asked, size = path.with_name(f".{path.name}.partial"), deque([ask(0)]), 1
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            while (offset := file.tell()) < size:
                try:
                    data, size = unseal(await asked.popleft(), offset)
                except Stale:  # replies have overtaken each other after a cut
                    data, size = unseal(await ask(offset), offset)
                if len(data) != min(PIECE, size - offset):
                    raise ProtocolError(f"the model at {site} changed while it was being read")
                digest.update(data)
                file.write(data)
                ahead = range(file.tell() + len(asked) * PIECE, size, PIECE)
                asked.extend(map(ask, ahead[: WINDOW - len(asked)]))
            file.flush()
            os.fsync(file.fileno())
        if digest.hexdigest() != sha256:
            raise Error(f"the {which} model at {site} is not the one that the job wrote: it was changed or damaged.")
        partial.replace(path)
    except OSError as error:
        raise error if isinstance(error, Error) else Error(f"cannot write {path}: {error.strerror}.") from None
    finally:
        for task in asked:
            task.cancel()
        await asyncio.gather(*asked, return_exceptions=True)
        if partial.exists():
            partial.unlink()
