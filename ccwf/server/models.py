"""Handing a model file to an admin, sealed to keys that the admin made for the occasion."""

import functools
from pathlib import Path

from ..errors import Error
from ..trust.certificates import Identity, Signed
from ..trust.credentials import download_scope, make_credential
from ..trust.encoding import encode
from ..trust.sealing import Keyring, Lane, Pair
from .requests import PIECE, ReadModel, SealedPiece


class Models:
    """`holder` is a site, or the server for the sites that it simulates."""

    def __init__(self, identity: Identity, holder: str) -> None:
        self._identity, self._holder = identity, holder
        self._pair = functools.lru_cache(16)(self._make_pair)

    def read(self, directory: Path, request: ReadModel, admin: str) -> SealedPiece:
        try:
            with (directory / "models" / f"{request.which}.safetensors").open("rb") as file:
                size = file.seek(0, 2)
                file.seek(request.offset)
                piece = file.read(PIECE)
        except OSError as error:
            raise Error(f"{self._holder} cannot read the {request.which} model: {error.strerror}.") from None
        pair = self._pair(request.job, admin, request.card)
        header, body = pair.seal(Lane.RELAY, encode((request.which, request.offset, size)), piece)
        return SealedPiece(header, bytes(body))

    def _make_pair(self, job: str, admin: str, card: Signed) -> Pair:
        own = make_credential(self._identity, download_scope(job), self._holder)
        return Keyring(own, [admin], kind="admin").pair(admin, card)
