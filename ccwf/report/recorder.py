"""Turning a job's events into its result, as the plain values of result.json."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import UNSET, structs, to_builtins

from ..protocol import events
from ..protocol.results import is_output, output_name, with_models
from ..version import __version__
from ..workflow.privacy import PrivacyCost
from ..workflow.records import Evaluations, Round, Score
from . import schema
from .logged import LoggedValues
from .schema import as_number

_NO_BEST = "there is no best model"  # how the warning begins that a training workflow gives with its final round


@dataclass(slots=True)
class _WorkflowRecord:
    """The events of one workflow so far. A round that is reported again replaces its earlier event."""

    started: events.WorkflowStarted
    rounds: dict[int, events.RoundFinished] = field(default_factory=dict)
    evaluations: Evaluations | None = None

    def add_round(self, event: events.RoundFinished) -> None:
        self.rounds[event.round] = event
        late = event.record.previous  # scores of the round before, which only this round's training has told
        if late and (before := self.rounds.get(event.round - 1)):
            chosen = replace(before.record, best=late.best, best_mode=late.best_mode, best_value=late.best_value)
            record = replace(chosen, scores=late.scores, score_total=late.score_total)
            self.rounds[before.round] = structs.replace(before, record=record)

    def entry(self) -> schema.WorkflowEntry:
        entry = schema.WorkflowEntry(self.started.name, self.started.use)
        rounds = [event for _, event in sorted(self.rounds.items())]
        if rounds or not self.evaluations:
            entry.rounds = [_round_entry(event) for event in rounds]
            entry.best = _best_entry(rounds)
        entry.best_mode = next((event.record.best_mode for event in reversed(rounds) if event.record.best_mode), UNSET)
        chosen = {site: choice for event in rounds for site, choice in event.record.alone.items()}
        entry.alone = {site: schema.AloneEntry(*choice) for site, choice in chosen.items()} or UNSET
        if self.evaluations:
            entry.evaluations = {site: _score_entries(row) for site, row in self.evaluations.scores.items()}
            entry.absent = self.evaluations.absent
            pooled = {model: _pooled_values(scores) for model, scores in self.evaluations.by_model().items()}
            entry.pooled = pooled if any(pooled.values()) else UNSET
            if totals := self.evaluations.totals:
                entry.pooled = {model: _numbers(total.metrics) for model, total in totals.items()}
                entry.examples = {model: total.examples for model, total in totals.items()}
        return entry


class Recorder:
    """A collector of one job's events, which can give the job's result at any time.

    `add` only files the event, so that it keeps up with a running job. `document` does the work.
    """

    def __init__(self) -> None:
        self._job = events.JobStarted(job_id="", name="", sites=(), bundle="", overrides={}, seed=0)
        self._workflows: dict[str, _WorkflowRecord] = {}
        self._current = ""  # the workflow that was last started
        self._reopened: str | None = None  # until it has made a commit
        self._notices: list[events.Notice] = []
        self._sites_with_budget: set[str | None] = set()
        self._warnings: dict[events.Warned, events.Warned] = {}  # the first for each cause, whatever its round
        self._logged = LoggedValues()
        self._end: events.JobFinished | None = None

    def add(self, event: events.Event) -> None:
        match event:
            case events.JobStarted():
                self._job = event
            case events.WorkflowStarted():
                self._workflows.setdefault(event.name, _WorkflowRecord(event))
                self._current = event.name
            case events.RoundFinished():
                self._forget_later_workflows()
                self._workflows[event.workflow].add_round(event)
            case events.Evaluated():
                self._forget_later_workflows()
                self._workflows[event.workflow].evaluations = event.record
            case events.Notice(kind=events.HAS_BUDGET):
                self._sites_with_budget.add(event.site)
            case events.Notice():
                self._notices.append(event)
                if event.kind == events.REOPENED and event.site is None:
                    self._reopen(self._current)
            case events.Warned():
                self._warnings.setdefault(structs.replace(event, round=None), event)
            case events.Logged():
                self._logged.add(event)
            case events.JobFinished():
                self._end = event

    def document(self) -> dict[str, Any]:
        """The result so far, in plain values that share nothing with the events."""
        job = self._job
        failure = self._end.failure if self._end else None
        with_budget = [site for site in job.sites if site in self._sites_with_budget]
        result = schema.ResultDocument(
            format=schema.FORMAT,
            job_id=job.job_id,
            name=job.name,
            status=str(self._status()),
            sites=list(job.sites),
            error=_error_entry(failure) if failure else None,
            workflows=[workflow.entry() for workflow in self._workflows.values()],
            models={},
            events=[
                schema.NoticeEntry(as_number(notice.time), notice.kind, notice.site, notice.round, notice.detail)
                for notice in self._notices
            ],
            warnings=[
                schema.WarningEntry(warning.site, warning.workflow, warning.round, warning.message)
                for warning in self._warnings.values()
            ],
            privacy=_privacy_entry(job._privacy) if job._privacy else UNSET,
            provenance=schema.Provenance(
                bundle=job.bundle,
                overrides=_plain(job.overrides),
                seed=job.seed,
                settings=job.settings,
                version=__version__,
                simulated=job.simulated or UNSET,
                secure=job.secure or UNSET,
                contributors=list(job._contributors) or UNSET,
                layout=job._layout or UNSET,
                start_from=job._start_from or UNSET,
                sites_with_budget=with_budget if job._privacy else UNSET,
            ),
            logged=[],
        )
        document: dict[str, Any] = to_builtins(result)
        enter_results(document, self._end.models if self._end else {})
        document["logged"] = list(map(to_builtins, self._logged.entries()))
        return document

    def _reopen(self, workflow: str) -> None:
        """Forget what was said of the workflow only because it had ended."""
        self._reopened = workflow
        for warning in list(self._warnings):
            if warning.workflow == workflow and warning.message.startswith(_NO_BEST):
                del self._warnings[warning]

    def _forget_later_workflows(self) -> None:
        """Drop those after a reopened one. That waits for its first commit, so a resume that fails costs no scores."""
        if self._reopened is None:
            return
        undone = list(self._workflows)[list(self._workflows).index(self._reopened) + 1 :]
        self._reopened = None
        self._workflows = {name: record for name, record in self._workflows.items() if name not in undone}
        self._warnings = {cause: first for cause, first in self._warnings.items() if cause.workflow not in undone}
        self._logged.forget(undone)

    def _status(self) -> events.Status:
        if self._end is None:
            return events.Status.RUNNING
        return self._end.failure.status if self._end.failure else events.Status.COMPLETED


def document_of(job_events: Iterable[events.Event]) -> dict[str, Any]:
    """The result of a job that has had these events."""
    recorder = Recorder()
    for event in job_events:
        recorder.add(event)
    return recorder.document()


def enter_results(document: dict[str, Any], files: Mapping[str, events.ModelFile]) -> None:
    """Set a result's `models`, in which `last` and `best` may be None, and the `output` of each workflow with one."""
    entries = {
        name: to_builtins(schema.ModelEntry(file.sha256, list(file.sites), file.round)) for name, file in files.items()
    }
    document["models"] = {name: entries.get(name) for name in with_models(files) if not is_output(name)}
    for index, workflow in enumerate(document["workflows"]):
        workflow.pop("output", None)
        if entry := entries.get(output_name(index)):
            workflow["output"] = entry


