"""The command that writes a result's HTML report."""

from pathlib import Path

import click

from .output import say, verbose


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@verbose
def report(directory: Path) -> None:
    """Write DIR/report.html from DIR/result.json."""
    from ..report.html.page import write_report
    from ..report.result import JobResult

    say(str(write_report(JobResult.load(directory), directory)))
