"""The server's answers to admins' requests."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from ..config.names import label_fault
from ..errors import ConfigError, Error, JobStateError, NotAuthorized, ProtocolError
from ..job import links
from ..job.signed import has_random_id, read_order
from ..job_store.store import Store, StoredJob
from ..kit.roster import Member
from ..logs.job_log import read_log
from ..process.machine_info import Machine
from ..protocol import requests as r
from ..protocol.changes import in_words
from ..protocol.order import Order
from ..trust.certificates import Identity, Signed, Signer
from ..trust.credentials import SERVER
from ..trust.roles import require
from ..version import __version__
from .bundles import Bundles
from .connections import Connections
from .download_audit import DownloadAudit
from .jobs import Jobs
from .sites.interface import AboutJob, AboutSite, Sites

MAX_ORDER = 2**20  # bytes; it goes to each site in one frame, on the connection that all its jobs share
_ACTIONS = {  # as the audit trail names them; any other request is a "view"
    r.Upload: "submit",
    r.Submit: "submit",
    r.Abort: "abort",
    r.StopTraining: "stop",
    r.Delete: "delete",
    r.SetDisabled: "disable",
    r.Shutdown: "shut down",
    r.ReadBundle: "download the code",
    r.GetModels: "download a model",
    r.OpenModel: "download a model",
    r.ReadModel: "download a model",
    r.ReadFile: "download files",
}
_NO_MODELS = "the server holds no models."


class AdminHandlers:
    """The server's side of the admin API.

    Each request is checked against the admin's role. One that is refused, changes something or downloads a model,
    files or code is written to the audit trail.
    """

    def __init__(
        self,
        *,
        identity: Identity,
        store: Store,
        bundles: Bundles,
        connections: Connections,
        jobs: Jobs,
        sites: Sites,
        sites_of: Callable[[Order], Sites],
        directory_of: Callable[[str], Path],
        stop: Callable[[], None],
    ) -> None:
        self._name = identity.name
        self._root = identity.trusted_root
        self._started = time.time()
        self._store = store
        self._machine = Machine(store.directory)
        self._bundles = bundles
        self._connections = connections
        self._jobs = jobs
        self._sites = sites
        self._sites_of = sites_of
        self._directory_of = directory_of
        self._stop = stop
        self._downloads = DownloadAudit()

    async def serve(self, member: Member, request: r.FromAdmin) -> Any:
        admin = Signer(member.kind, member.name, member.org, member.role)
        action = _action(request)
        target = " ".join(getattr(request, field) for field in ("job", "site", "which") if hasattr(request, field))
        download = None
        if isinstance(request, r.ReadModel | r.ReadBundle | r.ReadFile):
            download = self._downloads.download_of(admin.name, request)
        try:
            require(admin, "view")
            reply = await self._dispatch(admin, request)
        except (NotAuthorized, ProtocolError) as error:
            self._connections.refusals.add(admin.name, action, target, str(error))
            raise
        # `_submit` writes its own entry, and a download has one entry for all its pieces.
        has_effect = isinstance(request, r.Abort | r.StopTraining | r.Delete | r.SetDisabled | r.Shutdown)
        if has_effect or (download and not download.audited):
            self._store.audit(admin.name, action, target, "done")
        if download:
            download.audited = True
        return reply

    async def _dispatch(self, admin: Signer, request: r.FromAdmin) -> Any:
        jobs = self._jobs
        match request:
            case r.GetOverview(with_jobs):
                return self._overview(with_jobs=with_jobs)
            case r.Upload():
                require(admin, "probe" if request.digest == links.BUNDLE.digest else "submit")
                return await asyncio.to_thread(self._bundles.receive, admin.name, request)
            case r.Submit(signed):
                await jobs.first_answers(await self._submit(admin, signed))
            case r.ListJobs(name, prefix, limit, before, statuses):
                return jobs.describe(self._store.find(prefix.lower(), name, limit, before, statuses))
            case r.GetJob(prefix):
                job = jobs.get(prefix)
                return jobs.describe([job])[0], job.record.signed
            case r.GetEvents(prefix, after, tick):
                return await jobs.page(jobs.get(prefix), after, tick)
            case r.GetModels(prefix):
                job = await self._with_newest_models(admin, prefix)
                return await self._sites_of(job.order).offer_models(job)
            case r.ReadBundle(job_id, offset):
                order = self._managed(admin, job_id).order
                directory = self._directory_of(order.job)
                return await asyncio.to_thread(self._bundles.read, order.bundle, offset, r.PIECE, directory)
            case r.Abort(prefix):
                jobs.abort(self._managed(admin, prefix), f"by {admin.name}")
            case r.StopTraining(prefix):
                jobs.stop(self._managed(admin, prefix), admin.name)
            case r.Delete(prefix):
                await self._delete(await self._with_newest_models(admin, prefix))
            case r.SetDisabled(site, disabled):
                require(admin, "operate", self._sites.identify(site))
                self._store.set_disabled(site, disabled)
                if disabled:
                    self._connections.expel(site)
                jobs.schedule()
            case r.GetAudit(limit):
                require(admin, "govern")
                return self._store.audit_trail(limit)
            case r.GetLog() | r.OpenModel() | r.ReadModel() | r.ReadFile():
                return await self._read(admin, request)
            case _:
                return await self._ask_machine(admin, request)
        return None

    async def _read(self, admin: Signer, request: AboutJob) -> Any:
        """A job's log, model or files, from the server or site that the request names."""
        job = self._jobs.get(request.job) if isinstance(request, r.GetLog) else self._managed(admin, request.job)
        order = job.order
        # A simulated site may have the same name as the server.
        if request.site in order.sites or not self._is_server(request.site):
            return await self._sites_of(order).read(job, structs.replace(request, job=order.job), admin)
        if isinstance(request, r.GetLog):
            return read_log(self._directory_of(order.job), r.PIECE)
        raise Error(_NO_MODELS)

    async def _ask_machine(self, admin: Signer, request: AboutSite) -> Any:
        if not self._is_server(request.site):
            if isinstance(request, r.Shutdown):
                require(admin, "operate", self._sites.identify(request.site))
            return await self._sites.ask(request)
        match request:
            case r.Shutdown():
                require(admin, "govern")
                asyncio.get_running_loop().call_later(0.1, self._stop)  # once the reply is out
                return None
            case r.GetMachine(_, detailed):
                return await self._machine.describe(detailed=detailed)
        raise Error(_NO_MODELS)

    def _is_server(self, name: str) -> bool:
        return name in (SERVER, self._name)

    async def _delete(self, job: StoredJob) -> None:
        """Delete an ended job. Its checkpoints go with it, so the models that are only in them are written first."""
        sites = self._sites_of(job.order)
        self._jobs.require_ended(job)
        unsaved = await sites.save_models(job)
        self._jobs.require_ended(job)  # it may have been resumed meanwhile
        await sites.keep_only_copies(job, unsaved)
        self._jobs.delete(job, unsaved)
        await sites.forget(job.order)

    async def _submit(self, admin: Signer, signed: Signed) -> str:
        """Queue a new job, or the next attempt at one that has ended. Returns its id."""
        if len(signed.statement) > MAX_ORDER:
            raise ConfigError(f"the job's overrides and list of sites take more than {MAX_ORDER >> 20} MiB.")
        order, signer, _, _ = read_order(self._root, signed)
        if fault := label_fault(order.name):
            raise ConfigError(f"the job's name {fault}")
        if signer.name != admin.name or signer.kind != "admin":
            raise NotAuthorized(f"the job is signed by {signer.name}, and must be submitted by them.")
        if self._has_taken(order):
            return order.job
        if self._store.find(order.job):
            await self._resume(admin, signed, order)
        else:
            require(admin, "probe" if links.is_probe(order) else "submit")
            if has_random_id(order):
                raise NotAuthorized(f"the id {order.job} does not belong to the order that {signer.name} signed.")
            self._sites.check(order)
            self._sites.give_starting_model(order, partial(self._managed, admin))
            self._jobs.submit(signed, order, admin)
            start = f", from {order.start_from.in_words()}" if order.start_from else ""
            self._store.audit(admin.name, "submit", order.job, f"bundle {order.bundle}{start}")
        return order.job

    async def _resume(self, admin: Signer, signed: Signed, order: Order) -> None:
        job = await self._with_newest_models(admin, order.job)
        if job.record.is_behind_sites:
            raise JobStateError(
                f"job {order.job} cannot be resumed: its sites have committed rounds that the server has forgotten, "
                "as it does when it is restored from a backup. submit --from starts from their newest model."
            )
        self._sites.check(order)
        plans = () if self._has_taken(order) else await self._jobs.plans_for_resume(job, order)
        if not self._has_taken(order):
            self._jobs.resume(self._jobs.get(order.job), signed, order, admin.name, plans)  # as it is by now
            outcome = ", ".join([f"bundle {order.bundle}", *in_words(order.changes)])
            self._store.audit(admin.name, "resume", order.job, outcome)

    def _has_taken(self, order: Order) -> bool:
        """Whether the order has come before. It is sent again if the reply is lost."""
        return any(
            (job.order.attempt, job.order.changes) == (order.attempt, order.changes) and job.order.same_job(order)
            for job in self._store.find(order.job)
        )

    async def _with_newest_models(self, admin: Signer, prefix: str) -> StoredJob:
        job = self._managed(admin, prefix)
        return await self._sites_of(job.order).with_newest_models(job)

    def _managed(self, admin: Signer, prefix: str) -> StoredJob:
        """The job whose id begins so, if the admin may manage it. Any admin may manage their own check of links."""
        job = self._jobs.get(prefix)
        if not (links.is_probe(job.order) and job.record.submitter.name == admin.name):
            require(admin, "manage", job.record.submitter)
        return job

    def _overview(self, *, with_jobs: bool) -> r.Overview:
        now = asyncio.get_running_loop().time()
        working: dict[str, list[r.SiteJob]] = {}
        for job_id, run in self._jobs.runs.items():
            if run.waiter is not None and run.waiter.is_waiting:
                continue
            for site in run.order.sites:
                active = run.activity.get(site)
                heard = run.heard.get(site)
                work = r.SiteJob(
                    job_id=job_id,
                    round=active.round if active else None,
                    action=active.action if active else "starting",
                    seconds_since_report=None if heard is None else now - heard,
                )
                working.setdefault(site, []).append(work)
        return r.Overview(
            server=self._name,
            version=__version__,
            start_time=self._started,
            jobs=self._jobs.describe() if with_jobs else [],
            sites=self._sites.describe(working),
            simulated=self._sites.simulated,
        )


def _action(request: r.FromAdmin) -> str:
    if isinstance(request, r.SetDisabled) and not request.disabled:
        return "enable"
    return _ACTIONS.get(type(request), "view")
