"""The commands that show what has happened: logs, errors and the audit trail."""

from collections.abc import Sequence
from typing import Any

import click

from ...console.commands import command
from ...console.text import printable
from ...protocol.events import Warned
from ...report.recorder import document_of
from ...report.terminal.summary import warning_lines
from ...trust.credentials import SERVER
from .. import jobs
from . import render
from .parameters import ask_machines, job_argument, machines_argument, optional_job_argument
from .session import AdminSession

_BAD_LEVELS = ("warning", "error", "critical")


@command
@job_argument
@machines_argument
def get_job_log(session: AdminSession, job: str, machines: tuple[str, ...]) -> None:
    """Show the end of a job's log, by default the server's."""
    logs, unavailable = _logs(session, session.admin.get_job_meta(job), machines or (SERVER,))
    session.output.answer({"logs": logs, "unavailable": unavailable}, render.logs(logs) or "Nothing is logged.")


@command
@optional_job_argument
@machines_argument
def show_errors(session: AdminSession, job: str | None, machines: tuple[str, ...]) -> None:
    """Show a job's failure, warnings and logged errors, or list failed jobs."""
    if job is None:
        failed = [meta for meta in session.admin.list_jobs(detailed=True, limit=100) if meta["error"]]
        session.output.answer(failed, render.job_list(failed) if failed else "None of the newest 100 jobs has failed.")
        return
    meta = session.admin.get_job_meta(job)
    whole_logs, unavailable = _logs(session, meta, machines or ("all",))
    logs = {name: [entry for entry in log if entry.get("level") in _BAD_LEVELS] for name, log in whole_logs.items()}
    events = jobs.events_so_far(session.connection, meta["job_id"])
    warnings = document_of(event for event in events if isinstance(event, Warned))["warnings"]
    lines = [
        printable(f"Job {meta['job_id']} {render.why(meta)}") if meta["error"] else "",
        *(f"warning: {line}" for line in warning_lines(warnings)),
        render.logs(logs),
    ]
    value = {
        "job_id": meta["job_id"],
        "failure": meta["error"],
        "warnings": warnings,
        "logs": logs,
        "unavailable": unavailable,
    }
    session.output.answer(value, "\n".join(filter(None, lines)) or "No errors.")


@command
@click.option("-m", "limit", metavar="MAX", type=click.IntRange(0, 10_000), default=100, help="[default: 100]")
def show_audit(session: AdminSession, limit: int) -> None:
    """Show the newest entries of the server's audit trail."""
    entries = session.admin.get_audit_trail(limit)
    session.output.answer(entries, render.audit(entries))


def _logs(
    session: AdminSession, job: render.Facts, machines: Sequence[str]
) -> tuple[dict[str, list[dict[str, Any]]], dict[str, str]]:
    """The entries of the job's log at each machine, and why some machines gave none."""

    def entries_at(machine: str) -> list[dict[str, Any]]:
        return render.log_entries(session.admin.get_job_logs(job["job_id"], machine))

    return ask_machines(session, machines, job["sites"], entries_at)
