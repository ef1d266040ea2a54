"""The commands that make kits."""

from pathlib import Path

import click

from .output import say, verbose

_folder = click.Path(path_type=Path, file_okay=False)


@click.command()
@click.argument("project", metavar="PROJECT.yml", type=click.Path(path_type=Path))
@click.option("-o", "--out", metavar="DIR", type=_folder, required=True, help="Where the kits and ca/ go.")
@click.option("--renew", is_flag=True, help="Issue every certificate again, for the same keys.")
@click.option("--replace", metavar="NAME", multiple=True, help="Give a lost or stolen kit new keys. May be repeated.")
@verbose
def provision(project: Path, out: Path, renew: bool, replace: tuple[str, ...]) -> None:
    """Write a kit for each participant of a project. Safe to run again."""
    from ..kit.provision import provision

    for line in provision(project, out, renew, replace):
        say(line)


@click.command()
@click.argument("name")
@click.option("-o", "--out", metavar="DIR", type=_folder, required=True, help="The folder that will be your kit.")
@verbose
def keygen(name: str, out: Path) -> None:
    """Make a participant's own keys and a signing request, so that the keys never travel."""
    from ..kit.keys import keygen

    for line in keygen(name, out):
        say(line)
