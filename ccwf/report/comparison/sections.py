"""What the comparison says of its runs, from top to bottom."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...console.text import label
from ...errors import listing
from ...protocol.events import Status
from ...protocol.results import ALONE, MODELS
from ..baselines import CHANCE
from ..html import figures
from ..html.markup import element, plot, side_by_side, table
from ..privacy import rounded_up
from ..studies.as_html import main_tables
from ..studies.load import is_study, studies_of
from ..terminal.summary import failure_line, outcome, sites_of, training_table, weighted
from ..text import counted, extreme, number
from .gains import TOGETHER, has_shared_model, site_scores
from .runs import ComparedRun, Measure
from .settings import UNKNOWN, compare_settings, lacks_settings

_METRICS = 8  # of one kind that get a figure, and of an evaluation that get a column
_GAIN_METRICS = 3  # that get a table of the sites alone and together
_SITES = 12  # in such a table
_STUDY_RUNS = 8  # whose tables are shown for one study
_TITLES = {"scores": "{} of each round's model", "contributors": "{} in training", "logged": "{}, as logged"}
_NOTES = {"logged": "The mean of all that the sites logged in a round."}


def sections(runs: Sequence[ComparedRun]) -> Iterator[str]:
    """The page's body, as pieces of HTML. Some may be empty."""
    ranked = _ranked(runs)
    yield element("h1", title_of(runs))
    yield element("p", _verdict(runs, ranked), "outcome")
    yield from _outcomes(runs)
    differing, shared = compare_settings([run.result for run in runs])
    leading = list({run.number: run for run in (*ranked, *runs)}.values())[: figures.LINES]
    if plots := list(_curves(runs, leading, "best" if ranked else "first")):
        yield element("h2", "Curves")
        yield side_by_side(plots)
    yield from _settings(runs, differing)
    if baselines := list(_baselines(runs)):
        yield element("h2", "Alone and together")
        yield from baselines
    if evaluations := list(_evaluations(runs)):
        yield element("h2", "Evaluations")
        yield from evaluations
    yield from _studies(runs)
    yield element("h2", "Provenance")
    rows = [[_name(run), run.folder, run.result.job_id, sites_of(run.result)] for run in runs]
    yield _table("", ["run", "folder", "job id", "sites"], rows, "prose runs")
    yield _table("The same in all runs", [], list(shared.items()), "facts")


def title_of(runs: Sequence[ComparedRun]) -> str:
    jobs = list(dict.fromkeys(label(run.result.name) for run in runs))
    return f"{counted(len(runs), 'run')} of {listing(jobs, 3)}"


def _name(run: ComparedRun) -> str:
    return f"{run.number}: {label(run.name, 60)}"


def _numbers(runs: Sequence[ComparedRun]) -> str:
    return f"{'run' if len(runs) == 1 else 'runs'} {listing([str(run.number) for run in runs], 8)}"


def _table(title: str, head: Sequence[str], rows: Sequence[Sequence[object]], style: str = "", note: str = "") -> str:
    return table(title, head, rows, style, note, limit=len(rows))


def _criterion(run: ComparedRun) -> tuple[str, str] | None:
    """The metric by which the run has chosen its best round, and whether by its "max" or "min"."""
    workflow = run.training or {}
    best = workflow.get("best")
    known = best and best["value"] is not None and workflow.get("best_mode")
    return (workflow["best"]["metric"], workflow["best_mode"]) if known else None


def _best(run: ComparedRun) -> dict[str, Any]:
    assert run.training is not None
    best: dict[str, Any] = run.training["best"]
    return best


def _ranked(runs: Sequence[ComparedRun]) -> list[ComparedRun]:
    """The runs that have the commonest criterion, the best first. Others cannot be measured against them."""
    for (metric, mode), count in Counter(filter(None, map(_criterion, runs))).most_common(1):
        if count > 1:
            rivals = (run for run in runs if _criterion(run) == (metric, mode))
            return sorted(rivals, key=lambda run: _best(run)["value"], reverse=mode == "max")
    return []


def _verdict(runs: Sequence[ComparedRun], ranked: Sequence[ComparedRun]) -> str:
    completed = sum(run.result.status == Status.COMPLETED for run in runs)
    text = f"{completed:,} of {counted(len(runs), 'run')} completed."
    if ranked and (criterion := _criterion(ranked[0])):
        value = _best(ranked[0])["value"]
        winners = [run for run in ranked if _best(run)["value"] == value]
        among = "" if len(ranked) == len(runs) else f" among the {len(ranked):,} runs that chose a round by it"
        where = f"run {_name(winners[0])}" if len(winners) == 1 else _numbers(winners)
        text += f" The {extreme(*criterion)}{among} is {number(value)}, in {where}."
    return text


