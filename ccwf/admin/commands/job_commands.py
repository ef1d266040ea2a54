"""The commands that submit, list, end and download jobs."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ...console.commands import command, folders
from ...console.text import printable
from ...errors import Error, listing
from ...job.overrides import parse_flags
from ...protocol.events import Status
from ...protocol.requests import JobInfo
from ...report.paths import FILE_NAME, REPORT_NAME, TABLES
from ...report.recorded_result import model_files, output_folders
from ...report.terminal.summary import is_simulated
from ...report.text import counted
from ...storage.site_files import FILES
from .. import jobs
from ..arguments import as_path
from ..clone import clone
from ..download import Downloaded, download
from ..submit import PreparedJob, resume
from . import render
from .parameters import job_argument, job_ids, jobs_argument, optional_job_argument, set_option
from .session import AdminSession
from .watching import watch

SIMULATED = "The job's sites are simulated by the server. No real site takes part."


def submit(session: AdminSession, folder: str | Path, flags: Sequence[str], start_from: str | None) -> str:
    """Submit a job folder with the overrides in `flags`, show its notes and warnings, and return the job's id."""
    job = PreparedJob.prepare(as_path("JOB", folder), parse_flags(flags))
    say = session.output.note
    for note in job.spec.notes:
        say(f"note: {note}")
    return job.submit(session.connection, lambda message: say(f"warning: {message}"), start_from, tell=say)


@command
@click.argument("folder", shell_complete=folders)
@set_option
@click.option("--from", "start_from", metavar="JOB[:best]", shell_complete=job_ids, help="Start from that job's model.")
def submit_job(session: AdminSession, folder: str, flags: tuple[str, ...], start_from: str | None) -> None:
    """Check, sign and upload a job folder."""
    _tell_of_queued(session, submit(session, folder, flags, start_from), "Submitted")


@command
@optional_job_argument
@click.option("-n", "name", metavar="NAME", help="Only jobs whose name begins with NAME.")
@click.option(
    "-s", "--status", "statuses", metavar="STATUS", multiple=True, help="Only jobs that are running, failed, and so on."
)
@click.option("-d", "detailed", is_flag=True, help="Show all that is known of each.")
@click.option("-r", "reverse", is_flag=True, help="Newest first.")
@click.option("-m", "limit", metavar="MAX", type=click.IntRange(0), help="Only the newest MAX.")
def list_jobs(
    session: AdminSession,
    job: str | None,
    name: str | None,
    statuses: tuple[str, ...],
    detailed: bool,
    reverse: bool,
    limit: int,
) -> None:
    """List jobs, with what they wait for or why they failed."""
    found = session.admin.list_jobs(
        detailed=True, limit=limit, id_prefix=job, name_prefix=name, reverse=reverse, status=statuses or None
    )
    text = "\n\n".join(map(render.job_details, found)) if detailed else render.job_list(found)
    session.output.answer(found, text if found else "No jobs.")


@command
@job_argument
def get_job_meta(session: AdminSession, job: str) -> None:
    """Show all that is known of a job."""
    meta = session.admin.get_job_meta(job)
    session.output.answer(meta, render.job_details(meta))


@command
@job_argument
def watch_job(session: AdminSession, job: str) -> int:
    """Show a job's progress to its end. Ctrl-C leaves it running."""
    return 0 if watch(session, job, sys.stdout) else 1


@command
@job_argument
def abort_job(session: AdminSession, job: str) -> None:
    """End a queued or running job. It can be resumed."""
    job = jobs.find(session.connection, job).job_id
    session.admin.abort_job(job)
    meta = session.admin.get_job_meta(job)
    value = {"job_id": job, "status": meta["status"]} | _if_simulated(meta["simulated"])
    session.output.answer(value, f"Job {job} is {render.status(meta)}.")


@command
@job_argument
def stop_job(session: AdminSession, job: str) -> None:
    """End the training at its next commit. The job then completes."""
    job = jobs.find(session.connection, job).job_id
    session.admin.stop_job(job)
    session.output.answer({"job_id": job}, f"Job {job} ends its training at the next commit. watch_job follows it.")


@command
@job_argument
@click.option(
    "--set",
    "flags",
    metavar="K=V",
    multiple=True,
    help="Change job.wait_for_sites, or a workflow's num_rounds, patience, min_clients or timeouts.",
)
def resume_job(session: AdminSession, job: str, flags: tuple[str, ...]) -> None:
    """Go on with a job that has ended, from its last commit."""
    _tell_of_queued(session, resume(session.connection, job, parse_flags(flags)), "Resumed")


@command
@job_argument
@set_option
def clone_job(session: AdminSession, job: str, flags: tuple[str, ...]) -> None:
    """Submit a job's code and settings again, as a new job."""
    new_job = clone(session.connection, job, parse_flags(flags), lambda note: session.output.note(f"note: {note}"))
    _tell_of_queued(session, new_job, "Submitted")


@command
@jobs_argument
def delete_job(session: AdminSession, job_ids: tuple[str, ...]) -> None:
    """Remove finished jobs and their checkpoints. Sites keep the models and files."""
    found = jobs.to_delete(session.connection, job_ids)
    named = ", ".join(f"{info.job_id} ({info.job_name})" for info in found)
    session.output.confirm(f"Delete {'job' if len(found) == 1 else f'the {len(found)} jobs'} {named}?")
    jobs.delete_all(session.connection, found)
    ids = [info.job_id for info in found]
    value = {"job_id": ids[0]} if len(job_ids) == 1 else {"job_ids": ids}
    session.output.answer(value, "\n".join(f"Deleted job {job}." for job in ids))


