"""`ccwf submit` and `ccwf admin`."""

import io
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

import click

from ..errors import ConfigError, Error
from .jobs import set_option
from .output import say, show, verbose, verbose_given


@click.command()
@click.argument("job", type=click.Path(path_type=Path))
@click.option("--kit", metavar="KIT", type=click.Path(path_type=Path), required=True, help="An admin's kit.")
@set_option
@click.option("--follow", is_flag=True, help="Show progress on stderr, and exit with 0 only if the job completes.")
@verbose
def submit(job: Path, kit: Path, flags: tuple[str, ...], follow: bool) -> None:
    """Check a job, send it to the server, and print its id."""
    from ..admin import jobs
    from ..admin.commands import job_commands
    from ..admin.commands.session import AdminSession
    from ..admin.commands.watching import watch
    from ..console.output import Output

    _interrupt_on_termination()
    with closing(AdminSession(kit, Output(show), plain_progress=verbose_given())) as session:
        job_id = job_commands.submit(session, job, flags)
        say(job_id)
        with suppress(Error):  # the job is submitted all the same
            if jobs.find(session.connection, job_id).simulated:
                session.output.note(job_commands.SIMULATED)
        if follow and not watch(session, job_id, sys.stderr):
            sys.exit(1)


@click.command()
@click.argument("kit", type=click.Path(path_type=Path))
@click.option("-c", "commands", metavar="COMMAND", multiple=True, help="Run this command and exit. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Answer each command with a line of JSON.")
@verbose
def admin(kit: Path, commands: tuple[str, ...], as_json: bool) -> None:
    """Operate a federation: at a prompt, from piped lines, or with -c. Try -c help."""
    from ..admin.commands import COMMANDS
    from ..admin.commands.session import AdminSession
    from ..admin.commands.site_commands import greet
    from ..console.loop import run_script
    from ..console.output import Output

    output = Output(show, as_json)
    try:
        session = AdminSession(kit, output, plain_progress=verbose_given())
    except ConfigError as error:
        if not as_json:
            raise
        sys.exit(output.failed(error))
    with closing(session):
        if not commands and sys.stdin and sys.stdin.isatty():
            from ..console.prompt import run_prompt

            greet(session)
            run_prompt(COMMANDS, session, session.kit.project, session.kit.directory)
            return
        _interrupt_on_termination()
        if isinstance(sys.stdin, io.TextIOWrapper) and not commands:
            sys.stdin.reconfigure(errors="surrogateescape")  # as for arguments: a path may be in any encoding
        sys.exit(run_script(COMMANDS, session, commands or sys.stdin or ()))


def _interrupt_on_termination() -> None:
    """Treat SIGTERM as Ctrl-C, so that the live display gives the cursor back before the command ends."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
