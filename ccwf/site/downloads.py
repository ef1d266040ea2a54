"""Handing a model or a job's files to an admin, or a checkpoint to a result site."""

from collections import deque

from ..errors import NotAuthorized
from ..gate.request_gate import FilePiece
from ..protocol.messages import CheckpointRef
from ..protocol.requests import OpenModel, ReadCheckpoint, ReadFile, ReadModel, SealedPiece
from ..storage.file_download import FileSender
from ..storage.model_copies import checkpoint_path, folder_to_read
from ..storage.model_download import ModelSender, requested_file
from ..storage.receipts import download_path, read_receipt
from ..trust.certificates import Identity, Signer
from .job_records import SiteJobRecords
from .unwritten_models import UnwrittenModels


class Downloads:
    """A site's answers to requests for its models, files and checkpoints, piece by piece.

    The requests come through the server, so each piece is sealed to a key that its reader made for this download. The
    gate has checked who the reader is, and whether an admin may have the job's models.
    """

    def __init__(self, identity: Identity, records: SiteJobRecords, unwritten: UnwrittenModels) -> None:
        self._records = records
        self._unwritten = unwritten
        self._models = ModelSender(identity, identity.name)
        self._files = FileSender(self._models)
        # Who has been allowed which job's commit. Finding that out reads the checkpoint, too slow for every piece.
        self._allowed: deque[tuple[str, CheckpointRef, Signer]] = deque(maxlen=256)

    async def open(self, request: OpenModel, admin: Signer) -> SealedPiece:
        """Return a model's receipt to an admin. The model is first made from a checkpoint, if one is named."""
        if request.checkpoint is not None:
            await self._unwritten.make(request.job, request.which, request.checkpoint)
        return self._models.receipt(self._records.directory_of(request.job), request, admin)

    def read(self, request: ReadModel, admin: Signer) -> FilePiece:
        """Return a piece of a model to an admin."""
        directory = self._records.directory_of(request.job)

        def describe_file() -> tuple[int, str]:
            folder = folder_to_read(directory, request.which, request.checkpoint)
            receipt = read_receipt(folder, request.which)  # a model of release 0.1.0 has none
            size = download_path(folder, request.which).stat().st_size
            return size, f"sha256:{receipt.sha256}" if receipt else ""

        return FilePiece(self._models.read(directory, request, admin), describe_file)

    async def read_file(self, request: ReadFile, admin: Signer) -> FilePiece:
        """Return a piece of one of the job's files, or of their list, to an admin."""
        piece, file = await self._files.read(self._records.directory_of(request.job), request, admin)
        return FilePiece(piece, lambda: (file.size, f"sha256:{file.sha256}"), file.about)

    async def read_checkpoint(self, request: ReadCheckpoint, reader: Signer) -> FilePiece:
        """Return a piece of a checkpoint, but only to a result site of the workflow that committed it."""
        job = request.job
        commit = request.checkpoint
        directory = self._records.directory_of(job)
        path = checkpoint_path(directory, commit)
        if (job, commit, reader) not in self._allowed:
            plan = await self._unwritten.plan_of(job, path, commit)
            if reader.kind != "site" or reader.name not in plan.keepers:
                raise NotAuthorized(f"{reader.name} is not one of the workflow's result_clients.")
            self._allowed.append((job, commit, reader))
        piece = self._models.read(directory, request, reader)
        digest = f"hmac-sha256:{commit.digest.hex()}"
        return FilePiece(piece, lambda: (requested_file(directory, request).stat().st_size, digest))
