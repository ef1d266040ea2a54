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
    "study": {},
}
"""The libraries that each template needs, from the name that is imported to the one that is installed."""
_INVENTED_SITES = 4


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
    data = ["--data", str(folder / "invented" / "{site}.csv")] if template == "study" else []
    say(f"  {shlex.join(['ccwf', 'simulate', str(folder), '-n', str(_INVENTED_SITES), *data])}")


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
        # The NumPy template supplies any file that the chosen one lacks, but a study has no code.
        for layer in (template,) if template == "study" else ("numpy", template):
            sources |= {source.name: source for source in files("ccwf").joinpath(f"templates/{layer}").iterdir()}
        for source in sources.values():
            if source.name.endswith((".py", ".yaml", ".md")):
                text = source.read_text("utf-8")
                if source.name == "job.yaml":
                    text = text.replace(f"name: {template}", f"name: {json.dumps(name, ensure_ascii=False)}", 1)
                with (folder / source.name).open("x", encoding="utf-8") as file:
                    file.write(text)
        if template == "study":
            _invent_tables(folder)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}.") from None


def _invent_tables(folder: Path) -> None:
    """Write a table of patients for each site. Other templates invent rows in their code, and a study has none."""
    import math
    import random

    (folder / ".ccwfignore").write_text("/invented/\n", "utf-8")
    (folder / "invented").mkdir()
    draw = random.Random(0)
    for site in range(1, _INVENTED_SITES + 1):
        lines = ["age,sex,pressure,treatment,complication,days,died"]
        for _ in range(60 + 30 * site):
            age = round(draw.gauss(62, 10))
            sex = draw.choice(["female", "male"])
            pressure = round(draw.gauss(100 + age / 2, 15)) if draw.random() > 0.05 else ""
            treatment = draw.choice(["control", "drug"])
            risk = math.exp(0.03 * (age - 62) + 0.3 * (sex == "male") - 0.6 * (treatment == "drug"))
            complication = int(draw.random() < risk / (2 + risk))
            death, last_seen = draw.expovariate(risk / 600), draw.uniform(200, 1100)
            days = math.ceil(min(death, last_seen))
            lines.append(f"{age},{sex},{pressure},{treatment},{complication},{days},{int(death <= last_seen)}")
        (folder / "invented" / f"site-{site}.csv").write_text("\n".join(lines) + "\n", "utf-8")
