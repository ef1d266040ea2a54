"""What an experiment tracker is given of a job's result: a curve for each name, at each site and over all sites.

Nothing can be taken back from a tracker but a whole run. So a value's step depends only on the values before it, and
the curves of a job that goes on only grow.
"""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeAlias

from ..protocol.events import Status
from ..report.baselines import ModelNames
from ..report.recorded_result import RecordedResult
from ..report.terminal.summary import overall_values, weighted

Values: TypeAlias = dict[tuple[str, int], float]
"""The values of one of a tracker's runs, by name and step."""
TWICE = math.inf
"""What a tracker reads for a step that has several values. No value is infinite, so that run is made anew."""
_MAX_STEP = 2**63 - 1
_BATCH = 1000  # values in one write, which is as many as MLflow takes


@dataclass
class _Steps:
    """The steps of one name that a site logs. Each value gets a step of its own, above the one before."""

    last: int | None = None
    shift: int = 0

    def next(self, given: int | None, round: int) -> int:
        step = round if given is None else given + self.shift
        if self.last is not None and step <= self.last:
            self.shift += 0 if given is None else self.last + 1 - step
            step = self.last + 1
        self.last = step
        return min(step, _MAX_STEP)


def values_of(result: RecordedResult) -> dict[str | None, Values]:
    """Each site's values. Those over all sites come first, under None."""
    runs: dict[str | None, Values] = defaultdict(dict, {None: {}})
    for workflow in result.workflows:
        for site, kind, step, metrics in _metrics(workflow, ModelNames(result, workflow)):
            for name, value in metrics.items():
                runs[site][f"{workflow['name']}/{kind}/{name}", step] = _number(value)
    steps: dict[tuple[str, str], _Steps] = defaultdict(_Steps)
    for entry in sorted(result.logged, key=itemgetter("round")):
        name = f"{entry['workflow']}/logged/{entry['name']}"
        step = steps[entry["site"], name].next(entry.get("step"), entry["round"])
        runs[entry["site"]][name, step] = _number(entry["value"])
    return runs


def _metrics(
    workflow: dict[str, Any], names: ModelNames
) -> Iterator[tuple[str | None, str, int, Mapping[str, float | None]]]:
    """Each set of metrics in a workflow's entry, after its site, its kind and its step."""
    for entry in workflow.get("rounds", ()):
        for kind, key in (("train", "contributors"), ("score", "scores")):
            yield None, kind, entry["round"], overall_values(entry, key)
            yield from ((site, kind, entry["round"], score["metrics"]) for site, score in entry[key].items())
    by_model: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for site, row in workflow.get("evaluations", {}).items():
        for model, score in row.items():
            by_model[model].append(score)
            yield site, f"evaluation/{model}", 0, score["metrics"]
    pooled = workflow.get("pooled", {})
    for model, scores in by_model.items():
        if not names.stayed_at_home(model):
            yield None, f"evaluation/{model}", 0, weighted(scores, pooled.get(model))
    for model in workflow.get("examples", {}):  # a secure job has only these totals
        yield None, f"evaluation/{model}", 0, pooled.get(model, {})


def _number(value: float | None) -> float:
    return float(value) if value is not None and math.isfinite(value) else math.nan


class Tracker(ABC):
    """A place that has a run for each site of a job, and one, whose site is None, for the values over all sites."""

    package = ""
    """The package that it needs, which is also the name of its option."""

    def __init__(self, title: str) -> None:
        self.title = title
        """What a message calls it. It has no password."""
        self._job = ""
        self._stored: dict[str | None, Values] = {}

    def update(self, result: RecordedResult, on_progress: Callable[[], None] = lambda: None) -> None:
        """Give the tracker the values that it lacks. A run that has a value which no longer counts is made anew.

        While the job runs, a value that the result lacks is left, since a task that is redone mostly logs it again.
        """
        finished = Status(result.status).finished
        job, self._job = self._job, ""  # so that all is read again if this fails half-way
        if job != result.job_id:
            self._stored = self._read(result, on_progress)
        runs = {site: self._as_stored(values) for site, values in values_of(result).items()}
        for site in dict.fromkeys([*runs, *self._stored]):
            values = runs.get(site, {})
            stored = self._stored.get(site, {})
            if any(_differ(value, values[key]) if key in values else finished for key, value in stored.items()):
                self._remove(result, site)
                stored = {}
            self._stored[site] = stored
            missing = [item for item in values.items() if item[0] not in stored]
            for start in range(0, len(missing), _BATCH):
                batch = dict(missing[start : start + _BATCH])
                self._append(result, site, batch)
                stored.update(batch)
                on_progress()
        self._describe(result, on_progress)
        self._job = result.job_id

    @abstractmethod
    def _as_stored(self, values: Values) -> Values:
        """The values with the names and the precision that the tracker gives back."""

    @abstractmethod
    def _read(self, result: RecordedResult, on_progress: Callable[[], None]) -> dict[str | None, Values]:
        """What the tracker has of the job."""

    @abstractmethod
    def _append(self, result: RecordedResult, site: str | None, values: Values) -> None: ...

    @abstractmethod
    def _remove(self, result: RecordedResult, site: str | None) -> None: ...

    @abstractmethod
    def _describe(self, result: RecordedResult, on_progress: Callable[[], None]) -> None:
        """Store the job's settings and status, if the tracker has a place for them."""


def without_secrets(text: str) -> str:
    """`text` without the user and the password of any address in it."""
    return re.sub(r"(?<=://)\S*@", "", text)


def _differ(one: float, other: float) -> bool:
    return one != other and not (math.isnan(one) and math.isnan(other))
