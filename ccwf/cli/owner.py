"""`ccwf owner`."""

from pathlib import Path

import click

from .consoles import faults_answered, json_option, lines_option, run_lines_and_exit, wants_prompt
from .output import show, verbose


@click.command()
@click.argument("kit", type=click.Path(path_type=Path))
@lines_option
@json_option
@verbose
def owner(kit: Path, lines: tuple[str, ...], as_json: bool) -> None:
    """Control a site, on its own machine: read and approve jobs, and see what has left. Try -c help."""
    from ..console.output import Output
    from ..owner.commands import COMMANDS
    from ..owner.session import OwnerSession

    output = Output(show, as_json)
    with faults_answered(output):
        session = OwnerSession(kit, output)
    if not wants_prompt(lines):
        run_lines_and_exit(COMMANDS, session, lines)
    from ..console.prompt import run_prompt

    run_prompt(COMMANDS, session, session.kit.identity.name, session.state)
