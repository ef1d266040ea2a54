"""What a result says of training alone: each site's gain or loss by joining, and what each evaluated model is."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias, cast

from ..console.text import label
from ..protocol.results import ALONE, BEST, LAST
from ..training.direction import lower_is_better
from .recorded_result import RecordedResult
from .text import counted, extreme, number, span

Entry: TypeAlias = dict[str, Any]
CHANCE = "A difference on few examples may be chance."
SAME_DATA = (
    "The data that chose each site's round have also scored it here, which favours training alone. "
    "Give cross_site_eval other data, as with params: {split: test}."
)
STARTED_SHARED = "Both began with another job's model, so the models trained alone have what that one had learnt."
ADD_EVALUATION = "To compare with training together, end the job with cross_site_eval, after both."


class SiteGain(NamedTuple):
    """One site's score of its model alone and of the shared one, on the same data. None where it has no finite one."""

    site: str
    examples: int
    alone: float | None
    together: float | None


@dataclass(frozen=True)
class Gains:
    """All sites' scores alone and together by one metric."""

    metric: str
    lower_is_better: bool
    is_key: bool
    """Whether a workflow chose its models by this metric. If not, its direction is a guess from its name."""
    sites: list[SiteGain]
    on_all_data: list[SiteGain]
    """The same models over all sites' data. Empty unless all evaluators have scored them."""

    @property
    def is_complete(self) -> bool:
        return all(row.alone is not None and row.together is not None for row in self.sites)

    @property
    def title(self) -> str:
        direction = f"{'lower' if self.lower_is_better else 'higher'} {'is' if self.is_key else 'taken as'} better"
        return f"{label(self.metric)} on each site's own data ({direction})"

    @property
    def everywhere(self) -> str:
        """A sentence on `on_all_data`, or an empty one."""
        if not (values := [row.alone for row in self.on_all_data if row.alone is not None]):
            return ""
        together = number(self.on_all_data[0].together)
        return f"On all sites' data, the models trained alone reach {span(values)}, and the shared one {together}."

    def verdict(self, row: SiteGain) -> str:
        if row.alone is None or row.together is None:
            return "-"
        if row.alone == row.together:
            return "same"
        return "gain" if (row.together < row.alone) == self.lower_is_better else "loss"

    def table(self) -> list[list[str]]:
        """The head, and a row for each site."""
        rows = [["site", "examples", "alone", "together", "change", "joining"]]
        for row in self.sites:
            change = None if row.alone is None or row.together is None else row.together - row.alone
            values = ["-" if value is None else number(value) for value in (row.alone, row.together)]
            signed = "-" if change is None else "+" * (change > 0) + number(change)
            rows.append([label(row.site), f"{row.examples:,}", *values, signed, self.verdict(row)])
        return rows

    def tally(self) -> str:
        verdicts = [self.verdict(row) for row in self.sites]
        text = f"On their own data, joining is a gain at {verdicts.count('gain'):,} of {counted(len(verdicts), 'site')}"
        return text + (f", and a loss at {verdicts.count('loss'):,}." if "loss" in verdicts else ".")


class Comparison(NamedTuple):
    """Training alone against training together, as one evaluation has scored them."""

    metrics: list[Gains]
    """The key metrics come first."""
    models: str
    """Sentences that say which models are compared."""
    doubts: list[str]
    """What the reader should know before trusting a difference."""


def comparison(result: RecordedResult) -> Comparison | None:
    """From the job's last evaluation that has scored both. Only there are they sure to have met the same data."""
    found = (_comparison(result, workflow) for workflow in reversed(result.workflows))
    return next(filter(None, found), None)


def _comparison(result: RecordedResult, evaluation: Entry) -> Comparison | None:
    alone, joint = _trainings_before(result, evaluation)
    rows = evaluation.get("evaluations", {})
    if alone is None or joint is None:
        return None
    # Like with like: a best model is set against a best one, and a last model against a last one.
    alone_key = _key_metric(alone)
    shared = BEST if alone_key and any(BEST in row for row in rows.values()) else LAST
    pairs = {
        site: (row.get(f"{site} {ALONE}"), row.get(shared)) for site, row in rows.items() if site in alone["alone"]
    }
    if not any(own and together for own, together in pairs.values()):
        return None
    joint_key = joint["best"]["metric"] if joint.get("best") else None
    modes = {key: workflow.get("best_mode") for key, workflow in ((joint_key, joint), (alone_key, alone)) if key}
    names = dict.fromkeys(name for pair in pairs.values() for score in pair if score for name in score["metrics"])
    metrics = [
        Gains(
            metric=name,
            lower_is_better=modes[name] == "min" if modes.get(name) else lower_is_better(name),
            is_key=bool(modes.get(name)),
            sites=[
                SiteGain(site, (own or other or {}).get("examples", 0), _value(own, name), _value(other, name))
                for site, (own, other) in pairs.items()
            ],
            on_all_data=_on_all_data(evaluation, list(pairs), shared, name),
        )
        for name in sorted(names, key=lambda name: name not in modes)
    ]
    together = _chosen(joint, joint_key if shared == BEST else None)
    models = f"Alone: each site's {_chosen(alone, alone_key)}. Together: {label(joint['name'])}'s {together}."
    doubts = [SAME_DATA] if alone_key and _scored_as_chosen(alone, rows) else []
    doubts += [STARTED_SHARED, CHANCE] if result.provenance.get("start_from") else [CHANCE]
    return Comparison(metrics, models, doubts) if metrics else None


