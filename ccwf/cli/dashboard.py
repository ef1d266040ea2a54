"""`ccwf dashboard`."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from .output import say, verbose


@click.command()
@click.argument("place", metavar="KIT_OR_DIR", type=click.Path(path_type=Path))
@click.option("--port", metavar="P", type=click.IntRange(0, 65535), default=0, help="[default: any free port]")
@verbose
def dashboard(place: Path, port: int) -> None:
    """Watch sites and jobs in a browser on this machine.

    KIT_OR_DIR is an admin's kit, a simulation's workspace, or a folder of workspaces. The pages change nothing.
    """
    from ..dashboard.app import serve

    def announce(address: str) -> None:
        say(address)
        say("Open that address in a browser. Keep it to yourself, since it holds the token. Ctrl-C stops.", sys.stderr)

    with suppress(KeyboardInterrupt):
        serve(place, port, announce)
