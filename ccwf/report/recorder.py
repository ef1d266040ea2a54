"""From a job's events to result.json."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from .. import __version__
from ..disk import replacing
from ..errors import Error
from ..job.integration import integration_of
from ..protocol import events
from ..protocol.results import with_models
from ..workflow.records import Evaluations, Round, Score
from .logged import LoggedValues
from .result import FILE_NAME, FORMAT

_LEVELS_SPREAD = 6  # down to one site's score in one round, which is a line
_to_json = json.JSONEncoder(allow_nan=False).encode


@dataclass(slots=True)
class _WorkflowRecord:
    started: events.WorkflowStarted
    rounds: dict[int, events.RoundFinished] = field(default_factory=dict)
    evaluations: Evaluations | None = None


class Recorder:
    """`add` only files the event, so that it keeps up with a running job; `document` does the work."""

    def __init__(self) -> None:
        self._job = events.JobStarted(job_id="", name="", sites=(), bundle="", overrides={}, seed=0)
        self._workflows: dict[str, _WorkflowRecord] = {}
        self._notices: list[events.Notice] = []
        self._warnings: dict[events.Warned, events.Warned] = {}  # the first for each cause
        self._logged = LoggedValues()
        self._end: events.JobFinished | None = None

    def add(self, event: events.Event) -> None:
        match event:
            case events.JobStarted():
                self._job = event
            case events.WorkflowStarted():
                self._workflows.setdefault(event.name, _WorkflowRecord(event))
            case events.RoundFinished():
                rounds = self._workflows[event.workflow].rounds
                rounds[event.round] = event
                if (late := event.record.previous) and (before := rounds.get(event.round - 1)):
                    record = replace(before.record, **_fields(late, "scores best best_mode best_value"))
                    rounds[before.round] = structs.replace(before, record=record)
            case events.Evaluated():
                self._workflows[event.workflow].evaluations = event.record
            case events.Notice():
                self._notices.append(event)
            case events.Warned():
                self._warnings.setdefault(structs.replace(event, round=None), event)
            case events.Logged():
                self._logged.add(event)
            case events.JobFinished():
                self._end = event

    def document(self) -> dict[str, Any]:
        """The result so far, in plain values that share nothing with the events."""
        job, end = self._job, self._end
        failure, models = (end.failure, end.models) if end else (None, {})
        document = {
            "format": FORMAT,
            "job_id": job.job_id,
            "name": job.name,
            "status": failure.status if failure else events.Status.COMPLETED if end else events.Status.RUNNING,
            "sites": job.sites,
            "error": _pick(failure, "site workflow round message"),
            "workflows": [_workflow(workflow) for workflow in self._workflows.values()],
            "models": {which: _pick(models.get(which), "sha256 sites round") for which in with_models(models)},
            "events": [_pick(notice, "time kind site round detail") for notice in self._notices],
            "warnings": [_pick(warning, "site workflow round message") for warning in self._warnings.values()],
            "provenance": _fields(job, "bundle overrides seed settings") | {"version": __version__},
        }
        plain: dict[str, Any] = {key: _plain(value) for key, value in document.items()}
        plain["logged"] = list(self._logged.entries())
        if job.simulated:
            plain["provenance"]["simulated"] = True
        if job._layout:
            plain["provenance"]["layout"] = job._layout
        return plain


def document_of(story: Iterable[events.Event]) -> dict[str, Any]:
    recorder = Recorder()
    for event in story:
        recorder.add(event)
    return recorder.document()


def write_result(document: dict[str, Any], directory: Path) -> None:
    """Write result.json and, for a job in another framework's layout, the result files of that framework."""
    _write_json(document, directory / FILE_NAME)
    if layout := document.get("provenance", {}).get("layout"):
        for name, content in integration_of(layout).result_files(document).items():
            _write_json(content, directory / name)


def _write_json(document: dict[str, Any], path: Path) -> None:
    try:
        with replacing(path) as partial, partial.open("w", encoding="ascii") as file:
            file.writelines(_json_text(document, _LEVELS_SPREAD))
            file.write("\n")
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"cannot write {path}: {error}") from None


def _json_text(value: object, levels: int, indent: str = "\n") -> Iterator[str]:
    """`value` as JSON, a little at a time so that the text is never in memory whole. `levels` get a line an item."""
    if not levels or not value or not isinstance(value, dict | list):
        yield _to_json(value)
        return
    inner = f"{indent} "
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{inner}{_to_json(key)}: "
            yield from _json_text(item, 1 if key == "logged" else levels - 1, inner)
    else:
        for index, item in enumerate(value):
            yield f"{',' if index else '['}{inner}"
            yield from _json_text(item, levels - 1, inner)
    yield indent + ("}" if isinstance(value, dict) else "]")


def _workflow(workflow: _WorkflowRecord) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": workflow.started.name, "use": workflow.started.use}
    rounds = [event for _, event in sorted(workflow.rounds.items())]
    if rounds or not workflow.evaluations:
        entry |= {"rounds": [_round(event) for event in rounds], "best": _best(rounds)}
    if mode := next((event.record.best_mode for event in reversed(rounds) if event.record.best_mode), None):
        entry["best_mode"] = mode
    if evaluations := workflow.evaluations:
        entry["evaluations"] = {site: _scores(row) for site, row in evaluations.scores.items()}
        entry["absent"] = evaluations.absent
    return entry


def _round(event: events.RoundFinished) -> dict[str, Any]:
    record = event.record
    return {
        "round": event.round,
        "seconds": event.seconds,
        "aggregator": record.aggregator,
        "contributors": {site: _pick(score, "examples metrics seconds") for site, score in record.contributors.items()},
        "absent": record.absent,
        "scores": _scores(record.scores),
        "metrics": record.metrics,
    }


def chosen_by(best: Round) -> float | None:
    """The value by which a round became the best."""
    return best.metrics.get(best.best or "") if best.best_value is None else best.best_value


def _best(rounds: list[events.RoundFinished]) -> dict[str, Any] | None:
    for event in reversed(rounds):
        if (metric := event.record.best) is not None:
            return {"round": event.round, "metric": metric, "value": chosen_by(event.record)}
    return None


def _scores(scores: dict[str, Score]) -> dict[str, Any]:
    return {name: _pick(score, "examples metrics") for name, score in scores.items()}


def _pick(record: object, keys: str) -> dict[str, Any] | None:
    return None if record is None else _fields(record, keys)


def _fields(record: object, keys: str) -> dict[str, Any]:
    """Keys are spelled out, so that a field added to an event does not slip into the published format."""
    return {key: getattr(record, key) for key in keys.split()}


def _plain(value: object) -> object:
    match value:
        case float():
            return float(value) if math.isfinite(value) else None
        case int() | None:
            return value
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case _:
            return str(value)  # also for an override that JSON has no type for, such as a date
