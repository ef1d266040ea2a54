"""The command `list_jobs`, and the few facts about a job that every command shows."""

import time
from typing import Any

import click
from click.shell_completion import CompletionItem

from ..console.commands import command
from ..console.tables import table
from ..site.approval.intake import SHORT_ID
from ..site.approval.signals import wake_daemon
from .known_jobs import JobState, KnownJob
from .session import OwnerSession

DRAINED = "The site is drained: it takes no new job until undrain."
NO_DAEMON = "The site's daemon is not running."


def _job_ids(context: click.Context, parameter: click.Parameter, beginning: str) -> list[CompletionItem]:
    session: OwnerSession = context.obj
    ids = [job for job in session.jobs.ids() if job.startswith(beginning)]
    newest = session.jobs.read(ids, lambda complaint: None)[::-1][:50]
    return [CompletionItem(job.id, help=f"{job.order.name} of {job.submitter.name}") for job in newest]


job_argument = click.argument("job", shell_complete=_job_ids)


@command
def list_jobs(session: OwnerSession) -> None:
    """List the jobs that wait for this site, run here, or have."""
    settings = session.settings()
    has_daemon = wake_daemon(session.state)  # so that it goes by the same settings as this list
    jobs = session.jobs.read(session.jobs.ids(), session.output.note)
    found = [(job, session.jobs.state_of(job, settings)) for job in jobs]
    rows = [
        (job.id[:SHORT_ID], job.order.name, job.submitter.name, when(job.time), outcome_in_words(job, state))
        for job, state in found
    ]
    lines = [table(["job", "name", "submitter", "received", "status"], rows) if rows else "No jobs."]
    if any(state is JobState.WAITING for _, state in found):
        lines.append("Read a job with show_job JOB. Then approve_job JOB, or reject_job JOB REASON.")
    if session.jobs.approvals.decisions.is_drained():
        lines.append(DRAINED)
    if not has_daemon:
        lines.append(f"{NO_DAEMON} New jobs come only while it is.")
    session.output.answer([job_facts(job, state) for job, state in found], "\n\n".join(lines))


def job_facts(job: KnownJob, state: JobState) -> dict[str, Any]:
    """The job as plain values, for `--json`."""
    return {
        "job_id": job.id,
        "job_name": job.order.name,
        "status": state,
        "outcome": _outcome(job, state),
        "submitter": job.submitter.name,
        "submitter_org": job.submitter.org,
        "receive_time": job.time,
        "sites": job.order.sites,
        "bundle": job.order.bundle,
        "attempt": job.order.attempt,
    }


def outcome_in_words(job: KnownJob, state: JobState) -> str:
    outcome = _outcome(job, state)
    return state if outcome is None else f"{state}: {outcome.rpartition(':')[2].lower().replace('_', ' ')}"


def when(timestamp: float) -> str:
    """A time in UTC, as logs and reports give it."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(timestamp))


def _outcome(job: KnownJob, state: JobState) -> str | None:
    """The status with which the job has ended, if the server has told this site."""
    return job.record.outcome if job.record and state is JobState.FINISHED else None