def _outcomes(runs: Sequence[ComparedRun]) -> Iterator[str]:
    head = ["workflow", "rounds", "time", "last", "best"]
    of_run = ["run", "status", *["privacy"] * any(run.result.privacy for run in runs)]
    rows: list[list[str | None]] = []
    for run in runs:
        status = outcome(run.result.status).removeprefix("was ")
        facts = [_name(run), status, _privacy(run)][: len(of_run)]
        for index, row in enumerate(training_table(run.result)[1:] or [[]]):
            start = [""] * len(facts) if index else facts
            rows.append([*start, *row, *[None] * (len(head) - len(row))])
    if not any(row[len(of_run)] for row in rows):  # as with studies
        head, rows = [], [row[: len(of_run)] for row in rows]
    yield _table("Outcomes", [*of_run, *head], rows, "prose runs")
    if "privacy" in of_run:
        yield element("p", "Each epsilon is for that run alone. Runs on the same patients cost more together.", "note")
    failures = [[_name(run), failure_line(run.result)] for run in runs if run.result.error]
    yield _table("Runs that ended early", ["run", "why"], failures, "prose runs")
    warned: dict[str, dict[int, ComparedRun]] = defaultdict(dict)
    for run in runs:
        for warning in run.result.warnings:
            warned[warning["message"]][run.number] = run
    warnings = [[_numbers(list(which.values())), message] for message, which in warned.items()]
    yield table("Warnings", ["in", "warning"], warnings, "prose runs")
    if recovered := [run for run in runs if run.result.events]:
        yield element("p", f"For the faults and recoveries of {_numbers(recovered)}, see the run's own report.", "note")


def _privacy(run: ComparedRun) -> str:
    if (privacy := run.result.privacy) is None:
        return "not private"
    epsilon, delta = rounded_up(privacy["epsilon"]), rounded_up(privacy["delta"])
    return f"epsilon {epsilon}, delta {delta}, for each {label(privacy['unit'])}"


def _settings(runs: Sequence[ComparedRun], differing: dict[str, list[str]]) -> Iterator[str]:
    note = "A result does not record the sites' data, so that may differ too."
    if any(lacks_settings(run.result) for run in runs):
        note += f" Release 0.1.0 recorded only the settings that were overridden: the others are {UNKNOWN}."
    yield element("h2", "Settings")
    if not differing:
        yield element("p", f"No recorded setting differs. {note}")
    elif len(differing) > len(runs):  # the longer side runs down the page
        rows = [[key, *values] for key, values in differing.items()]
        yield _table("Settings that differ", ["setting", *map(_name, runs)], rows, "prose runs", note)
    else:
        rows = [list(row) for row in zip(map(_name, runs), *differing.values(), strict=True)]
        yield _table("Settings that differ", ["run", *differing], rows, "prose runs", note)


def _curves(runs: Sequence[ComparedRun], leading: Sequence[ComparedRun], leading_are: str) -> Iterator[str]:
    """A figure for each measure, beginning with those that chose the best rounds, and that most runs have."""
    colors = {run.number: index for index, run in enumerate(sorted(leading, key=lambda run: run.number))}
    keys = _key_metrics(runs)
    counts = Counter(measure for run in runs for measure in run.curves)
    for kind, title in _TITLES.items():
        measures = [measure for measure in counts if measure.kind == kind]
        measures.sort(key=lambda measure: (measure.metric not in keys, -counts[measure]))
        for measure in measures[:_METRICS]:
            lines = [line for run in runs for line in _lines(run, measure, colors.get(run.number))]
            notes = [_NOTES.get(kind, "")]
            if any(line.best for line in lines if line.color is not None):
                notes.append("A star is a run's best round.")
            if any(
                ALONE in w and w["name"] in run.curves.get(measure, ()) for run in runs for w in run.result.workflows
            ):
                notes.append("A dotted line is that of one site that trained alone.")
            if any(line.color is None for line in lines):
                notes.append(f"The {leading_are} {len(leading)} runs have colours. Point at a grey line for its name.")
            if lacking := [run for run in runs if measure not in run.curves]:
                notes.append(f"Not in {_numbers(lacking)}.")
            yield plot(title.format(label(measure.metric)), figures.overlay(lines), " ".join(notes))
        if rest := [label(measure.metric) for measure in measures[_METRICS:]]:
            yield element("p", f"Not drawn: {listing(rest)}.", "note")


def _key_metrics(runs: Sequence[ComparedRun]) -> set[str]:
    return {run.training["best"]["metric"] for run in runs if run.training and run.training.get("best")}


