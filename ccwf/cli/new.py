"""`ccwf new`, which writes a job folder from a template."""

import shlex
from pathlib import Path

import click

from ..errors import ConfigError
from .output import say, verbose

TEMPLATES: dict[str, dict[str, str]] = {
    "numpy": {},
    "sklearn": {"sklearn": "scikit-learn"},
    "pytorch": {"torch": "torch"},
    "lightning": {"lightning": "lightning"},
    "huggingface": {"transformers": "transformers", "peft": "peft", "accelerate": "accelerate"},
    "keras": {"keras": "keras"},
    "jax": {"jax": "jax"},
    "workflow": {},
}
"""The libraries that each template needs, from the name that is imported to the one that is installed."""


@click.command()
@click.argument("folder", metavar="NAME", type=click.Path(path_type=Path))
@click.option(
    "--template", type=click.Choice(list(TEMPLATES)), default="numpy", show_default=True, help="What to start from."
)
@verbose
def new(folder: Path, template: str) -> None:
    """Write a job folder that runs as it is."""
    from importlib.util import find_spec

    _write(folder, template)
    say(f"Wrote {folder}. Its README.md shows how to bring your own data. To run it:")
    if missing := [package for module, package in TEMPLATES[template].items() if find_spec(module) is None]:
        say(f"  pip install {' '.join(missing)}")
    say(f"  ccwf simulate {shlex.quote(str(folder))} -n 4")


def _write(folder: Path, template: str) -> None:
    import json
    from importlib.resources import files
    from importlib.resources.abc import Traversable

    from ..config.names import label_fault

    name = folder.absolute().name
    if fault := label_fault(name):
        raise ConfigError(f"the job's name {name!r} {fault}")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ConfigError(f"{folder} exists already. Choose another name.")
        folder.mkdir(parents=True, exist_ok=True)
        sources: dict[str, Traversable] = {}
        for layer in ("numpy", template):  # the NumPy template supplies any file that the chosen one lacks
            sources |= {source.name: source for source in files("ccwf").joinpath(f"templates/{layer}").iterdir()}
        for source in sources.values():
            if source.name.endswith((".py", ".yaml", ".md")):
                text = source.read_text("utf-8")
                if source.name == "job.yaml":
                    text = text.replace(f"name: {template}", f"name: {json.dumps(name, ensure_ascii=False)}", 1)
                with (folder / source.name).open("x", encoding="utf-8") as file:
                    file.write(text)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}.") from None
