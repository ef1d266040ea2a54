"""The commands that take a job folder."""

import signal
import sys
from pathlib import Path
from typing import Any

import click

from .backend import backend_of, backend_options
from .output import say, show, verbose

_job = click.argument("job", type=click.Path(path_type=Path))
_sites = click.option("--sites", metavar="A,B", help="The sites' names, separated by commas.")
set_option = click.option(
    "--set",
    "flags",
    metavar="K=V",
    multiple=True,
    help="Change a param, job.seed, job.sites or WORKFLOW.ARGUMENT. May be repeated.",
)


@click.command()
@_job
@_sites
@set_option
@verbose
def check(job: Path, sites: str | None, flags: tuple[str, ...]) -> None:
    """List every fault of a job folder that shows without running it."""
    from ..job.bundle import make_bundle
    from ..job.load import load_job
    from ..job.overrides import parse_flags

    spec = load_job(job, parse_flags(flags), sites)
    digest = make_bundle(spec.folder).digest
    for note in spec.notes:
        say(f"note: {note}", sys.stderr)
    say(f"{spec.name}: no faults found in {', '.join(workflow.name for workflow in spec.workflows)}")
    say(f"bundle {digest}")


@click.command()
@_job
@click.option("-n", "count", type=int, metavar="N", help="Run on the sites site-1 to site-N.")
@_sites
@click.option("-w", "--workspace", metavar="DIR", help="Where results go.  [default: runs/<job name>]")
@click.option("--data", metavar="PATH", help="Each site's ctx.data; {site} is replaced by its name.")
@set_option
@click.option("--relay", is_flag=True, help="Send models through the server's relay, not over direct lanes.")
@click.option("--resume", is_flag=True, help="Go on with the workspace's failed or interrupted run.")
@backend_options("processes", "pool", "ray")
@verbose
def simulate(
    job: Path,
    count: int | None,
    sites: str | None,
    workspace: str | None,
    data: str | None,
    flags: tuple[str, ...],
    relay: bool,
    resume: bool,
    **resources: Any,
) -> None:
    """Run a job on this machine: with a process for each site, or for many sites with a pool of workers."""
    from ..job.overrides import parse_flags
    from ..process.environment import keep_free_memory
    from ..report.progress import show_progress
    from ..report.summary import failure_line, summary
    from ..simulation.run import Simulation
    from .logs import is_verbose

    if count is not None and sites is not None:
        raise click.UsageError("give either -n or --sites, not both.")
    wanted, backend = count if sites is None else sites, backend_of(**resources)
    simulation = Simulation.prepare(job, wanted, workspace, data, parse_flags(flags), relay, backend)
    for note in simulation.spec.notes:
        say(f"note: {note}", sys.stderr)
    keep_free_memory()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # and so not under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        with show_progress(sys.stdout, plain=is_verbose()) as watch:
            result = simulation.run(watch, resume)
    except KeyboardInterrupt:
        say(f"Interrupted. The job in {simulation.workspace} was aborted; add --resume to go on with it.", sys.stderr)
        raise
    show(f"\n{summary(result)}")
    if result.error is not None:
        show(failure_line(result), sys.stderr)
        sys.exit(1)
