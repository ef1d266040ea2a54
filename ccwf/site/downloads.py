"""Handing a model to an admin, sealed from this site to keys that the admin made for the occasion."""

import functools

from ..errors import Error, NotAuthorized
from ..kit.settings import Policy
from ..server.requests import PIECE, ReadModel, SealedPiece
from ..trust.certificates import Identity, Root, Signed
from ..trust.credentials import Card, download_scope, make_credential
from ..trust.encoding import encode
from ..trust.sealing import Keyring, Lane, Pair
from .policy import check_download
from .records import Records


class Downloads:
    def __init__(self, identity: Identity, records: Records) -> None:
        self._identity, self._records, self._root = identity, records, Root(identity.root)
        self._pair = functools.lru_cache(16)(self._make_pair)

    def read(self, request: ReadModel, policy: Policy) -> SealedPiece:
        site, record = self._identity.name, self._records.get(request.job)
        if record is None:
            raise Error(f"{site} does not know job {request.job}.")
        admin, _ = self._root.verify(request.card, Card)
        try:
            check_download(policy, admin, record.submitter)
        except NotAuthorized as error:
            raise NotAuthorized(f"{site} refused: {error}") from None
        try:
            with (self._records.directory_of(request.job) / "models" / f"{request.which}.safetensors").open(
                "rb"
            ) as file:
                size = file.seek(0, 2)
                file.seek(request.offset)
                piece = file.read(PIECE)
        except OSError as error:
            raise Error(f"{site} cannot read the {request.which} model: {error.strerror}.") from None
        pair = self._pair(request.job, admin.name, request.card)
        return SealedPiece(*pair.seal(Lane.RELAY, encode((request.which, request.offset, size)), piece))

    def _make_pair(self, job: str, admin: str, card: Signed) -> Pair:
        own = make_credential(self._identity, download_scope(job), self._identity.name)
        return Keyring(own, [admin], kind="admin").pair(admin, card)
