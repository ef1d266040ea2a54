"""Handing a model to an admin, or a checkpoint to a result site, sealed to keys that were made for the occasion."""

from collections import deque

from ..errors import NotAuthorized
from ..protocol.messages import CheckpointRef
from ..protocol.policy import SiteRules
from ..protocol.requests import OpenModel, ReadCheckpoint, ReadModel, SealedPiece
from ..storage.model_copies import checkpoint_path
from ..storage.model_download import ModelSender
from ..trust.certificates import Identity, Root, Signer
from ..trust.credentials import Card
from .authorization import authorize_download
from .job_records import SiteJobRecords
from .unwritten_models import UnwrittenModels


class Downloads:
    """Every request is checked anew, whatever came before it."""

    def __init__(self, identity: Identity, records: SiteJobRecords, latest: UnwrittenModels) -> None:
        self._site = identity.name
        self._records = records
        self._latest = latest
        self._root = Root(identity.root)
        self._models = ModelSender(identity, identity.name)
        self._allowed: deque[tuple[str, CheckpointRef, Signer]] = deque(
            maxlen=256
        )  # so that a checkpoint is read only once

    async def open(self, request: OpenModel, rules: SiteRules) -> SealedPiece:
        admin = self._admit(request, rules)
        if request.checkpoint is not None:
            await self._latest.make(request.job, request.which, request.checkpoint)
        return self._models.receipt(self._records.directory_of(request.job), request, admin)

    def read(self, request: ReadModel, rules: SiteRules) -> SealedPiece:
        return self._models.read(self._records.directory_of(request.job), request, self._admit(request, rules))

    async def read_checkpoint(self, request: ReadCheckpoint) -> SealedPiece:
        """Only for a result site of the workflow that committed it."""
        job = request.job
        kept = request.checkpoint
        directory = self._records.directory_of(job)
        reader, _ = self._root.verify(request.card, Card)
        if (job, kept, reader) not in self._allowed:
            plan = await self._latest.plan_of(job, checkpoint_path(directory, kept), kept)
            if reader.kind != "site" or reader.name not in plan.keepers:
                raise NotAuthorized(f"{reader.name} is not one of the workflow's result_clients.")
            self._allowed.append((job, kept, reader))
        return self._models.read(directory, request, reader)

    def _admit(self, request: OpenModel | ReadModel, rules: SiteRules) -> Signer:
        """The admin who asks, if this site's policy lets them have the job's models."""
        record = self._records.require(request.job)
        admin, _ = self._root.verify(request.card, Card)
        try:
            authorize_download(rules, admin, record.submitter)
        except NotAuthorized as error:
            raise NotAuthorized(f"{self._site} refused: {error}") from None
        return admin
