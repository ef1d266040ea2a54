"""The commands by which an owner decides: on one job, or that the site takes none."""

import getpass
import os
import time
from typing import Literal

import click

from ..console.commands import command
from ..console.text import printable
from ..errors import ConfigError, Error, JobStateError, NotAuthorized, listing
from ..kit.settings import SETTINGS, SiteSettings
from ..site.approval.decisions import MAX_REASON, Decision, Drain
from ..site.approval.intake import SHORT_ID
from ..site.approval.signals import wait_until_stopped, wake_daemon
from .job_summary import DRAINED, NO_DAEMON, job_argument
from .known_jobs import JobState, KnownJob
from .session import OwnerSession

_reason_argument = click.argument("words", nargs=-1, metavar="[REASON]")
_OPEN = (JobState.WAITING, JobState.QUEUED, JobState.RUNNING, JobState.INTERRUPTED)


@command
@job_argument
def approve_job(session: OwnerSession, job: str) -> None:
    """Let a job run here, and the same files when they are submitted with other numbers."""
    known = session.jobs.find(job)
    settings = session.settings()
    try:
        session.jobs.require_allowed(known, settings)
    except NotAuthorized as error:
        raise NotAuthorized(f"the site refuses this job, since {error}. Only its {SETTINGS} can change that.") from None
    if (bundle := session.jobs.approvals.bundle(known.order)) is None:
        advice = (
            "The daemon is to fetch them: try again." if known.is_offered else "Have it resumed or submitted again."
        )
        raise JobStateError(f"the job's files are not at this site, so it cannot be approved. {advice}")
    alike = _offered_alike(session, known, settings, JobState.WAITING)
    decision = _decision("approved", known, settings)
    session.decisions_to_write().approve(known.as_reviewed, decision, known.order.name, bundle)
    lines = [f"Approved {_title(known)}."]
    alike = [other for other in alike if session.jobs.state_of(other, settings) is not JobState.WAITING]
    if alike:
        lines.append(f"That also approves what differs only in numbers: {_short_ids([each.id for each in alike])}.")
    if session.jobs.approvals.decisions.is_drained():
        lines.append(DRAINED)
    _announce(session, decision, alike, lines)


@command
@job_argument
@_reason_argument
def reject_job(session: OwnerSession, job: str, words: tuple[str, ...]) -> None:
    """Turn a job down, or withdraw its approval. Its submitter is told the reason."""
    known = session.jobs.find(job)
    settings = session.settings()
    reason = _reason(words)
    alike = _offered_alike(session, known, settings, JobState.WAITING)
    queued = _offered_alike(session, known, settings, JobState.QUEUED)
    decision = _decision("rejected", known, settings, reason)
    decisions = session.decisions_to_write()
    decisions.turn_down(known.as_reviewed, decision)
    for other in alike:
        decisions.turn_down(other.as_reviewed, _decision("rejected", other, settings, reason))
    lines = [f"Rejected {_title(known)}."]
    if alike:
        lines.append(f"That also rejects what differs only in numbers: {_short_ids([each.id for each in alike])}.")
    if queued:
        lines.append(f"Now waiting for approval: {_short_ids([each.id for each in queued])}.")
    running = session.jobs.read(set(session.jobs.running()) - {known.id}, session.output.note)
    if still_running := [other.id for other in running if other.terms(settings) == decision.terms]:
        lines.append(f"Still running under the same approval: {_short_ids(still_running)}. abort_job ends a job.")
    _announce(session, decision, alike, lines, await_stop=known)


