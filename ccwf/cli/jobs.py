"""The commands that take a job folder."""

import gc
import sys
from pathlib import Path
from typing import Any

import click

from ..errors import escaped
from .backend import backend_of, backend_options
from .output import say, verbose, verbose_given
from .tracking import tracker_options

_job = click.argument("job", type=click.Path(path_type=Path))
_sites = click.option("--sites", metavar="A,B", help="The sites' names, separated by commas.")
set_option = click.option(
    "--set",
    "flags",
    metavar="K=V",
    multiple=True,
    help="Change a param, job.seed, job.sites, job.stateless, job.wait_for_sites, job.secure or WORKFLOW.ARGUMENT. "
    "May be repeated.",
)


@click.command()
@_job
@_sites
@set_option
@verbose
def check(job: Path, sites: str | None, flags: tuple[str, ...]) -> None:
    """List every fault of a job folder that shows without running it, and which files travel."""
    gc.disable()  # the command is brief and mostly imports, in which collecting garbage takes time and frees nothing
    click.get_current_context().call_on_close(gc.enable)
    from ..job.files.shipping import check_and_pack
    from ..job.integration import integration_of
    from ..job.overrides import parse_flags
    from ..job.spec import choose_sites
    from ..workflow.privacy import cost_in_words, total_cost

    overrides = parse_flags(flags)
    spec, shipment = check_and_pack(job, overrides, sites)
    for note in (*spec.notes, *shipment.refusals()):
        say(f"note: {note}", sys.stderr)
    say(f"{spec.name}: no faults found in {', '.join(workflow.name for workflow in spec.workflows)}")
    if spec.secure:
        say("it is secure: the sites' updates, examples and metrics are summed under masks")
    if spec.privacy:
        say(f"it is private: it costs each site {cost_in_words(total_cost(spec.privacy))}")
    known = choose_sites(spec, sites) if sites is not None or isinstance(spec.sites, tuple) else None
    for caution in integration_of(spec.layout).cautions(overrides, known):
        say(escaped(caution))
    for line in shipment.contents(whole=verbose_given()):
        say(line)
    say(f"bundle {shipment.bundle.digest}")


@click.command()
@_job
@click.option("-n", "count", type=int, metavar="N", help="Run on the sites site-1 to site-N.")
@_sites
@click.option("-w", "--workspace", metavar="DIR", help="Where results go.  [default: runs/<job name>]")
@click.option("--data", metavar="PATH", help="Each site's ctx.data; {site} is replaced by its name.")
@set_option
@click.option("--from", "start_from", metavar="DIR[:best]", help="Start from the model of the result in DIR.")
@click.option("--policy", metavar="FILE", help="Give the sites this settings.yaml's rules; show what they send.")
@click.option("--relay", is_flag=True, help="Send models through the server's relay, not over direct lanes.")
@click.option("--resume", is_flag=True, help="Go on with the workspace's run. --set can give it more rounds.")
@click.option("--debug", is_flag=True, help="Run the job's functions in this process, where breakpoint() works.")
@tracker_options
@backend_options("processes", "pool", "ray")
@verbose
def simulate(
    job: Path,
    count: int | None,
    sites: str | None,
    workspace: str | None,
    data: str | None,
    flags: tuple[str, ...],
    start_from: str | None,
    policy: str | None,
    relay: bool,
    resume: bool,
    debug: bool,
    tensorboard: str | None,
    mlflow: str | None,
    **resources: Any,
) -> None:
    """Run a job on this machine: with a process for each site, or for many sites with a pool of workers."""
    from ..integrations.tracking import open_trackers
    from ..job.overrides import parse_flags
    from ..simulation.simulate import Simulation
    from .simulating import run_and_show

    if count is not None and sites is not None:
        raise click.UsageError("give either -n or --sites, not both.")
    wanted = count if sites is None else sites
    backend = backend_of(**resources, debug=debug)
    overrides = parse_flags(flags)
    simulation = Simulation.prepare(job, wanted, workspace, data, overrides, relay, resume, backend, policy, start_from)
    run_and_show(simulation, open_trackers(tensorboard, mlflow))


@click.command()
@click.argument("workspace", metavar="DIR", type=click.Path(path_type=Path))
@verbose
def stop(workspace: Path) -> None:
    """End a running simulation's training at its next commit. DIR is its workspace."""
    from ..simulation.stopping import stop_simulation

    stop_simulation(workspace)
    say(f"The simulation in {workspace} ends its training at the next commit.")
