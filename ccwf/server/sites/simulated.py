"""Sites that exist only on the server's machine, as with `ccwf server --simulate` and the backends pool and ray."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from msgspec import structs

from ...codec import encode
from ...config.names import site_faults
from ...errors import ConfigError, Error, suggest
from ...gate.kinds import Kind
from ...gate.private_jobs import refuse_in_private_job
from ...gate.rules import check_files_request
from ...job.links import is_probe
from ...job.spec import match_sites
from ...job_store.store import StoredJob
from ...logs.job_log import read_log
from ...process.machine_info import Machine
from ...protocol import requests as r
from ...protocol.messages import CheckpointRef
from ...protocol.order import Order
from ...protocol.policy import ALLOW_ALL
from ...protocol.results import is_output
from ...storage.file_download import FileSender
from ...storage.local_copies import SITES
from ...storage.model_download import ModelSender
from ...storage.receipts import download_path, result_path
from ...storage.site_files import FILES, move_files
from ...supervision.commit_ledger import CommitLedger
from ...supervision.driver import Journal
from ...trust.certificates import Identity, Signer
from ...trust.credentials import SERVER
from ...trust.sealing import TAG
from ...version import __version__
from .interface import AboutJob, AboutSite, Run, Waits, offers_in, wrong_kind
from .local_models import LocalModels
from .simulated_starts import SimulatedStarts

ATTEMPTS = 100  # to read a running job's checkpoint before the next round's has replaced it

Simulate: TypeAlias = Callable[[Order, CommitLedger, Journal], Run]
"""Makes the run of a job on simulated sites. `simulation/pool/` provides it, since that lies above the server."""


class SimulatedSites:
    """The `Sites` of a simulation. Each is a folder within its job's, and the server answers in its name.

    A server of real sites has these too, with no `simulate` and a `count` of 0, for the ended jobs in its store that
    were simulated.
    """

    def __init__(
        self,
        identity: Identity,
        directory: Path,
        directory_of: Callable[[str], Path],
        models: LocalModels,
        simulate: Simulate | None,
        count: int,
    ) -> None:
        self.simulated = count
        self._expires = identity.expires
        self._machine = Machine(directory)
        self._directory_of = directory_of
        self._models = models
        self._sender = ModelSender(identity, SERVER)
        self._files = FileSender(self._sender)
        self._starts = SimulatedStarts(directory_of, models)
        self._simulate = simulate
        self._default_names = match_sites(count, None) if count else ()

    def describe(self, working: Mapping[str, list[r.SiteJob]]) -> list[r.SiteInfo]:
        return [
            r.SiteInfo(
                name=name,
                org="",
                state="connected",
                version=__version__,
                max_jobs=1,
                certificate_expires=self._expires,
                jobs=working.get(name, []),
            )
            for name in dict.fromkeys([*self._default_names, *working])
        ]

    def identify(self, site: str) -> Signer:
        raise _no_daemon(site)

    async def ask(self, request: AboutSite) -> Any:
        if isinstance(request, r.GetMachine):
            return await self._machine.describe(detailed=request.detailed)
        raise _no_daemon(request.site)

    def check(self, order: Order) -> None:
        if is_probe(order):
            raise ConfigError("the server simulates its sites, so there are no links between them to check.")
        if not order.simulated:
            raise ConfigError(f"{wrong_kind(order)}.")
        for _, fault in site_faults(order.sites):  # their names become folders
            raise ConfigError(fault)

    def give_starting_model(self, order: Order, source: Callable[[str], StoredJob]) -> None:
        if order.start_from is not None:
            self._starts.give_to_sites(order, source(order.start_from.job).order)

    def waits(self, queue: Sequence[Order], running: Sequence[Order]) -> Waits:
        """Jobs run one at a time, whatever their sites, since each job's workers are sized to all the hardware."""
        waits = {order.job: {SERVER: "busy with another job"} for order in queue}
        if queue and not running:
            waits[queue[0].job] = {}
        return waits

    def open_run(self, job: StoredJob, journal: Journal) -> Run:
        assert self._simulate is not None
        return self._simulate(job.order, job.ledger, journal)

    def close_run(self, order: Order) -> None:
        pass

    async def read(self, job: StoredJob, request: AboutJob, admin: Signer) -> Any:
        order = job.order
        if request.site not in order.sites:
            raise ConfigError(f"job {order.job} has no site {request.site!r}.{suggest(request.site, order.sites)}")
        folder = self._folder(order, request.site)
        if order.privacy and isinstance(request, r.GetLog | r.ReadFile):
            refuse_in_private_job(Kind.LOG if isinstance(request, r.GetLog) else Kind.FILE)
        if isinstance(request, r.GetLog):
            return read_log(folder, r.PIECE)
        if isinstance(request, r.ReadFile):
            check_files_request(ALLOW_ALL, secure=order.secure)
            return (await self._files.read(folder, request, admin))[0]
        if isinstance(request, r.OpenModel):
            if request.keep:
                folder = await self._starts.keep(job, request.which, request.checkpoint)
                request = structs.replace(request, checkpoint=None)
            return self._sender.receipt(folder, request, admin)
        piece = self._sender.read(folder, request, admin)
        if len(piece.body) - TAG < r.PIECE:  # the model's last piece
            with suppress(OSError):
                self._download_mark(job, request.which, request.checkpoint).touch()
        return piece

    async def with_newest_models(self, job: StoredJob) -> StoredJob:
        """Return the job as it is, since the sites' folders are restored with the store."""
        return job

    async def offer_models(self, job: StoredJob) -> dict[str, r.ModelOffer]:
        """Write the latest models to the first result site, which is the one that an admin asks, and offer them.

        They are written at once because a running simulation does not hear which checkpoints to keep.
        """
        attempts_left = ATTEMPTS
        while True:
            attempts_left -= 1
            unwritten = job.ledger.unwritten()
            offers = offers_in(job.ledger)
            try:
                for name, checkpoint in unwritten.items():
                    home = self._folder(job.order, offers[name].file.sites[0])
                    await self._models.write(job.order, name, checkpoint, home)
                return offers
            except Error:
                if unwritten == job.ledger.unwritten() or not attempts_left:
                    raise

    async def save_models(self, job: StoredJob) -> dict[str, CheckpointRef]:
        """Write nothing, since the checkpoints stay on this machine until the job is deleted."""
        return job.ledger.unwritten()

    async def keep_only_copies(self, job: StoredJob, unsaved: Mapping[str, CheckpointRef]) -> None:
        """Keep the sites' files, and each model that no admin has downloaded. Their folders go with the job."""
        for site in job.order.sites:
            move_files(self._folder(job.order, site), self._directory_of(job.order.job) / FILES / site)
        for name, file in job.ledger.models().items():
            checkpoint = unsaved.get(name)
            if self._download_mark(job, name, checkpoint).exists():
                continue
            if checkpoint is not None:
                await self._models.rescue(job.order, name, checkpoint)
            elif (written := download_path(self._folder(job.order, file.sites[0]), name)).exists():
                await asyncio.to_thread(_keep, written, self._directory_of(job.order.job), name)

    def daemons(self, order: Order) -> Sequence[str]:
        return ()

    async def forget(self, order: Order) -> None:
        """Do nothing, since the sites' folders were deleted with the job's."""

    def _folder(self, order: Order, site: str) -> Path:
        return self._directory_of(order.job) / SITES / site

    def _download_mark(self, job: StoredJob, name: str, checkpoint: CheckpointRef | None) -> Path:
        """The empty file that says that this very model has been downloaded to its end."""
        digest = checkpoint.digest if checkpoint else encode(job.ledger.files.get(name))
        return self._directory_of(job.order.job) / f"downloaded-{name}-{hashlib.sha256(digest).hexdigest()[:16]}"


def _keep(written: Path, directory: Path, name: str) -> None:
    """Move a simulated site's file of a result to the job's own folder."""
    if is_output(name):
        from ...storage.stored_outputs import install_output  # late, since it imports NumPy

        install_output(written, directory, name)
    else:
        target = result_path(directory, name).with_name(written.name)
        target.parent.mkdir(exist_ok=True)
        written.replace(target)


def _no_daemon(site: str) -> ConfigError:
    return ConfigError(f"the server simulates its sites, so {site!r} has no daemon to do that to.")
