"""`ccwf submit` and `ccwf admin`."""

import io
import signal
import sys
from contextlib import closing
from pathlib import Path

import click

from ..errors import ConfigError
from .jobs import set_option
from .output import say, show, verbose


@click.command()
@click.argument("job", type=click.Path(path_type=Path))
@click.option("--kit", metavar="KIT", type=click.Path(path_type=Path), required=True, help="An admin's kit.")
@set_option
@click.option("--follow", is_flag=True, help="Show progress on stderr, and exit with 0 only if the job completes.")
@verbose
def submit(job: Path, kit: Path, flags: tuple[str, ...], follow: bool) -> None:
    """Check a job, send it to the server, and print its id."""
    from ..admin.console_session import ConsoleSession
    from .logs import is_verbose

    _interrupt_on_termination()
    with closing(ConsoleSession(kit, show, as_json=False, plain=is_verbose())) as session:
        say(job_id := session.submit(job, flags))
        session.note_if_simulated(job_id)
        if follow and not session.watch(job_id, sys.stderr):
            sys.exit(1)


@click.command()
@click.argument("kit", type=click.Path(path_type=Path))
@click.option("-c", "commands", metavar="COMMAND", multiple=True, help="Run this command and exit. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Answer each command with a line of JSON.")
@verbose
def admin(kit: Path, commands: tuple[str, ...], as_json: bool) -> None:
    """Operate a federation: at a prompt, from piped lines, or with -c. Try -c help."""
    import json

    from ..admin.console import failure, run_script
    from ..admin.console_session import ConsoleSession
    from .logs import is_verbose

    try:
        session = ConsoleSession(kit, show, as_json, plain=is_verbose())
    except ConfigError as error:
        if not as_json:
            raise
        show(json.dumps(failure("ConfigError", str(error), 2)))
        sys.exit(2)
    with closing(session):
        if not commands and sys.stdin and sys.stdin.isatty():
            from ..admin.prompt import run_prompt

            run_prompt(session)
            return
        _interrupt_on_termination()
        if isinstance(sys.stdin, io.TextIOWrapper) and not commands:
            sys.stdin.reconfigure(errors="surrogateescape")  # as for arguments: a path may be in any encoding
        sys.exit(run_script(session, commands or sys.stdin or ()))


def _interrupt_on_termination() -> None:
    """So that the live display gives the cursor back."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
