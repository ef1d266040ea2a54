"""A site's part in a job that starts from one of its models, whether or not it takes part in that job."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from ...codec import decode
from ...errors import Error, NotAuthorized
from ...gate.request_gate import FilePiece
from ...gate.rules import check_download
from ...job.signed import is_random_id, read_order
from ...logs import log
from ...protocol.cohorts import check_source
from ...protocol.messages import CheckpointRef
from ...protocol.order import Order, StartingModel
from ...protocol.policy import SiteRules
from ...protocol.requests import OpenModel, OpenStart, ReadModel, ReadStart, SealedPiece
from ...storage import starting_files
from ...storage.model_copies import folder_to_read
from ...storage.model_download import ModelSender
from ...storage.receipts import download_path, read_receipt, sha256_of
from ...trust.certificates import Identity, Signer
from ...trust.credentials import Card
from ...trust.roles import require
from ..authorization import faults_kept_at
from ..job_records import SiteJobRecords
from ..unwritten_models import UnwrittenModels


class StartingModelHolder:
    """The keeper of the models that other jobs start from. It hands them to those jobs' sites, sealed."""

    def __init__(
        self, identity: Identity, records: SiteJobRecords, unwritten: UnwrittenModels, policy: Callable[[], SiteRules]
    ) -> None:
        self._site = identity.name
        self._root = identity.trusted_root
        self._records = records
        self._unwritten = unwritten
        self._policy = policy
        self._models = ModelSender(identity, identity.name)
        self._keeping = asyncio.Lock()

    def _authorize(self, order: Order, submitter: Signer) -> None:
        """Raise NotAuthorized unless the job's submitter could download the model here, and its sites may have it."""
        assert order.start_from is not None
        job = order.start_from.job
        try:
            with faults_kept_at(self._site):
                owner = self._records.require(job).submitter
                require(submitter, "manage", owner)
                check_download(self._policy(), submitter, owner)
                check_source(order, self._records.order_of(job))
        except NotAuthorized as error:
            raise NotAuthorized(f"{self._site} refused: {error}") from None

    def allowed_reader(self, request: OpenStart | ReadStart) -> Signer:
        """The site that asks. Raises NotAuthorized unless a valid order has it start from that model of this site's."""
        order, _, submitter, _ = read_order(self._root, request.order)
        reader, _ = self._root.verify(request.card, Card)
        start = order.start_from
        if start is None or start.job != request.job or self._site not in start.holders or order.simulated:
            raise NotAuthorized(f"{self._site} refused: job {order.job} does not start from that model.")
        if reader.kind != "site" or reader.name not in order.sites:
            raise NotAuthorized(f"{self._site} refused: {reader.name} is not one of the sites of job {order.job}.")
        self._authorize(order, submitter)
        return reader

    async def keep(self, request: OpenModel, admin: Signer) -> SealedPiece:
        """Keep a model for a job that an admin is about to submit, and return its receipt."""
        folder = await self._keep(request.job, request.which, request.checkpoint)
        return self._models.receipt(folder, structs.replace(request, checkpoint=None), admin)

    async def own_model(self, order: Order, submitter: Signer) -> Path:
        """The folder of the starting model for a job at this very site, under the same rules as for another."""
        assert order.start_from is not None
        self._authorize(order, submitter)
        return await self._find(order.start_from)

    async def _find(self, start: StartingModel) -> Path:
        """The folder that has the model. A site that was away at the submission keeps it only now."""
        directory = self._records.directory_of(start.job)
        if starting_files.find_kept(directory, start) is None:
            await self._keep(start.job, start.name, CheckpointRef(*start.checkpoint) if start.checkpoint else None)
        return self._kept(start)

    async def open(self, request: OpenStart, reader: Signer) -> SealedPiece:
        """Return the model's receipt to a site of the new job."""
        start = _start_in(request)
        folder = await self._find(start)
        return self._models.receipt(folder, OpenModel(self._site, start.job, request.card, start.name, None), reader)

    def read(self, request: ReadStart, reader: Signer) -> FilePiece:
        """Return a piece of the model to a site of the new job."""
        start = _start_in(request)
        folder = self._kept(start)

        def describe_file() -> tuple[int, str]:
            receipt = read_receipt(folder, start.name)
            return download_path(folder, start.name).stat().st_size, f"sha256:{receipt.sha256}" if receipt else ""

        as_download = ReadModel(self._site, start.job, request.card, start.name, request.offset)
        return FilePiece(self._models.read(folder, as_download, reader), describe_file)

    def _kept(self, start: StartingModel) -> Path:
        if (folder := starting_files.find_kept(self._records.directory_of(start.job), start)) is None:
            raise Error(f"{self._site} no longer has that model.")
        return folder

    async def _keep(self, job: str, name: str, checkpoint: CheckpointRef | None) -> Path:
        directory = self._records.directory_of(job)

        def keep() -> Path:
            source = folder_to_read(directory, name, checkpoint)
            receipt = read_receipt(source, name)
            if receipt is None and is_random_id(job):  # release 0.1.0 wrote none
                receipt = starting_files.stand_in_receipt(sha256_of(download_path(source, name)))
            if receipt is None:
                raise Error(f"it has no record of the {name} model.")
            return starting_files.keep(directory, source, name, receipt)

        if checkpoint is not None:
            await self._unwritten.make(job, name, checkpoint)
        try:
            async with self._keeping:
                return await asyncio.to_thread(keep)
        except (Error, OSError) as error:  # whose text may have a path of this site's
            log.warning("%s cannot keep the %s model of job %s: %s", self._site, name, job, error, job=job)
            raise Error(f"at {self._site} the {name} model is missing or changed, or the disk is full.") from None


def _start_in(request: OpenStart | ReadStart) -> StartingModel:
    """The model that a request is for, once `allowed_reader` has checked its order."""
    start: StartingModel = decode(request.order.statement, Order).start_from
    return start
