"""The options that choose where simulated sites train."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from ..simulation.backend import Backend

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = (
    click.option("--cpus-per-site", type=float, metavar="X", help="Cores, and so threads, for each site's task."),
    click.option("--gpus-per-site", type=float, metavar="X", help="GPUs for each site's task; a fraction shares one."),
    click.option("--backend-config", metavar="JSON", help="The arguments of ray.init, such as its address."),
)


def backend_options(*backends: str) -> Callable[[F], F]:
    """Add `--backend` and the options for its resources to a command. The first of `backends` is the default."""
    where = f"Where the sites' code runs.  [default: {backends[0]}]"

    def add(command: F) -> F:
        for option in reversed((click.option("--backend", type=click.Choice(backends), help=where), *_OPTIONS)):
            command = option(command)
        return command

    return add


def backend_of(
    backend: Any,
    cpus_per_site: float | None,
    gpus_per_site: float | None,
    backend_config: str | None,
    debug: bool = False,
) -> Backend:
    """Make the backend that those options describe."""
    import json

    from ..simulation.backend import Backend

    try:
        config = json.loads(backend_config or "{}")
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise click.UsageError('--backend-config takes a JSON object, such as {"address": "auto"}, in single quotes.')
    return Backend(backend or "processes", cpus_per_site, gpus_per_site, config, debug)
