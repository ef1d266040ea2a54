"""Handing a model to an admin, sealed from this site to keys that the admin made for the occasion."""

from ..errors import Error, NotAuthorized
from ..kit.settings import Policy
from ..server.models import Models
from ..server.requests import ReadModel, SealedPiece
from ..trust.certificates import Identity, Root
from ..trust.credentials import Card
from .policy import check_download
from .records import Records


class Downloads:
    def __init__(self, identity: Identity, records: Records) -> None:
        self._identity, self._records, self._root = identity, records, Root(identity.root)
        self._models = Models(identity, identity.name)

    def read(self, request: ReadModel, policy: Policy) -> SealedPiece:
        site, record = self._identity.name, self._records.get(request.job)
        if record is None:
            raise Error(f"{site} does not know job {request.job}.")
        admin, _ = self._root.verify(request.card, Card)
        try:
            check_download(policy, admin, record.submitter)
        except NotAuthorized as error:
            raise NotAuthorized(f"{site} refused: {error}") from None
        return self._models.read(self._records.directory_of(request.job), request, admin.name)
