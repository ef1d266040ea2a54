"""The server's part in getting the models of a job that has not completed. It names commits, and passes pieces on."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..codec import encode
from ..errors import Error, NotAuthorized
from ..logs import log
from ..protocol import requests as r
from ..protocol.messages import CheckpointRef
from ..storage import model_copies as copies
from ..storage.model_download import ModelSender
from ..storage.receipts import model_path
from ..trust.certificates import Identity, Signer
from ..trust.credentials import SERVER
from ..trust.sealing import TAG
from .simulated_models import write_copy
from .simulated_sites import SITES
from .store import StoredJob

ATTEMPTS = 100  # to read a checkpoint of a running simulation before the next round's has replaced it


class LatestModelRequests:
    """`ask` puts a request to a site."""

    def __init__(
        self, identity: Identity, directory_of: Callable[[str], Path], ask: Callable[[str, r.ToSite], Awaitable[Any]]
    ) -> None:
        self._directory_of = directory_of
        self._ask = ask
        self._models = ModelSender(identity, SERVER)
        self._writing = asyncio.Lock()

    async def offer(self, job: StoredJob) -> dict[str, r.ModelOffer]:
        """The job's models now. They can still be fetched when the job has gone on to later rounds."""
        for attempt in range(ATTEMPTS):
            unwritten = job.ledger.unwritten()
            files = job.ledger.models()
            offers = {which: r.ModelOffer(file, unwritten.get(which)) for which, file in files.items()}
            job.ledger.keep_for_download(unwritten.values())
            try:
                for which, kept in unwritten.items() if job.order.simulated else ():
                    await self._write_here(job, which, kept, self._first_home(job, offers[which].file.sites))
                break
            except Error:
                if unwritten == job.ledger.unwritten() or attempt == ATTEMPTS - 1:
                    raise
        return offers

    async def save_at_sites(self, job: StoredJob) -> dict[str, CheckpointRef]:
        """Have the result sites write the models of a job that has ended. Returns those that none of them has."""
        name = job.order.job
        unwritten = job.ledger.unwritten()
        saved = set()

        async def save(site: str) -> None:
            for which, kept in unwritten.items():
                try:
                    await self._ask(site, r.SaveModel(name, which, kept))
                    saved.add(which)
                except Error as error:
                    log.info(
                        "%s has not written the %s model of job %s: %s", site, which, name, error, site=site, job=name
                    )

        await asyncio.gather(*map(save, () if job.order.simulated else job.ledger.result_sites))
        return {which: kept for which, kept in unwritten.items() if which not in saved}

    def note_piece(self, job: StoredJob, request: r.ReadModel, piece: r.SealedPiece) -> None:
        """Remember it if a simulated job's model has been downloaded to its end, and so is not the only copy."""
        if job.order.simulated and len(piece.body) - TAG < r.PIECE:
            with suppress(OSError):
                self._download_mark(job, request.which, request.checkpoint).touch()

    async def keep_only_copies(self, job: StoredJob, unsaved: dict[str, CheckpointRef]) -> None:
        """Before a job is deleted: put each model that only the server has into `models/` of the job's folder."""
        directory = self._directory_of(job.order.job)
        simulated = job.order.simulated
        files = job.ledger.models()
        for which in files:
            kept = unsaved.get(which)
            if self._download_mark(job, which, kept).exists():
                continue
            if kept is not None and (simulated or SERVER in kept.holders):
                holders = [directory if site == SERVER else directory / SITES / site for site in kept.holders]
                if any(copies.checkpoint_path(holder, kept).exists() for holder in holders):
                    copies.install(await self._write_here(job, which, kept, directory), directory, which)
            elif simulated and (path := model_path(self._first_home(job, files[which].sites), which)).exists():
                (directory / "models").mkdir(exist_ok=True)
                path.replace(model_path(directory, which))

    async def read_checkpoint(self, job: StoredJob, site: Signer, request: r.ReadCheckpoint) -> r.SealedPiece:
        """For a result site that does not hold the checkpoint itself."""
        if site.name not in job.ledger.result_sites or request.site not in request.checkpoint.holders:
            raise NotAuthorized(f"{site.name} is not one of the workflow's result_clients.")
        if request.site == SERVER:
            return self._models.read(self._directory_of(job.order.job), request, site)
        if request.site not in job.order.sites:
            raise NotAuthorized("the holder is not one of the job's sites.")
        piece: r.SealedPiece = await self._ask(request.site, request)
        return piece

    def _download_mark(self, job: StoredJob, which: str, kept: CheckpointRef | None) -> Path:
        file = job.ledger.files.get(which)
        digest = kept.digest if kept else encode(file)
        return self._directory_of(job.order.job) / f"downloaded-{which}-{hashlib.sha256(digest).hexdigest()[:16]}"

    def _first_home(self, job: StoredJob, sites: tuple[str, ...]) -> Path:
        """Simulated sites have the same files, so an admin asks only the first."""
        return self._directory_of(job.order.job) / SITES / sites[0]

    async def _write_here(self, job: StoredJob, which: str, kept: CheckpointRef, home: Path) -> Path:
        directory = self._directory_of(job.order.job)
        async with self._writing:
            try:
                return await asyncio.to_thread(write_copy, job.order, which, kept, directory, directory / SITES, home)
            except OSError as error:
                raise Error(f"the server cannot write the {which} model: {error.strerror}.") from None