def _lines(run: ComparedRun, measure: Measure, color: int | None) -> Iterator[figures.Line]:
    """A line for each of the run's workflows that has the measure."""
    by_workflow = run.curves.get(measure, {})
    for workflow in run.result.workflows:
        if (series := by_workflow.get(workflow["name"])) is None:
            continue
        name = f"{run.number}: {label(run.name, 24)}" + f" ({label(workflow['name'], 16)})" * (len(by_workflow) > 1)
        best = workflow.get("best")
        star = None
        if best and measure == Measure("scores", best["metric"]):  # it lies on the curve, as in the run's own report
            star = next(((best["round"], y) for x, y in series if x == best["round"] and y is not None), None)
        dash = (
            "dot" if ALONE in workflow else "dash" if len(by_workflow) > 1 and workflow is not run.training else "solid"
        )
        yield figures.Line(name, series, color, star, dash)


def _baselines(runs: Sequence[ComparedRun]) -> Iterator[str]:
    """If any run has trained alone: for each metric, what each site scores alone and together in each run."""
    scored = [(run, site_scores(run.result)) for run in runs]
    keys = _key_metrics(runs)
    names = dict.fromkeys(metric for _, scores in scored for metric in scores.models[ALONE])
    metrics = sorted(names, key=lambda metric: metric not in keys)
    for metric in metrics[:_GAIN_METRICS]:
        found = [
            (run, model, values[metric], scores.tallies.get(metric) if model == TOGETHER else "")
            for run, scores in scored
            for model, values in scores.models.items()
            if metric in values
        ]
        everyone = list(dict.fromkeys(site for _, _, values, _ in found for site in values))
        sites = everyone[:_SITES]
        rows = [
            [_name(run), model, *(None if values.get(site) is None else number(values[site]) for site in sites), tally]
            for run, model, values, tally in found
        ]
        note = f"Each site's score on its own data, in the run's last evaluation. {CHANCE}"
        note += f" The first {_SITES} of {len(everyone):,} sites." * (len(everyone) > _SITES)
        head = ["run", "trained", *(label(site, 20) for site in sites), "sites that gain"]
        yield _table(f"{label(metric)} at each site", head, rows, note=note)
    for which in dict.fromkeys(scores.which for _, scores in scored if metrics and scores.which):
        alike = [run for run, scores in scored if scores.which == which]
        yield element("p", f"{_numbers(alike).capitalize()}. {which}", "note")
    if rest := [label(metric) for metric in metrics[_GAIN_METRICS:]]:
        yield element("p", f"Not shown: {listing(rest)}.", "note")


def _evaluations(runs: Sequence[ComparedRun]) -> Iterator[str]:
    """For each evaluating workflow, a table of the finished models' scores over all sites."""
    scored: dict[str, list[tuple[ComparedRun, str, dict[str, float]]]] = {}
    for run in runs:
        for workflow in run.result.workflows:
            for model in MODELS if has_shared_model(run.result) else ():
                if values := _overall(workflow, model):
                    scored.setdefault(workflow["name"], []).append((run, model, values))
    for name, entries in scored.items():
        metrics = [metric for metric, _ in Counter(key for *_, values in entries for key in values).most_common()]
        models = list(dict.fromkeys(model for _, model, _ in entries))
        columns = [(metric, model) for metric in metrics[:_METRICS] for model in models]
        rows: dict[str, list[str | None]] = {}
        for run, model, values in entries:
            row = rows.setdefault(_name(run), [None] * len(columns))
            for metric in values.keys() & set(metrics[:_METRICS]):
                row[columns.index((metric, model))] = number(values[metric])
        note = f"Not shown: {listing([*map(label, metrics[_METRICS:])])}." * (len(metrics) > _METRICS)
        head = ["run", *(f"{label(metric)} of {model}" for metric, model in columns)]
        yield _table(f"{label(name)}, over all sites", head, [[run, *row] for run, row in rows.items()], note=note)


def _studies(runs: Sequence[ComparedRun]) -> Iterator[str]:
    """For each study, the tables of the runs that have it, one below the other."""
    having: dict[str, list[ComparedRun]] = defaultdict(list)
    for run in runs:
        for workflow in filter(is_study, run.result.workflows):
            having[workflow["name"]].append(run)
    shown = {run.number: run for which in having.values() for run in which[:_STUDY_RUNS]}
    studies = {place: studies_of(run.result) for place, run in shown.items()}
    for name, which in having.items():
        yield element("h2", label(name))
        for run in which[:_STUDY_RUNS]:
            yield element("h3", f"Run {_name(run)}")
            yield from main_tables(name, studies[run.number])
        note = "Each run's own report has the figures, and says what was withheld."
        if rest := which[_STUDY_RUNS:]:
            note += f" Not shown: {_numbers(rest)}."
        yield element("p", note, "note")


def _overall(workflow: dict[str, Any], model: str) -> dict[str, Any]:
    pooled = workflow.get("pooled", {}).get(model)
    if "examples" in workflow:  # a secure job has only these totals
        return pooled or {}
    return weighted((row[model] for row in workflow.get("evaluations", {}).values() if model in row), pooled)