def _scored_as_chosen(alone: Entry, rows: dict[str, Entry]) -> bool:
    """Whether the evaluation has given every site's model the very scores of its round, and so used the same data."""
    chosen = _scores_of_chosen_rounds(alone)
    pairs = [(chosen.get(site), row[f"{site} {ALONE}"]) for site, row in rows.items() if f"{site} {ALONE}" in row]
    return all(in_round == evaluated for in_round, evaluated in pairs)


def _scores_of_chosen_rounds(alone: Entry) -> dict[str, Entry | None]:
    by_round = {entry["round"]: entry["scores"] for entry in alone["rounds"]}
    return {site: by_round.get(chosen["round"], {}).get(site) for site, chosen in alone["alone"].items()}


def _on_all_data(evaluation: Entry, sites: list[str], shared: str, metric: str) -> list[SiteGain]:
    """A model trained alone may do well at home, and fail on the cases that only other sites see."""
    rows = evaluation["evaluations"].values()

    def overall(model: str) -> float | None:
        if len(rows) < 2 or not all(model in row for row in rows):
            return None
        if metric in (pooled := evaluation.get("pooled", {}).get(model, {})):
            return cast(float | None, pooled[metric])
        counted_values = [
            (value, row[model]["examples"]) for row in rows if (value := _value(row[model], metric)) is not None
        ]
        return fmean(*zip(*counted_values, strict=True)) if counted_values else None

    if (together := overall(shared)) is None:
        return []
    examples = sum(row[shared]["examples"] for row in rows)
    alones = {site: overall(f"{site} {ALONE}") for site in sites}
    return [SiteGain(site, examples, alone, together) for site, alone in alones.items() if alone is not None]


def scores_alone(workflow: Entry, limit: int) -> list[list[str]]:
    """The head, and for each site the round of its model alone, with up to `limit` of that round's scores."""
    scores = _scores_of_chosen_rounds(workflow)
    found = dict.fromkeys(name for score in scores.values() if score for name in score["metrics"])
    key = _key_metric(workflow)
    names = sorted(found, key=lambda name: name != key)[:limit]
    rows = [["site", "round", *map(label, names)]]
    for site, score in scores.items():
        values = (_value(score, name) for name in names)
        cells = ("-" if value is None else number(value) for value in values)
        rows.append([label(site), str(workflow["alone"][site]["round"]), *cells])
    return rows


def title_of_scores_alone(workflow: Entry) -> str:
    return f"each site's {_chosen(workflow, _key_metric(workflow))}, on its own data"


class ModelNames:
    """The words for the rows of one evaluation. result.json has a site's update under the bare name of the site."""

    def __init__(self, result: RecordedResult, evaluation: Entry) -> None:
        self._alone, self._joint = _trainings_before(result, evaluation)
        self._rows: dict[str, Entry] = evaluation.get("evaluations", {})
        self._models = {model for row in self._rows.values() for model in row}
        is_built_in = evaluation["use"] == "cross_site_eval"
        self._updates = self._models.intersection(result.sites) if is_built_in and self._joint else set()
        self._alones = self._models.intersection(f"{site} {ALONE}" for site in result.sites) if self._alone else set()

    def name(self, model: str) -> str:
        return f"{model} update" if model in self._updates else model

    def stayed_at_home(self, model: str) -> bool:
        """Whether only its own site has scored a model trained alone, so that it has no value over all sites."""
        scorers = (site for site, row in self._rows.items() if model in row)
        return model in self._alones and len(self._rows) > 1 and all(f"{s} {ALONE}" == model for s in scorers)

    def legend(self) -> Iterator[tuple[str, str]]:
        """Each kind of row, and what it is."""
        if self._alones:
            yield f"<site> {ALONE}", "the job's first model, trained on that site's data only"
        if self._updates:
            yield "<site> update", "the shared model after that site's last local training; not what it reaches alone"
        if self._joint and (self._alones or self._updates):
            if LAST in self._models:
                yield LAST, f"the shared model after the last round of {label(self._joint['name'])}"
            if BEST in self._models and (best := self._joint.get("best")):
                why = extreme(best["metric"], self._joint.get("best_mode"))
                yield BEST, f"the shared model of round {best['round']}, which had the {why}"
        elif self._alones and LAST in self._models:
            yield LAST, "the job's first model, since no workflow has trained together"


def _trainings_before(result: RecordedResult, evaluation: Entry) -> tuple[Entry | None, Entry | None]:
    """The latest workflows before that one which have trained alone, and together."""
    alone = joint = None
    for workflow in result.workflows:
        if workflow is evaluation:
            break
        if "alone" in workflow:
            alone = workflow
        elif any(entry["contributors"] for entry in workflow.get("rounds", ())):
            joint = workflow
    return alone, joint


def _key_metric(alone: Entry) -> str | None:
    return next((chosen["metric"] for chosen in alone["alone"].values() if chosen["metric"]), None)


def _chosen(workflow: Entry, metric: str | None) -> str:
    rounds = counted(len(workflow["rounds"]), "round")
    return f"best of {rounds} by {label(metric)}" if metric else f"model after {rounds}"


def _value(score: Entry | None, metric: str) -> float | None:
    value: float | None = score["metrics"].get(metric) if score and score["examples"] else None
    return value
