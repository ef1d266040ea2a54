"""Admins' requests: each is checked against the admin's role, and what changes something or is refused is audited."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from .. import __version__
from ..config.names import label_fault
from ..errors import ConfigError, Error, NotAuthorized, ProtocolError, Unreachable, escaped, listing, suggest
from ..job import links
from ..job.signed import has_random_id, read_order
from ..kit.roster import Member
from ..logs.job_log import read_log
from ..process.machine_info import machine_facts
from ..protocol import requests as r
from ..trust.certificates import Identity, Root, Signed, Signer
from ..trust.credentials import SERVER
from ..trust.roles import require
from .bundles import Bundles
from .connections import Connections
from .download_audit import DownloadAudit
from .jobs import Jobs
from .latest_models import LatestModelRequests
from .simulated_sites import SimulatedSites
from .store import Store, StoredJob

SITE_PATIENCE = 120.0  # seconds for a site's answer, which may be a megabyte on a slow link
MAX_ORDER = 2**20  # bytes; it goes to each site in one frame, on the connection that all its jobs share
_ACTIONS = {
    r.Upload: "submit",
    r.Submit: "submit",
    r.Abort: "abort",
    r.Delete: "delete",
    r.SetDisabled: "disable",
    r.Shutdown: "shut down",
    r.GetModels: "download a model",
    r.OpenModel: "download a model",
    r.ReadModel: "download a model",
}


class AdminHandlers:
    def __init__(
        self,
        identity: Identity,
        store: Store,
        bundles: Bundles,
        gate: Connections,
        jobs: Jobs,
        simulated: SimulatedSites,
        directory_of: Callable[[str], Path],
        stop: Callable[[], None],
    ) -> None:
        self._name, self._root, self._started = identity.name, Root(identity.root), time.time()
        self._store, self._bundles, self._gate, self._jobs = store, bundles, gate, jobs
        self._simulated, self._directory_of, self._stop = simulated, directory_of, stop
        self.models = LatestModelRequests(identity, directory_of, self._ask)
        self._downloads = DownloadAudit()

    async def serve(self, member: Member, request: r.FromAdmin) -> Any:
        admin = Signer(member.kind, member.name, member.org, member.role)
        action = (
            "enable" if isinstance(request, r.SetDisabled) and not request.disabled else _ACTIONS.get(type(request))
        )
        target = " ".join(getattr(request, field) for field in ("job", "site", "which") if hasattr(request, field))
        download = self._downloads.download_of(admin.name, request) if isinstance(request, r.ReadModel) else None
        try:
            require(admin, "view")
            reply = await self._dispatch(admin, request)
        except (NotAuthorized, ProtocolError) as error:
            self._gate.refusals.add(admin.name, action or "view", target, str(error))
            raise
        if (
            action
            and not isinstance(request, r.Upload | r.Submit | r.GetModels | r.OpenModel)
            and not (download and download.audited)
        ):
            self._store.audit(admin.name, action, target, "done")
        if download:
            download.audited = True
        return reply

    async def _dispatch(self, admin: Signer, request: r.FromAdmin) -> Any:
        jobs = self._jobs
        match request:
            case r.GetOverview():
                return self._overview()
            case r.Upload():
                require(admin, "probe" if request.digest == links.BUNDLE.digest else "submit")
                return await asyncio.to_thread(self._bundles.receive, admin.name, request)
            case r.Submit(signed):
                self._submit(admin, signed)
            case r.ListJobs(name, prefix, limit, before):
                return jobs.describe(self._store.find(prefix.lower(), name, limit, before))
            case r.GetJob(prefix):
                return jobs.describe([job := jobs.get(prefix)])[0], job.record.signed
            case r.GetEvents(prefix, after, tick):
                return await jobs.page(jobs.get(prefix), after, tick)
            case r.GetModels(prefix):
                return await self.models.offer(self._managed(admin, prefix))
            case r.Abort(prefix):
                jobs.abort(self._managed(admin, prefix), f"by {admin.name}")
            case r.Delete(prefix):
                await self._delete(self._managed(admin, prefix))
            case r.SetDisabled(site, disabled):
                require(admin, "operate", self._site(site))
                self._store.set_disabled(site, disabled)
                if disabled:
                    self._gate.expel(site)
                jobs.schedule()
            case r.GetAudit(limit):
                require(admin, "govern")
                return self._store.audit_trail(limit)
            case _:
                return await self._at_machine(admin, request)
        return None

    async def _at_machine(self, admin: Signer, request: r.ForMachine) -> Any:
        here = request.site in (SERVER, self._name) or (self._simulated.count and isinstance(request, r.GetMachine))
        if isinstance(request, r.GetLog | r.OpenModel | r.ReadModel):
            job = self._jobs.get(request.job) if isinstance(request, r.GetLog) else self._managed(admin, request.job)
            request = structs.replace(request, job=job.order.job)
            if job.order.simulated and (not here or request.site in job.order.sites):
                reply = self._simulated.read(job.order, request, admin)
                if isinstance(request, r.ReadModel) and isinstance(reply, r.SealedPiece):
                    self.models.note_piece(job, request, reply)
                return reply
        if not here:
            site = self._site(request.site)
            if isinstance(request, r.Shutdown):
                require(admin, "operate", site)
            return await self._ask(site.name, request)
        match request:
            case r.Shutdown():
                require(admin, "govern")
                asyncio.get_running_loop().call_later(0.1, self._stop)  # once the reply is out
                return None
            case r.GetLog(_, name):
                return read_log(self._directory_of(name), r.PIECE)
            case r.GetMachine():
                return machine_facts(self._store.directory)
        raise Error("the server holds no models.")

    async def _delete(self, job: StoredJob) -> None:
        """The checkpoints go, so the models that are in them alone are written first."""
        self._jobs.require_ended(job)
        unsaved = await self.models.save_at_sites(job)
        self._jobs.require_ended(job)
        await self.models.keep_only_copies(job, unsaved)
        self._jobs.delete(job, unsaved)
        await asyncio.gather(*map(self.tell_of_deletions, () if job.order.simulated else job.order.sites))

    async def tell_of_deletions(self, site: str) -> None:
        with suppress(Error):  # it is told when it next connects
            for job in self._store.untold(site):
                await self._ask(site, r.Forget(job, self._store.unsaved(job)), patience=5)
                self._store.told(site, job)

    async def _ask(self, site: str, request: r.ToSite, patience: float = SITE_PATIENCE) -> Any:
        try:
            async with asyncio.timeout(patience):
                return await self._gate.ask(site, request)
        except TimeoutError:
            raise Unreachable(f"the site {site} did not answer within {patience:g} s.") from None

    def _submit(self, admin: Signer, signed: Signed) -> None:
        if len(signed.statement) > MAX_ORDER:
            raise ConfigError(f"the job's overrides and list of sites take more than {MAX_ORDER >> 20} MiB.")
        order, signer, _, _ = read_order(self._root, signed)
        if fault := label_fault(order.name):
            raise ConfigError(f"the job's name {fault}")
        if signer.name != admin.name or signer.kind != "admin":
            raise NotAuthorized(f"the job is signed by {signer.name}, and must be submitted by them.")
        self._simulated.check(order)
        known = self._store.find(order.job)
        if known and known[0].order.attempt == order.attempt and known[0].order.same_job(order):
            return  # sent again, since the reply was lost
        if known:
            self._jobs.resume(self._managed(admin, order.job), signed, order, admin.name)
        else:
            require(admin, "probe" if links.is_probe(order) else "submit")
            if has_random_id(order):
                raise NotAuthorized(f"the id {order.job} does not belong to the order that {signer.name} signed.")
            members = self._gate.roster.members()
            strangers = [site for site in order.sites if site not in members or members[site].kind != "site"]
            if strangers and not order.simulated:
                raise ConfigError(f"the job names sites that are not in the project: {escaped(listing(strangers))}.")
            self._jobs.submit(signed, order, admin)
        self._store.audit(admin.name, "resume" if known else "submit", order.job, f"bundle {order.bundle}")

    def _managed(self, admin: Signer, prefix: str) -> StoredJob:
        job = self._jobs.get(prefix)
        if not (links.is_probe(job.order) and job.record.submitter.name == admin.name):
            require(admin, "manage", job.record.submitter)
        return job

    def _site(self, name: str) -> Signer:
        if self._simulated.count:
            raise ConfigError(f"the server simulates its sites, so {name!r} has no daemon to do that to.")
        sites = {member.name: member for member in self._gate.roster.members().values() if member.kind == "site"}
        if name not in sites:
            raise ConfigError(f"the project has no site {name!r}.{suggest(name, sites)}")
        return Signer("site", name, sites[name].org)

    def _overview(self) -> r.Overview:
        now, working = asyncio.get_running_loop().time(), dict[str, list[r.SiteJob]]()
        for name, hub in self._jobs.runs.items():
            for site in hub.order.sites:
                active, heard = hub.activity.get(site), hub.heard.get(site)
                round, action = (active.round, active.action) if active else (None, "starting")
                working.setdefault(site, []).append(r.SiteJob(name, round, action, heard and now - heard))
        sites = [
            r.SiteInfo(
                name=name,
                org=member.org,
                state=self._gate.state(name),
                version=self._gate.version(name),
                max_jobs=present.max_jobs if (present := self._gate.present.get(name)) else None,
                certificate_expires=member.expires,
                jobs=working.get(name, []),
            )
            for name, member in self._gate.roster.members().items()
            if member.kind == "site"
        ]
        return r.Overview(
            server=self._name,
            version=__version__,
            start_time=self._started,
            jobs=self._jobs.describe(),
            sites=self._simulated.describe(working) if self._simulated.count else sites,
            simulated=self._simulated.count,
        )
