"""What real sites send to the server: their jobs' control messages, and their few requests."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from ..errors import NotAuthorized
from ..kit.roster import Member
from ..process.task_owner import TaskOwner
from ..protocol import requests as r
from ..protocol.messages import Envelope, Up
from ..storage.model_download import ModelSender
from ..trust.certificates import Identity, Signer
from ..trust.credentials import SERVER
from .bundles import Bundles
from .connections import Connections
from .jobs import Jobs
from .sites.offers import Offers
from .sites.real import RealSites
from .sites.start_relay import StartRelay

_OUTSIDER = "it is not one of the job's sites"


class SiteHandlers:
    """The server's answers to the daemons of real sites. A site is heard only about the jobs that it takes part in."""

    def __init__(
        self,
        *,
        identity: Identity,
        connections: Connections,
        sites: RealSites,
        offers: Offers,
        jobs: Jobs,
        bundles: Bundles,
        directory_of: Callable[[str], Path],
        tasks: TaskOwner,
    ) -> None:
        self._connections = connections
        self._refusals = connections.refusals
        self._sites = sites
        self._offers = offers
        self._jobs = jobs
        self._bundles = bundles
        self._directory_of = directory_of
        self._tasks = tasks
        self._sender = ModelSender(identity, SERVER)
        self._starts = StartRelay(jobs.open_order, sites.pass_on)
        connections.presence.on_lost = self._on_lost
        connections.presence.on_returned = self._on_returned

    def on_connected(self, site: str) -> None:
        for run in self._sites.runs.values():
            run.reconnected(site)
        self._jobs.schedule()

    def on_envelope(self, site: str, envelope: Envelope[Up]) -> None:
        run = self._sites.runs.get(envelope.job)
        if run and site not in run.order.sites:
            self._refusals.add(site, "speak in a job", envelope.job, _OUTSIDER)
        taken = run is not None and run.receive(site, envelope)
        if not taken and envelope.segment is not None:  # an envelope without a segment says that the job is over
            self._connections.transmit(site, Envelope(envelope.job, envelope.session, envelope.boot, None))

    async def serve(self, member: Member, request: r.FromSite) -> bytes | r.SealedPiece | None:
        match request:
            case r.Present():
                self._connections.presence.note_here(member.name)
                self._connections.present[member.name] = request
                self._offers.site_connected(member.name, request.waiting)
                self._jobs.schedule()
                self._tasks.create_task(self._sites.deletions.tell(member.name))
                return None
            case r.Reconsider(jobs, drained):
                if present := self._connections.present.get(member.name):
                    self._connections.present[member.name] = structs.replace(present, drained=drained)
                self._offers.reconsider(member.name, jobs)
                self._offers.send()
                return None
            case r.ReadBundle():
                return await self._read_bundle(member.name, request)
            case r.OpenStart() | r.ReadStart():
                try:
                    return await self._starts.pass_on(member.name, request)
                except NotAuthorized as error:
                    self._refusals.add(member.name, "read a starting model", request.job, str(error))
                    raise
            case r.ReadCheckpoint():
                try:
                    return await self._read_checkpoint(Signer(member.kind, member.name, member.org), request)
                except NotAuthorized as error:
                    self._refusals.add(member.name, "read a checkpoint", request.job, str(error))
                    raise

    def _on_lost(self, site: str) -> None:
        for run in list(self._sites.runs.values()):
            run.waiter.ask_again(site)
        self._jobs.schedule()

    def _on_returned(self, site: str) -> None:
        """Catch up with a site that is heard again. One that was only paused keeps its connection, and has no hello."""
        self._jobs.schedule()
        self._tasks.create_task(self._sites.deletions.tell(site))

    async def _read_bundle(self, site: str, request: r.ReadBundle) -> bytes:
        """A piece of a running job's bundle, or of a queued one's, which the site's owner is to read first."""
        order = self._jobs.open_order(request.job)
        if order is not None:
            if site in self._sites.daemons(order) and not order.simulated:
                directory = self._directory_of(order.job)
                return await asyncio.to_thread(self._bundles.read, order.bundle, request.offset, r.PIECE, directory)
            self._refusals.add(site, "read a bundle", request.job, _OUTSIDER)
        raise NotAuthorized("that job does not run at this site")

    async def _read_checkpoint(self, site: Signer, request: r.ReadCheckpoint) -> r.SealedPiece:
        """A sealed piece of a checkpoint from its holder, for a result site that does not hold it."""
        job = self._jobs.get(request.job)
        if site.name not in job.ledger.result_sites or request.site not in request.checkpoint.holders:
            raise NotAuthorized(f"{site.name} is not one of the workflow's result_clients.")
        if request.site == SERVER:
            return self._sender.read(self._directory_of(job.order.job), request, site)
        if request.site not in job.order.sites:
            raise NotAuthorized("the holder is not one of the job's sites.")
        piece: r.SealedPiece = await self._sites.pass_on(request.site, request)
        return piece
