"""The runs of a comparison: each one's result, its curves, and a name that tells it from the others."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...errors import ConfigError
from ...protocol.results import ALONE
from ..html.figures import Series
from ..result import JobResult
from ..studies.load import is_study
from ..terminal.summary import overall_values

MAX_RUNS = 500


class Measure(NamedTuple):
    """What a curve shows. Curves of the same measure share a figure, whatever their workflows are called."""

    kind: Literal["scores", "contributors", "logged"]
    metric: str


@dataclass(frozen=True, slots=True)
class ComparedRun:
    """One result among those that are compared."""

    number: int
    """Its place among them, from 1. Tables and figures show it, since they shorten long names."""
    name: str
    folder: Path
    result: JobResult
    """Without its logged values, of which there may be millions."""
    curves: dict[Measure, dict[str, Series]]
    """The values over all sites, for each workflow that has them."""

    @property
    def training(self) -> dict[str, Any] | None:
        """The workflow that has made the run's shared models: the last with rounds that is no study or baseline."""
        joint = (workflow for workflow in reversed(self.result.workflows) if ALONE not in workflow)
        return next((workflow for workflow in joint if workflow.get("rounds") and not is_study(workflow)), None)


def load_runs(folders: Sequence[Path]) -> list[ComparedRun]:
    """Read the result in each folder. A folder that is named twice counts once."""
    distinct: dict[str, Path] = {}
    for folder in folders:
        distinct.setdefault(os.path.realpath(os.path.expanduser(folder)), folder)  # noqa: PTH111 (Path's can raise)
    if len(distinct) > MAX_RUNS:
        raise ConfigError(f"a comparison takes at most {MAX_RUNS} runs, and these are {len(distinct):,}.")
    folders = list(distinct.values())
    runs = []
    for number, (folder, name) in enumerate(zip(folders, _names(folders), strict=True), 1):
        result = JobResult.load(folder)
        runs.append(ComparedRun(number, name, folder, replace(result, logged=[]), _curves(result)))
    return runs


def _names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many of its parents as it takes to tell it from the others."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]  # noqa: PTH100 (a link keeps its own name)
    endings = Counter(parts[-length:] for parts in paths for length in range(1, len(parts) + 1))

    def name(parts: tuple[str, ...]) -> str:
        candidates = (parts[-length:] for length in range(1, len(parts) + 1))
        return str(Path(*next((ending for ending in candidates if endings[ending] == 1), parts)))

    return [name(parts) for parts in paths]


def _curves(result: JobResult) -> dict[Measure, dict[str, Series]]:
    curves: dict[Measure, dict[str, Series]] = defaultdict(lambda: defaultdict(list))
    for measure, workflow, round, value in (*_reported(result), *_logged(result)):
        curves[measure][workflow].append((round, value if math.isfinite(value) else None))
    return dict(curves)


def _reported(result: JobResult) -> Iterator[tuple[Measure, str, int, float]]:
    for workflow in result.workflows:
        for entry in workflow.get("rounds", ()):
            for kind in ("scores", "contributors"):
                for metric, value in overall_values(entry, kind).items():
                    yield Measure(kind, metric), workflow["name"], entry["round"], value


def _logged(result: JobResult) -> Iterator[tuple[Measure, str, int, float]]:
    """The mean of what the sites have logged in each round. Steps are no common scale, as each run counts its own."""
    groups: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    of_several_models = {workflow["name"] for workflow in result.workflows if len(workflow.get(ALONE, ())) > 1}
    for entry in result.logged:
        if entry["workflow"] not in of_several_models:
            value = math.nan if entry["value"] is None else entry["value"]
            groups[entry["name"], entry["workflow"], entry["round"]].append(value)
    for (name, workflow, round), values in groups.items():
        yield Measure("logged", name), workflow, round, sum(value / len(values) for value in values)
