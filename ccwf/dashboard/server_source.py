"""A server's sites and jobs, as an admin's kit may see them. No request that is sent here changes anything."""

import shlex
from functools import lru_cache

from msgspec import structs

from ..admin import jobs, simulation_guard
from ..admin.connection import Connection
from ..admin.signed import look_up
from ..errors import JobNotFound, NotAuthorized
from ..job.signed import started_event
from ..kit.kit import Kit
from ..protocol import requests as r
from ..protocol.events import Status
from ..trust.certificates import Root, Signer
from ..trust.roles import Right, require
from .source import JobSnapshot, NewEvents

PATIENCE = 2.0  # seconds for which the server may be out of reach before the pages say so
_TAKES_PART = "takes part"


class ServerSource:
    """The `PageSource` of a deployment.

    Of a secure or private job it does not pass on what each site is doing, or which site a round waits for. How long
    a site works follows the size of its data, and that job's report has no site's times either.
    """

    def __init__(self, kit: Kit) -> None:
        self.title = kit.project
        self._admin, _ = Root(kit.identity.root).identify(kit.identity.certificate)
        self._connection = Connection(kit, PATIENCE)
        self._has_only_totals = lru_cache(maxsize=4096)(self._ask_whether_only_totals)

    def overview(self) -> r.Overview:
        overview = jobs.overview(self._connection)
        sites = [structs.replace(site, jobs=[*map(self._shown_work, site.jobs)]) for site in overview.sites]
        return structs.replace(overview, sites=sites)

    def jobs(self, statuses: tuple[Status, ...], before: float | None, limit: int) -> list[r.JobInfo]:
        found: list[r.JobInfo] = self._connection.ask(r.ListJobs("", "", limit, before, statuses))
        simulation_guard.observe(self._connection, *found)
        return [self._shown_job(job) for job in found]

    def job(self, job_id: str) -> JobSnapshot:
        job = look_up(self._connection, job_id)
        history = (job.order.job, job.order.attempt, self._connection.cuts)  # a server may come back from a backup
        return JobSnapshot(self._shown_job(job.info), started_event(job.order), history)

    def events(self, job_id: str, after: int) -> NewEvents:
        page: r.Page = self._connection.ask(r.GetEvents(job_id, after))
        return NewEvents(page.events, page.next, page.whole, () if self._has_only_totals(job_id) else page.activity)

    def origin(self, job: r.JobInfo) -> str:
        return job.submitter

    def unreadable(self) -> list[str]:
        return []

    def commands(self, job: r.JobInfo) -> list[tuple[str, str]]:
        verbs = {}
        if self._may("manage", Signer("admin", job.submitter, job.submitter_org)):
            if not job.status.finished:
                verbs = {"end its training at the next commit": "stop_job", "end it now": "abort_job"}
            else:
                verbs = {"fetch its result and models": "download_job"}
                if job.error and self._may("submit"):
                    verbs["go on from its last commit"] = "resume_job"
        verbs["see its errors and warnings"] = "show_errors"
        return [(purpose, self._command(verb, job.job_id)) for purpose, verb in verbs.items()]

    def site_command(self, site: str, org: str, verb: str) -> str:
        return self._command(verb, site) if self._may("operate", Signer("site", site, org)) else ""

    def close(self) -> None:
        self._connection.close()

    def _command(self, *words: str) -> str:
        return shlex.join(["ccwf", "admin", str(self._connection.kit_directory), "-c", shlex.join(words)])

    def _may(self, right: Right, owner: Signer | None = None) -> bool:
        try:
            require(self._admin, right, owner)
        except NotAuthorized:
            return False
        return True

    def _shown_job(self, job: r.JobInfo) -> r.JobInfo:
        if job.delayed_by and self._has_only_totals(job.job_id):
            return structs.replace(job, delayed_by={"its sites": "only check_status names them"})
        return job

    def _shown_work(self, work: r.SiteJob) -> r.SiteJob:
        return r.SiteJob(work.job_id, None, _TAKES_PART, None) if self._has_only_totals(work.job_id) else work

    def _ask_whether_only_totals(self, job_id: str) -> bool:
        try:
            order = look_up(self._connection, job_id).order
        except (JobNotFound, NotAuthorized):  # it has just been deleted, or its order cannot be believed
            return True
        return order.secure or bool(order.privacy)
