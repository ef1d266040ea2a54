"""The owner's command that shows the site's record of what has left it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import CompletionItem
from msgspec import structs

from ..console.commands import command
from ..errors import Error, JobNotFound
from ..gate.record import NO_JOB, SENT, SentEntry, read_entries, recorded_jobs
from ..gate.totals import SentTotals
from ..report.terminal.sent import entry_line, job_overview, jobs_overview
from ..report.text import counted
from ..site.job_records import FIRST_RELEASE, SiteJobRecords
from .session import OwnerSession

_RESTORE = "Restore it from a backup."


def _recorded_ids(context: click.Context, *_: object) -> list[CompletionItem]:
    with suppress(Error):  # which the command will report
        return [CompletionItem(job) for job in recorded_jobs(context.obj.state / SENT)]
    return []


@command
@click.argument("job", required=False, shell_complete=_recorded_ids)
@click.option("--all", "whole", is_flag=True, help="List every entry, in place of the sums.")
def show_sent(session: OwnerSession, job: str | None, whole: bool) -> None:
    """Show what has left this site: when, to whom, what kind, how many bytes, and the values of metrics."""
    output = session.output
    known = recorded_jobs(session.state / SENT)
    for lost in _lost_records(session.state):
        if job is None or lost.startswith(job.lower()):
            output.note(f"warning: {SENT}/{lost}.jsonl is empty or missing, although that job ran here. {_RESTORE}")
    jobs = known if job is None else [_the_one(job, known)]
    if not jobs:
        output.answer([], "Nothing has left this site, as far as its record goes.")
    elif output.as_json:
        output.answer([_as_json(each, entry) for each in jobs for entry in _entries(session, each)])
    elif whole:
        for each in jobs:
            for entry in _entries(session, each):
                output.answer(None, entry_line(entry) if job else f"{each[:8]:8}  {entry_line(entry)}")
    elif job is not None:
        output.answer(None, job_overview(SentTotals.of(_entries(session, jobs[0]))))
    else:
        rows = [(each, _name_of(session, each), SentTotals.of(_entries(session, each))) for each in jobs]
        rows.sort(key=lambda row: row[2].last)
        output.answer(None, f"{jobs_overview(rows)}\n\nshow_sent JOB shows the kinds and the metrics.")


def _lost_records(state: Path) -> Iterator[str]:
    """The jobs that have finished here and have no entry. Release 0.1.0 kept no record."""
    records = SiteJobRecords((state / "jobs").joinpath)
    for job in records.ids_in(state):
        path = state / SENT / f"{job}.jsonl"
        with suppress(Error, OSError):  # which other commands name
            if not (path.exists() and path.stat().st_size):
                record = records.require(job)
                if record.finished and record.release != FIRST_RELEASE:
                    yield job


def _the_one(prefix: str, known: list[str]) -> str:
    """The record is searched, and not the site's jobs, since it outlives them."""
    matches = [job for job in known if job.startswith(prefix.lower())]
    if len(matches) != 1:
        how_many = "more than one job" if matches else "no job"
        raise JobNotFound(f"the record has {how_many} whose id begins with {prefix!r}. show_sent lists them.")
    return matches[0]


def _entries(session: OwnerSession, job: str) -> Iterator[SentEntry]:
    damaged = 0
    for entry in read_entries(session.state / SENT, job):
        if entry is None:
            damaged += 1
        else:
            yield entry
    if damaged:
        session.output.note(
            f"note: {SENT}/{job}.jsonl is damaged in {counted(damaged, 'line')}, as it is after a crash or a full disk."
        )


def _as_json(job: str, entry: SentEntry) -> dict[str, object]:
    """An entry with all its keys, also those that the file leaves out."""
    fields = structs.asdict(entry) | {"scores": [structs.asdict(score) for score in entry.scores]}
    del fields["format"]
    return {"job": None if job == NO_JOB else job} | fields


def _name_of(session: OwnerSession, job: str) -> str:
    if job == NO_JOB:
        return "(no job)"
    with suppress(Error):
        return SiteJobRecords(lambda job: session.state / "jobs" / job).order_of(job).name
    return "-"
