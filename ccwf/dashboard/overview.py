"""The dashboard's first page: the sites, and the jobs with what each waits for."""

import time
from collections.abc import Iterator, Mapping
from urllib.parse import quote, urlencode

from ..admin.commands.render import SHORT_ID, when, why
from ..admin.jobs import meta
from ..console.text import label
from ..protocol.events import Status
from ..protocol.requests import JobInfo, Overview, SiteInfo
from ..report.html.markup import element
from ..report.text import counted, duration
from .markup import Html, Row, command, joined, keyed_table, link, styled
from .source import PageSource

JOBS = 50  # of each group on one page
SITES = 200  # that are listed; those that need attention come first
GROUPS = {
    "running": (Status.DISPATCHED, Status.RUNNING),
    "queued": (Status.SUBMITTED,),
    "ended": tuple(status for status in Status if status.finished),
}
_SOON = 30 * 86400  # seconds before a certificate expires
_WORDS = {
    Status.SUBMITTED: ("queued", ""),
    Status.DISPATCHED: ("starting", "busy"),
    Status.RUNNING: ("running", "busy"),
    Status.COMPLETED: ("completed", "good"),
    Status.ABORTED: ("aborted", ""),
}


def overview_page(source: PageSource, before: Mapping[str, float]) -> str:
    """`before` holds, for each of the GROUPS in which the reader has paged on, the time that its jobs precede."""
    overview = source.overview()
    groups = {name: source.jobs(statuses, before.get(name), JOBS + 1) for name, statuses in GROUPS.items()}
    pieces = [element("h1", label(source.title, 100))]
    if overview:
        pieces += _sites(source, overview, {job.job_id: job.job_name for job in groups["running"]})
    for name, jobs in groups.items():
        if jobs or name in before:
            pieces += _jobs(source, name, jobs, before)
    if not before and not any(groups.values()):
        pieces += [element("h2", "Jobs"), element("p", "There is none yet. Each appears here as it comes.")]
    pieces += (element("p", f"Left out: {fault}", "note") for fault in source.unreadable()[:JOBS])
    return "".join(pieces)


def status_badge(job: JobInfo) -> Html:
    word, style = _WORDS.get(job.status, ("failed", "bad"))
    return styled(f"{word} (simulated)" if job.simulated else word, f"badge {style}")


def reason(job: JobInfo) -> str:
    """What the job waits for, or why it ended early."""
    return label(why(meta(job)), 600)


def _sites(source: PageSource, overview: Overview, names: Mapping[str, str]) -> Iterator[str]:
    sites = sorted(overview.sites, key=lambda site: site.state == "connected")
    connected = sum(site.state == "connected" for site in sites)
    server = f"Server {label(overview.server, 255)} runs ccwf {label(overview.version)}"
    yield element("p", f"{server}, since {when(overview.start_time)}.")
    yield element("h2", "Sites")
    yield element("p", f"{connected:,} of {len(sites):,} {'simulated' if overview.simulated else 'connected'}.")
    rows = {site.name: _site_row(source, site, names) for site in sites[:SITES]}
    yield keyed_table("sites", ["site", "org", "state", "since", "version", "certificate until", "doing"], rows)
    if len(sites) > SITES:
        yield element("p", f"The first {SITES}. In 'ccwf admin', check_status lists all.", "note")


def _site_row(source: PageSource, site: SiteInfo, names: Mapping[str, str]) -> Row:
    is_connected = site.state == "connected"
    doing: list[str] = [
        joined(_job_link(work.job_id, names.get(work.job_id)), label(work.action, 200) * is_connected)
        for work in site.jobs
    ]
    if site.drained:
        doing.append("takes no new jobs until its owner gives undrain")
    if site.standbys:
        doing.append(f"{counted(len(site.standbys), 'further daemon')} with its kit kept out")
    if site.state == "disabled" and (line := source.site_command(site.name, site.org, "enable_client")):
        doing.append(command(line))
    since = site.connected_since or site.away_since
    return [
        label(site.name, 255),
        label(site.org, 255),
        styled(label(site.state), "badge good" if is_connected else "badge bad"),
        styled(when(since), "time") if since else None,
        site.version and label(site.version),
        styled(
            when(site.certificate_expires, "%Y-%m-%d").removesuffix(" UTC"),
            "badge bad" if site.certificate_expires < time.time() + _SOON else "time",
        ),
        joined(*doing, between="<br>") or ("idle" if is_connected else None),
    ]


def _jobs(source: PageSource, group: str, jobs: list[JobInfo], before: Mapping[str, float]) -> Iterator[str]:
    yield element("h2", f"{group.title()} jobs")
    rows = {
        job.job_id: [
            _job_link(job.job_id, job.job_name),
            styled(job.job_id[:SHORT_ID], "time"),
            status_badge(job),
            label(source.origin(job), 80),
            styled(when(job.submit_time, "%Y-%m-%d %H:%M"), "time"),
            _progress(job),
            reason(job),
        ]
        for job in jobs[:JOBS]
    }
    head = ["job", "id", "status", "from", "submitted", "progress", "why" if group == "ended" else "waiting"]
    yield keyed_table(group, head, rows)
    others = {name: time for name, time in before.items() if name != group}
    newest = link("Newest", f"?{urlencode(others)}") if group in before else ""
    older = link("Older", f"?{urlencode(others | {group: jobs[JOBS - 1].submit_time})}") if len(jobs) > JOBS else ""
    if newest or older:
        yield f'<nav data-key="pages of {group}">{joined(newest, older)}</nav>'


def _job_link(job_id: str, name: str | None) -> Html:
    return link(label(name or job_id[:SHORT_ID], 60), f"job?id={quote(job_id)}")


def _progress(job: JobInfo) -> str:
    if job.end_time and job.start_time:
        return f"took {duration(max(0, job.end_time - job.start_time))}"
    return label(job.workflow or "") + ("" if job.round is None else f", after round {job.round}")
