"""`ccwf submit` and `ccwf admin`."""

import sys
from contextlib import closing, suppress
from pathlib import Path

import click

from ..errors import Error
from .consoles import (
    faults_answered,
    interrupt_on_termination,
    json_option,
    lines_option,
    run_lines_and_exit,
    wants_prompt,
)
from .jobs import set_option
from .output import say, show, verbose, verbose_given
from .tracking import tracker_options, warn


@click.command()
@click.argument("job", type=click.Path(path_type=Path))
@click.option("--kit", metavar="KIT", type=click.Path(path_type=Path), required=True, help="An admin's kit.")
@set_option
@click.option("--from", "start_from", metavar="JOB[:best]", help="Start from that job's model.")
@click.option("--follow", is_flag=True, help="Show progress on stderr, and exit with 0 only if the job completes.")
@tracker_options
@verbose
def submit(
    job: Path,
    kit: Path,
    flags: tuple[str, ...],
    start_from: str | None,
    follow: bool,
    tensorboard: str | None,
    mlflow: str | None,
) -> None:
    """Check a job, send it to the server, and print its id."""
    from ..admin import jobs
    from ..admin.commands import job_commands
    from ..admin.commands.session import AdminSession
    from ..admin.commands.watching import watch
    from ..console.output import Output
    from ..integrations.tracking import following, open_trackers

    if not follow and (tensorboard is not None or mlflow is not None):
        raise click.UsageError(
            "--tensorboard and --mlflow need --follow. Later, 'ccwf report' takes them for a download."
        )
    trackers = open_trackers(tensorboard, mlflow)
    interrupt_on_termination()
    with closing(AdminSession(kit, Output(show), plain_progress=verbose_given())) as session:
        job_id = job_commands.submit(session, job, flags, start_from)
        say(job_id)
        with suppress(Error):  # the job is submitted all the same
            info = jobs.find(session.connection, job_id)
            if info.simulated:
                session.output.note(job_commands.SIMULATED)
            if info.waiting_for and not follow:
                session.output.note(f"Job {info.job_name} is queued: it {jobs.waiting(info.waiting_for)}.")
            if not follow:
                job_commands.tell_if_failed(session, info)
        if follow:
            with following(trackers, warn) as track:
                completed = watch(session, job_id, sys.stderr, track)
            if not completed:
                sys.exit(1)


@click.command()
@click.argument("kit", type=click.Path(path_type=Path))
@lines_option
@json_option
@verbose
def admin(kit: Path, lines: tuple[str, ...], as_json: bool) -> None:
    """Operate a federation: at a prompt, from piped lines, or with -c. Try -c help."""
    from ..admin.commands import COMMANDS
    from ..admin.commands.session import AdminSession
    from ..admin.commands.site_commands import greet
    from ..console.output import Output

    output = Output(show, as_json)
    with faults_answered(output):
        session = AdminSession(kit, output, plain_progress=verbose_given())
    with closing(session):
        if not wants_prompt(lines):
            run_lines_and_exit(COMMANDS, session, lines)
        from ..console.prompt import run_prompt

        greet(session)
        run_prompt(COMMANDS, session, session.kit.project, session.kit.directory)