@command
@job_argument
@click.argument("folder", metavar="[DIR]", required=False, shell_complete=folders)
@click.option("--files", "with_files", is_flag=True, help="Also fetch the files that the job wrote with ctx.output.")
def download_job(session: AdminSession, job: str, folder: str | None, with_files: bool) -> int:
    """Fetch a job's result, latest models and outputs, and code. DIR defaults to its id."""
    directory = None if folder is None else as_path("DIR", folder)
    downloaded = download(session.connection, job, directory, with_files=with_files)
    result = downloaded.result
    missing = downloaded.missing
    fetched = [which for which in result.models if all(gap.which != which for gap in missing)]
    models = {which: str(paths[0]) for which in fetched if (paths := model_files(result, which))}
    path = f"{result.directory}/{FILE_NAME}"
    lines = [SIMULATED] if is_simulated(result) else []
    lines.append(f"Result: {path}")
    if (report := Path(path).with_name(REPORT_NAME)).exists():
        lines.append(f"Report: {report}")
    if (tables := report.with_name(TABLES)).is_dir():
        lines.append(f"Tables: {tables}")
    lines += (f"{which.title()} model: {file}" for which, file in models.items())
    outputs = {workflow: str(folder) for workflow, folder in output_folders(result).items()}
    lines += (f"Output of {workflow}: {folder}" for workflow, folder in outputs.items())
    if downloaded.code:
        lines.append(f"Code: {downloaded.code}")
    if with_files:
        lines.append(_files_line(downloaded))
    if patterns := _kept_at_sites(models.values()):
        lines.append(f"These hold only the shared tensors: weights.local keeps {listing(patterns)} at each site.")
    with_output = {workflow["name"]: workflow["output"] for workflow in result.workflows if "output" in workflow}
    if result.status != Status.COMPLETED and (models or outputs):
        rounds = [f"the {which} model is of round {result.models[which]['round']}" for which in models]
        rounds += (f"the output of {name} is of round {with_output[name]['round']}" for name in outputs)
        lines.append(f"The job is {result.status}: {' and '.join(rounds)}.")
    if not any(result.models.values()) and not with_output and not downloaded.forgotten:
        why = "no site was told to keep one" if result.status == Status.COMPLETED else f"it is {result.status}"
        lines.append(f"The job has no model: {why}.")
    value: dict[str, Any] = {"job_id": result.job_id, "status": result.status, "result": path, "models": models}
    value |= {"outputs": outputs} if with_output else {}
    value["code"] = downloaded.code and str(downloaded.code)
    if with_files:
        value["files"] = {each.site: sorted(map(str, each.here)) for each in downloaded.site_files}
        value["missing_files"] = {each.site: note for each in downloaded.site_files if (note := each.note())}
    value |= _if_simulated(is_simulated(result))
    session.output.answer(
        value | {"missing": {gap.which: str(gap) for gap in missing}}, "\n".join(map(printable, lines))
    )
    for note in downloaded.notes():
        session.output.note(note)
    return 1 if downloaded.has_failed else 0


def _files_line(downloaded: Downloaded) -> str:
    if counts := [len(each.here) for each in downloaded.site_files if each.here]:
        return f"Files: {downloaded.result.directory}/{FILES} ({sum(counts):,} from {counted(len(counts), 'site')})"
    return "Files: none came." if any(each.note() for each in downloaded.site_files) else "Files: the job wrote none."


def _tell_of_queued(session: AdminSession, job: str, verb: str) -> None:
    """Answer with the id of a job that has just been queued, and with what the job waits for."""
    try:
        info = jobs.find(session.connection, job)
    except Error:  # the id must reach the user all the same
        session.output.answer({"job_id": job, "waiting_for": {}}, f"{verb} job {job}")
        return
    text = f"{verb} job {job}{' on simulated sites' if info.simulated else ''}"
    text += f"; it {jobs.waiting(info.waiting_for)}." if info.waiting_for else ""
    session.output.answer(
        {"job_id": job, "waiting_for": info.waiting_for} | _if_simulated(info.simulated), printable(text)
    )
    tell_if_failed(session, info)


def tell_if_failed(session: AdminSession, info: JobInfo) -> None:
    """A site's policy may refuse a job before its submission has returned."""
    if info.status.finished and info.error:
        session.output.note(printable(f"Job {info.job_name} {render.why(jobs.meta(info))}"))


def _if_simulated(simulated: bool) -> dict[str, Any]:
    """What an answer in JSON has in addition if its job is simulated."""
    return {"simulated": True} if simulated else {}


def _kept_at_sites(files: Iterable[str]) -> list[str]:
    """The quoted patterns of the tensors that these downloaded models lack."""
    from ...tensors.model_files import patterns_lacked_by  # late, since it imports NumPy

    with suppress(Error):  # whoever reads such a file is told what is wrong with it
        return list(dict.fromkeys(repr(pattern) for file in files for pattern in patterns_lacked_by(Path(file))))
    return []
