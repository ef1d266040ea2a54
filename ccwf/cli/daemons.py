"""`ccwf server`, `ccwf site` and `ccwf backup`."""

from pathlib import Path
from typing import Any

import click

from .backend import backend_of, backend_options
from .output import say, verbose

_kit = click.argument("kit", type=click.Path(path_type=Path))


@click.command()
@_kit
@click.option("--simulate", type=int, metavar="N", help="Run jobs on simulated sites: N, unless a job says otherwise.")
@click.option("--data", metavar="PATH", help="Each simulated site's ctx.data; {site} is replaced by its name.")
@backend_options("pool", "ray")
@verbose
def server(kit: Path, simulate: int | None, data: str | None, **resources: Any) -> None:
    """Run the server, in the foreground. After SIGTERM or a crash, running jobs go on when it is started again."""
    from .logs import log_to_stderr
    from .serve import serve_server

    if simulate is None and (given := [key for key, value in {"data": data, **resources}.items() if value is not None]):
        raise click.UsageError(f"--{given[0].replace('_', '-')} needs --simulate.")
    log_to_stderr()
    if simulate is None:
        serve_server(kit)
    else:
        serve_server(kit, simulate, backend_of(resources.pop("backend") or "pool", **resources), data)


@click.command()
@_kit
@verbose
def site(kit: Path) -> None:
    """Run a site, in the foreground. It dials the server, and keeps trying."""
    from .logs import log_to_stderr
    from .serve import serve_site

    log_to_stderr()
    serve_site(kit)


@click.command()
@_kit
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@verbose
def backup(kit: Path, folder: Path) -> None:
    """Copy the kit of a server or site, with all its jobs, to the new folder DIR. The daemon may be running."""
    from ..server.backup import back_up

    back_up(kit, folder)
    say(f"Wrote {folder}, which holds private keys. To restore it, stop the daemon and put it in the kit's place.")
