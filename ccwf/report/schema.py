"""The format of result.json. The recorder builds a result from these structs, and a loaded one is checked against them.

Fields are written in their order here, but for those that are UNSET. A default lets a reader accept a file that lacks
the field, as those of release 0.1.0 may. Readers skip keys that they do not know.
"""

import math
from typing import Any, Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType, convert

from ..protocol.events import StartedFrom
from ..protocol.results import MODELS

FORMAT = 1
Number: TypeAlias = float | None
"""None stands for a value that was not finite, which JSON cannot hold."""


def as_number(value: float | None) -> Number:
    return float(value) if value is not None and math.isfinite(value) else None


class ResultHeader(Struct):
    """The part of a result that every format has. It is read first, so that a later format is refused as such."""

    format: int


class ScoreEntry(Struct, kw_only=True):
    """One site's score of one model."""

    examples: int
    metrics: dict[str, Number]
    counts: dict[str, float] | UnsetType = UNSET
    """The weight of each metric that is a `Mean`."""


class ContributionEntry(ScoreEntry, kw_only=True):
    """One site's training in a round. `seconds` says how long it spent on `train`, `transfer` and `wait`."""

    seconds: dict[str, Number]


class RoundEntry(Struct, kw_only=True):
    """One committed round. `scores` and their overall values, `metrics`, describe the model that the round produced."""

    round: int
    seconds: Number
    aggregator: str | None = None
    contributors: dict[str, ContributionEntry]
    absent: dict[str, str]
    scores: dict[str, ScoreEntry]
    metrics: dict[str, Number]
    pooled_training: dict[str, Number] | UnsetType = UNSET
    """The overall value of each `Sum`, `Mean` and `AUC` of training. In a secure job, of every metric."""
    examples: int | UnsetType = UNSET
    """In a secure job, whose `contributors` and `scores` are empty: the examples that all sites trained on."""
    scored_examples: int | UnsetType = UNSET
    """In a secure job: the examples that `metrics` come from."""
    own_models: bool | UnsetType = UNSET
    """True if several sites train alone. Each then scores a model of its own, and there are no overall values."""


class BestEntry(Struct):
    """A workflow's best round, and the value by which it was chosen."""

    round: int
    metric: str
    value: Number


class ModelEntry(Struct):
    """The file of a model or an output: its hash if that is known here, the sites that have it, and its round."""

    sha256: str | None
    sites: list[str]
    round: int | None = None


class AloneEntry(Struct):
    """The model that stands for a site's training alone: its round, and the metric that chose it, if any did."""

    round: int
    metric: str | None


class WorkflowEntry(Struct):
    """One workflow: its rounds if it trained, and each site's score of each model if it evaluated."""

    name: str
    use: str
    rounds: list[RoundEntry] | UnsetType = UNSET
    best: BestEntry | UnsetType | None = UNSET
    best_mode: Literal["max", "min"] | UnsetType | None = UNSET
    evaluations: dict[str, dict[str, ScoreEntry]] | UnsetType = UNSET
    absent: dict[str, str] | UnsetType = UNSET
    pooled: dict[str, dict[str, Number]] | UnsetType = UNSET
    """For each evaluated model, the overall value of each `Sum`, `Mean` and `AUC`. In a secure job, of every metric."""
    examples: dict[str, int] | UnsetType = UNSET
    """In a secure job, whose `evaluations` are empty: for each model, the examples that all sites scored it with."""
    output: ModelEntry | UnsetType = UNSET
    alone: dict[str, AloneEntry] | UnsetType = UNSET
    """By site, if each has trained alone. A round's `scores` are then those of each site's own model."""


class ErrorEntry(Struct, kw_only=True):
    """Where and why a job ended early."""

    site: str | None = None
    workflow: str | None = None
    round: int | None = None
    message: str


class NoticeEntry(Struct):
    """Something out of the ordinary that the job outlived, such as a lost site."""

    time: Number
    kind: str
    site: str | None
    round: int | None
    detail: str


class WarningEntry(Struct):
    """Something that is right, but may not be what the job's author meant."""

    site: str | None
    workflow: str
    round: int | None
    message: str


class LoggedEntry(Struct):
    """One value that the job's code gave to `ctx.log`."""

    site: str
    workflow: str
    round: int
    name: str
    value: Number
    step: int | None = None


class Provenance(Struct, kw_only=True):
    """What it takes to run the job again: its code, settings and seed, and the release of ccwf."""

    bundle: str
    overrides: dict[str, Any]
    seed: int
    settings: dict[str, str] = {}
    version: str
    simulated: bool | UnsetType = UNSET
    secure: bool | UnsetType = UNSET
    contributors: list[str] | UnsetType = UNSET
    """Those of a secure job, unless they are all of its sites."""
    layout: str | UnsetType = UNSET
    start_from: StartedFrom | UnsetType = UNSET
    sites_with_budget: list[str] | UnsetType = UNSET
    """In a private job, the sites that have said that they keep a budget over all their jobs."""


class PrivacyEntry(Struct, kw_only=True):
    """The guarantee of a private job, for one `unit` at one site."""

    epsilon: float
    delta: float
    rho: float
    unit: str


class ResultDocument(ResultHeader, kw_only=True):
    """The whole of result.json."""

    job_id: str
    name: str
    status: str
    sites: list[str]
    error: ErrorEntry | None
    workflows: list[WorkflowEntry]
    models: dict[str, Any]
    """A ModelEntry or None for each name. A later release may add names with other values, which are not checked."""
    events: list[NoticeEntry]
    warnings: list[WarningEntry] = []
    privacy: PrivacyEntry | UnsetType = UNSET
    provenance: Provenance
    logged: list[Any]
    """LoggedEntries. There may be millions, so they are converted one at a time and never held twice."""


def check(document: dict[str, Any]) -> None:
    """Raise msgspec's ValidationError unless `document`, in plain values, is a whole result."""
    checked = convert(document, ResultDocument)
    for name in MODELS:
        convert({name: checked.models.get(name)}, dict[str, ModelEntry | None])
    for entry in checked.logged:
        convert(entry, LoggedEntry)
