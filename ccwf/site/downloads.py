"""Handing a model to an admin, or a checkpoint to a result site."""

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
    """A site's answers to requests for its models and checkpoints, piece by piece.

    The requests come through the server, so each piece is sealed to a key that its reader made for this download. The
    reader is checked again for every piece, since the server could send a read with no opening before it.
    """

    def __init__(self, identity: Identity, records: SiteJobRecords, unwritten: UnwrittenModels) -> None:
        self._site = identity.name
        self._records = records
        self._unwritten = unwritten
        self._root = Root(identity.root)
        self._models = ModelSender(identity, identity.name)
        # Who has been allowed which job's commit. Finding that out reads the checkpoint, too slow for every piece.
        self._allowed: deque[tuple[str, CheckpointRef, Signer]] = deque(maxlen=256)

    async def open(self, request: OpenModel, rules: SiteRules) -> SealedPiece:
        """Return a model's receipt to an admin. The model is first made from a checkpoint, if one is named."""
        admin = self._authorized_admin(request, rules)
        if request.checkpoint is not None:
            await self._unwritten.make(request.job, request.which, request.checkpoint)
        return self._models.receipt(self._records.directory_of(request.job), request, admin)

    def read(self, request: ReadModel, rules: SiteRules) -> SealedPiece:
        """Return a piece of a model to an admin."""
        admin = self._authorized_admin(request, rules)
        return self._models.read(self._records.directory_of(request.job), request, admin)

    async def read_checkpoint(self, request: ReadCheckpoint) -> SealedPiece:
        """Return a piece of a checkpoint, but only to a result site of the workflow that committed it."""
        job = request.job
        commit = request.checkpoint
        directory = self._records.directory_of(job)
        reader, _ = self._root.verify(request.card, Card)
        if (job, commit, reader) not in self._allowed:
            plan = await self._unwritten.plan_of(job, checkpoint_path(directory, commit), commit)
            if reader.kind != "site" or reader.name not in plan.keepers:
                raise NotAuthorized(f"{reader.name} is not one of the workflow's result_clients.")
            self._allowed.append((job, commit, reader))
        return self._models.read(directory, request, reader)

    def _authorized_admin(self, request: OpenModel | ReadModel, rules: SiteRules) -> Signer:
        """Return the admin who asks, if their role and this site's policy let them have the job's models."""
        record = self._records.require(request.job)
        admin, _ = self._root.verify(request.card, Card)
        try:
            authorize_download(rules, admin, record.submitter)
        except NotAuthorized as error:
            raise NotAuthorized(f"{self._site} refused: {error}") from None
        return admin
