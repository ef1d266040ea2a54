"""`ccwf server`, `ccwf site` and `ccwf backup`."""

from pathlib import Path
from typing import Any

import click

from .backend import backend_of, backend_options
from .daemon_process import become_daemon
from .output import say, verbose, verbose_given

_kit = click.argument("kit", type=click.Path(path_type=Path))
_log_format = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="How to write the log on stderr. json is one object a line.",
)


@click.command()
@_kit
@click.option("--simulate", type=int, metavar="N", help="Run jobs on simulated sites: N, unless a job says otherwise.")
@click.option("--data", metavar="PATH", help="Each simulated site's ctx.data; {site} is replaced by its name.")
@backend_options("pool", "ray")
@_log_format
@verbose
def server(kit: Path, simulate: int | None, data: str | None, log_format: str, **resources: Any) -> None:
    """Run the server, in the foreground. After SIGTERM or a crash, running jobs go on when it is started again."""
    become_daemon()
    from .logs import daemon_log
    from .serve import serve_server

    if simulate is None and (given := [key for key, value in {"data": data, **resources}.items() if value is not None]):
        raise click.UsageError(f"--{given[0].replace('_', '-')} needs --simulate.")
    backend = None if simulate is None else backend_of(resources.pop("backend") or "pool", **resources)
    with daemon_log(log_format, verbose_given()):
        serve_server(kit, simulate or 0, backend, data)


@click.command()
@_kit
@_log_format
@verbose
def site(kit: Path, log_format: str) -> None:
    """Run a site, in the foreground. It dials the server, and keeps trying."""
    become_daemon()
    from .logs import daemon_log
    from .serve import serve_site

    with daemon_log(log_format, verbose_given()):
        serve_site(kit)


@click.command()
@_kit
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@verbose
def backup(kit: Path, folder: Path) -> None:
    """Copy the kit of a server or site, with all its jobs, to the new folder DIR. The daemon may be running."""
    from ..server.backup import back_up

    is_kit = back_up(kit, folder)
    where = "it in the kit's place" if is_kit else "its folders kit and state in their places"
    say(f"Wrote {folder}, which holds private keys. To restore it, stop the daemon and put {where}.")