def entry_of(document: dict[str, Any], name: str) -> dict[str, Any]:
    """What `enter_results` has entered for the result `name`. It is empty if that is nothing."""
    outputs = {output_name(index): workflow.get("output") for index, workflow in enumerate(document["workflows"])}
    return (document["models"] | outputs).get(name) or {}


def _privacy_entry(cost: PrivacyCost) -> schema.PrivacyEntry:
    return schema.PrivacyEntry(epsilon=cost.epsilon, delta=cost.delta, rho=cost.rho, unit=cost.unit)


def _error_entry(failure: events.Failure) -> schema.ErrorEntry:
    return schema.ErrorEntry(site=failure.site, workflow=failure.workflow, round=failure.round, message=failure.message)


def chosen_by(best: Round) -> float | None:
    """The value by which a round became the best."""
    return best.metrics.get(best.best or "") if best.best_value is None else best.best_value


def _round_entry(event: events.RoundFinished) -> schema.RoundEntry:
    record = event.record
    trained = record.training_total
    several = record._is_of_several_models
    pooled_training = _numbers(trained.metrics) if trained else {} if several else _pooled_values(record.contributors)
    return schema.RoundEntry(
        round=event.round,
        seconds=as_number(event.seconds),
        aggregator=record.aggregator,
        contributors={
            site: schema.ContributionEntry(**structs.asdict(_score_entry(score)), seconds=_numbers(score.seconds))
            for site, score in record.contributors.items()
        },
        absent=record.absent,
        scores=_score_entries(record.scores),
        metrics=_numbers(record.metrics),
        pooled_training=pooled_training or UNSET,
        own_models=several or UNSET,
        examples=trained.examples if trained else UNSET,
        scored_examples=record.score_total.examples if record.score_total else UNSET,
    )


def _best_entry(rounds: list[events.RoundFinished]) -> schema.BestEntry | None:
    for event in reversed(rounds):
        if (metric := event.record.best) is not None:
            return schema.BestEntry(event.round, metric, as_number(chosen_by(event.record)))
    return None


def _score_entries(scores: Mapping[str, Score]) -> dict[str, schema.ScoreEntry]:
    return {name: _score_entry(score) for name, score in scores.items()}


def _score_entry(score: Score) -> schema.ScoreEntry:
    counts = {name: part.count for name, part in score.pooled.items() if part.kind == "mean"}
    return schema.ScoreEntry(examples=score.examples, metrics=_numbers(score.metrics), counts=counts or UNSET)


def _pooled_values(scores: dict[str, Score]) -> dict[str, schema.Number]:
    """The overall values that a reader cannot get as means by examples."""
    names = {name for score in scores.values() for name in score.pooled}
    overall = Round(scores=scores).metrics if names else {}
    return {name: as_number(value) for name, value in overall.items() if name in names}


def _numbers(values: Mapping[str, float]) -> dict[str, schema.Number]:
    return {name: as_number(value) for name, value in values.items()}


def _plain(value: object) -> Any:
    """An override as JSON can hold it. A value that JSON has no type for, such as a date or inf, becomes its text."""
    match value:
        case float() if math.isfinite(value):
            return float(value)
        case int() | None:
            return value
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case _:
            return str(value)
