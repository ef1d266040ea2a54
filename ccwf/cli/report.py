"""The command that writes a result's HTML report, or a page that compares several results."""

from pathlib import Path

import click

from .output import say, verbose
from .tracking import tracker_options

COMPARISON = Path("comparison.html")


@click.command()
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"Write the comparison there, and not to {COMPARISON}.",
)
@tracker_options
@verbose
def report(directories: tuple[Path, ...], output: Path | None, tensorboard: str | None, mlflow: str | None) -> None:
    """Write a run's report, or a page that compares runs.

    Each DIR is a simulation's workspace or a download. For one, this writes DIR/report.html from DIR/result.json.
    For several, or with -o, it writes a page with their curves, their outcomes and the settings that differ.
    """
    from ..integrations.tracking import export, open_trackers
    from ..report.comparison.page import write_comparison
    from ..report.html.page import write_report
    from ..report.result import JobResult

    trackers = open_trackers(tensorboard, mlflow)
    runs = list(directories)
    if len(directories) == 1 and output is None:
        say(str(write_report(JobResult.load(directories[0]), directories[0])))
    else:
        page = output or COMPARISON
        runs = [each for each in directories if each.absolute() != page.absolute()]  # `runs/*` may match the page
        say(str(write_comparison(runs or directories, page)))
    for directory in runs if trackers else ():
        export(JobResult.load(directory), trackers)
