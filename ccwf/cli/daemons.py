"""`ccwf server` and `ccwf site`."""

from pathlib import Path

import click

from .output import log_to_stderr, verbose

_kit = click.argument("kit", type=click.Path(path_type=Path))


@click.command()
@_kit
@verbose
def server(kit: Path) -> None:
    """Run the server, in the foreground. After SIGTERM or a crash, running jobs go on when it is started again."""
    from .serve import serve_server

    log_to_stderr()
    serve_server(kit)


@click.command()
@_kit
@verbose
def site(kit: Path) -> None:
    """Run a site, in the foreground. It dials the server, and keeps trying."""
    from .serve import serve_site

    log_to_stderr()
    serve_site(kit)