@command
@job_argument
@_reason_argument
def abort_job(session: OwnerSession, job: str, words: tuple[str, ...]) -> None:
    """End this site's part in a job. A resume then waits for approval."""
    known = session.jobs.find(job)
    settings = session.settings()
    if (state := session.jobs.state_of(known, settings)) not in _OPEN:
        raise JobStateError(f"job {known.id} is over at this site already: {state}.")
    decision = _decision("aborted", known, settings, _reason(words))
    session.decisions_to_write().turn_down(known.as_reviewed, decision)
    lines = [f"Aborted {_title(known)} at this site."]
    standing = session.jobs.approvals.decisions.on_terms(decision.terms)
    if standing is not None and standing.kind == "approved":
        lines.append(f"A new job like it is still approved. reject_job {known.id[:SHORT_ID]} withdraws that.")
    _announce(session, decision, [], lines, await_stop=known)


@command
@click.option("--wait", is_flag=True, help="Return only when no job runs here.")
def drain(session: OwnerSession, wait: bool) -> None:
    """Take no new jobs, as before an upgrade. Running jobs go on."""
    session.decisions_to_write().set_drain(Drain(time.time(), _user()))
    wake_daemon(session.state)
    while (running := session.jobs.running()) and wait:
        session.output.note(f"Waiting for the end of {_short_ids(running)}.")
        for job in running:
            wait_until_stopped(session.state / "jobs" / job)
    ending = f"Still running: {_short_ids(running)}. drain --wait waits for that." if running else "No job is running."
    session.output.answer({"drained": True, "running": running}, f"{DRAINED} {ending}")


@command
def undrain(session: OwnerSession) -> None:
    """Take new jobs again."""
    session.decisions_to_write().set_drain(None)
    ending = "" if wake_daemon(session.state) else f" {NO_DAEMON}"
    session.output.answer({"drained": False}, f"The site takes new jobs.{ending}")


def _decision(
    kind: Literal["approved", "rejected", "aborted"], job: KnownJob, settings: SiteSettings, reason: str = ""
) -> Decision:
    return Decision(
        kind=kind,
        job=job.id,
        attempt=job.order.attempt,
        terms=job.terms(settings),
        data=settings.data_for(job.order.name),
        time=time.time(),
        user=_user(),
        reason=reason,
    )


def _announce(
    session: OwnerSession,
    decision: Decision,
    alike: list[KnownJob],
    lines: list[str],
    await_stop: KnownJob | None = None,
) -> None:
    """Tell the daemon of a decision that has been stored, and answer. `await_stop` must have stopped by then."""
    has_daemon = wake_daemon(session.state)
    if not has_daemon:
        lines.append(f"{NO_DAEMON} The decision holds when it starts.")
    if await_stop is not None:
        if not has_daemon and await_stop.id in session.jobs.running():
            raise Error("the decision is stored, but the job's daemon cannot be reached from this machine. Restart it.")
        wait_until_stopped(await_stop.directory)
    value = {"job_id": decision.job, "decision": decision.kind, "also": [job.id for job in alike]}
    session.output.answer(value, "\n".join(map(printable, lines)))


def _offered_alike(session: OwnerSession, job: KnownJob, settings: SiteSettings, state: JobState) -> list[KnownJob]:
    """The other jobs with the same terms that have yet to start here, and are in that state."""
    jobs = session.jobs
    others = jobs.read(set(jobs.approvals.waiting.ids(job.order.bundle)) - {job.id}, session.output.note)
    terms = job.terms(settings)
    return [each for each in others if each.terms(settings) == terms and jobs.state_of(each, settings) is state]


def _reason(words: tuple[str, ...]) -> str:
    reason = " ".join(words).encode(errors="replace").decode()  # an argument may be in any encoding
    if len(reason) > MAX_REASON:
        raise ConfigError(f"a reason may have {MAX_REASON:,} characters, and this one has {len(reason):,}.")
    return reason


def _user() -> str:
    """The login name of whoever types, and not that of the daemon's account if they have come through sudo."""
    try:
        name = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = f"user {os.getuid()}"
    return name.encode(errors="replace").decode()


def _title(job: KnownJob) -> str:
    return f"job {job.id} ({job.order.name}) of {job.submitter.name}"


def _short_ids(jobs: list[str]) -> str:
    return listing([job[:SHORT_ID] for job in jobs])
