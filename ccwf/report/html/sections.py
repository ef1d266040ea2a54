"""What the HTML report says of a job, from top to bottom."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ...console.text import label
from ...errors import listing
from ...protocol.events import Status
from ...protocol.results import MODELS
from ...storage.receipts import output_folder
from ..baselines import ModelNames
from ..paths import FILE_NAME
from ..privacy import privacy_claim
from ..recorded_result import RecordedResult
from ..studies.as_html import study_section
from ..studies.load import is_study, studies_of
from ..terminal.summary import (
    ONLY_TOTALS,
    failure_line,
    is_simulated,
    outcome,
    overall_values,
    sites_of,
    total_rows,
    training_table,
    weighted,
    where_it_started,
)
from ..text import counted, duration, number
from . import figures
from .baselines import alone_table, gains_section
from .figures import Series
from .logged import logged_figure
from .markup import ROWS, element, plot, side_by_side, table

Entry: TypeAlias = dict[str, Any]
_T = TypeVar("_T")
_METRICS = 8  # of one kind that get a figure
_TIMES = {"train": "training", "transfer": "transfer", "wait": "waiting"}


def sections(result: RecordedResult) -> Iterator[str]:
    """The page's body, as pieces of HTML. Some may be empty."""
    yield element("h1", label(result.name, 100))
    yield _outcome(result)
    if result.provenance.get("secure"):
        yield element("p", ONLY_TOTALS)
    if start := where_it_started(result):
        yield element("p", start)
    if claim := privacy_claim(result):
        yield element("p", claim.guarantee)
        yield table("What that rests on", [], [[condition] for condition in claim.conditions], "prose")
    head, *trained = training_table(result)
    yield table("", head, trained, "prose totals")
    warnings = sorted(result.warnings, key=lambda warning: warning["site"] is not None)
    rows = [[w["workflow"], w["site"], w["round"], w["message"]] for w in warnings]
    yield table("Warnings", ["workflow", "site", "from round", "warning"], rows, "prose")
    studies = studies_of(result)
    yield from gains_section(result)
    for workflow in result.workflows:
        rounds = workflow.get("rounds", [])
        logged = [entry for entry in result.logged if entry["workflow"] == workflow["name"]]
        yield element("h2", label(workflow["name"]))
        if is_study(workflow):
            yield from study_section(workflow["name"], studies)
            continue
        if not (rounds or workflow.get("evaluations") or workflow.get("examples")):
            yield element("p", "This workflow finished no round.")
        if "output" in workflow:
            place = label(str(output_folder(Path(), workflow["name"])), 100)
            yield element("p", f"Its output is in {place} of the simulation's workspace, or of a download.")
        yield alone_table(result, workflow)
        yield side_by_side([*_learning(rounds, workflow.get("best")), *_logged(logged), *_total_work(rounds)])
        yield from _work(rounds, result.sites) if rounds else ()
        names = ModelNames(result, workflow)
        yield table("", ["model", "what it is"], list(names.legend()), "prose")
        yield from _evaluation(workflow.get("evaluations", {}), workflow.get("pooled", {}), names)
        if "examples" in workflow:
            head, *totals = total_rows(workflow)
            yield side_by_side([table("Each model, over all sites", head, totals)])
        yield table("Models that were not scored", ["model", "why"], list(workflow.get("absent", {}).items()), "prose")
    if result.events:
        yield element("h2", "Faults and recoveries")
        rows = [
            [_time(e["time"]), e["kind"].replace("_", " "), e["site"], e["round"], e["detail"]] for e in result.events
        ]
        yield table("", ["time (UTC)", "event", "site", "round", "detail"], rows, "prose")
    yield element("h2", "Provenance")
    yield table("", [], list(_provenance(result)), "facts")
    yield table("Settings", [], list(result.provenance.get("settings", {}).items()), "facts")
    yield table("Settings that differ from the job folder", [], list(result.provenance["overrides"].items()), "facts")


def _outcome(result: RecordedResult) -> str:
    if result.error:
        return element("p", failure_line(result), "outcome failed")
    text = f"Job {outcome(result.status)} on {sites_of(result)}."
    if result.events:
        text += f" See the {counted(len(result.events), 'event')} under Faults and recoveries."
    return element("p", text, "outcome completed" if result.status == Status.COMPLETED else "outcome")


def _learning(rounds: list[Entry], best: Entry | None) -> Iterator[str]:
    """A figure for each metric of the scores and of training, with a star at the best round."""
    for key, title in (("scores", "{} of each round's model"), ("contributors", "{} in training")):
        sites: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(list))
        overall: dict[str, Series] = defaultdict(list)
        for entry in rounds:
            for metric, value in overall_values(entry, key).items():
                overall[metric].append((entry["round"], value))
            for site, score in entry[key].items():
                for metric, value in score["metrics"].items() if score["examples"] else ():
                    sites[metric][site].append((entry["round"], value))
        stars = {}  # a star lies on the overall curve, even if the best round was chosen with other weights
        for entry in rounds:
            if best and key == "scores" and entry["round"] == best["round"]:
                stars[best["metric"]] = (entry["round"], entry["metrics"].get(best["metric"]))
        names = sorted(dict.fromkeys([*overall, *sites]), key=lambda name: name not in stars)
        for name in names[:_METRICS]:
            yield plot(title.format(label(name)), figures.curves(sites[name], overall[name], stars.get(name)))
        yield from _left_out(names)


def _logged(entries: list[Entry]) -> Iterator[str]:
    """A figure for each name that the job's code gave to `ctx.log`."""
    logs: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        logs[entry["name"]].append(entry)
    for name, log in list(logs.items())[:_METRICS]:
        yield plot(f"{label(name)}, as logged", *logged_figure(log))
    yield from _left_out(list(logs))


def _work(rounds: list[Entry], sites: list[str]) -> Iterator[str]:
    """The figures and tables of who contributed what, and where the time went."""
    examples: dict[str, Series] = defaultdict(list)
    spent: dict[str, dict[str, Series]] = {kind: defaultdict(list) for kind in _TIMES}
    slowest: dict[str, list[int]] = defaultdict(list)
    absent: dict[str, list[int]] = defaultdict(list)
    reasons: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in rounds:
        for site, score in entry["contributors"].items():
            examples[site].append((entry["round"], score["examples"]))
            for kind in _TIMES:
                spent[kind][site].append((entry["round"], score["seconds"].get(kind) or 0))
        if site := _slowest(entry):
            slowest[site].append(entry["round"])
        for site, why in entry["absent"].items():
            absent[site].append(entry["round"])
            reasons[site, why].append(str(entry["round"]))
    involved = [site for site in sites if site in examples or site in absent]
    numbers = [entry["round"] for entry in rounds]

    def heat(title: str, values: Mapping[str, Series], mark: str, marked: Mapping[str, list[int]]) -> str:
        chosen = set(sorted(involved, key=lambda site: -len(marked.get(site, ())))[:ROWS])
        rows = {site: values[site] for site in involved if site in chosen}
        figure = figures.by_round(rows, numbers, mark, marked, spans=values is examples)
        cut = f"{ROWS} of {len(involved):,} sites, preferring those most often {mark}." * (len(involved) > ROWS)
        if cut and figure.sentence:  # it has to hold for the sites that have no row, too
            figure.sentence = figures.unvarying([(site, values[site]) for site in involved])
        return plot(title, figure, cut)

    counts: dict[str, Series] = {key: [(e["round"], len(e[key])) for e in rounds] for key in ("contributors", "absent")}
    times = {name: [pair for series in spent[kind].values() for pair in series] for kind, name in _TIMES.items()}
    whole: Series = [(entry["round"], entry["seconds"]) for entry in rounds if entry["contributors"]]
    note = "Means over the contributors. Transfer and waiting count from a site's previous training."
    note += " The whole round also holds scoring and any queue for a worker."
    if examples:
        yield side_by_side(
            [
                heat("Examples from each site in a round", examples, "absent", absent),
                plot("Sites in each round", figures.bars(counts, whole=True)),
                heat("For whom each round waited: seconds of training", spent["train"], "slowest", slowest),
                plot("Where each round's seconds went", figures.bars(times, ("whole round", whole)), note),
            ]
        )
    absences = [[site, listing(when, 5), why] for (site, why), when in reasons.items()]
    yield table("Absences", ["site", "rounds", "why"], absences, "prose")
    totals = [
        [
            label(site),
            *(f"{count:,}" for count in (len(examples[site]), _total(examples[site]), len(slowest[site]))),
            *(duration(_total(spent[kind][site])) for kind in _TIMES),
        ]
        for site in sorted(involved, key=lambda site: (-len(slowest[site]), -_total(spent["train"][site])))
    ]
    head = ["site", "rounds", "examples", "slowest", *_TIMES.values()]
    yield table("Each site's totals", head, totals, note="Slowest counts the rounds in which the site trained longest.")


def _total_work(rounds: list[Entry]) -> Iterator[str]:
    """What stands in for `_work` in a secure job, which records no site's examples or times."""
    if examples := [(entry["round"], entry["examples"]) for entry in rounds if "examples" in entry]:
        seconds: Series = [(entry["round"], entry["seconds"]) for entry in rounds]
        yield plot("Examples in each round's training", figures.bars({"all sites": examples}, whole=True))
        yield plot("Seconds of each round", figures.bars({"whole round": seconds}))


def _slowest(entry: Entry) -> str | None:
    """The site that trained longest in a round."""
    seconds = {site: score["seconds"].get("train") or 0 for site, score in entry["contributors"].items()}
    return max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None


def _evaluation(evaluations: dict[str, Entry], pooled: dict[str, Entry], labels: ModelNames) -> Iterator[str]:
    """A heat map of each model's score at each site, for each metric, and a table of the models' means."""
    everyone = dict.fromkeys(model for row in evaluations.values() for model in row)
    common = [model for model in MODELS if model in everyone]
    own = [model for model in everyone if model not in common]
    models = _sample(own, ROWS - len(MODELS)) + common
    sites = _sample(list(evaluations), ROWS - 2)
    means = {m: weighted((row[m] for row in evaluations.values() if m in row), pooled.get(m)) for m in models}
    cells = {m: [weighted(filter(None, [evaluations[site].get(m)])) for site in sites] for m in models}
    names = list(dict.fromkeys(name for mean in means.values() for name in mean))
    means |= {model: {} for model in models if labels.stayed_at_home(model)}
    note = "Overall weights all sites by their examples."
    if pooled:
        note = "Overall pools each Sum, Mean and AUC, and weights other metrics by the sites' examples."
    if is_sample := len(models) < len(everyone) or len(sites) < len(evaluations):
        note += f" A sample: {len(models)} of {len(everyone):,} models at {len(sites)} of {len(evaluations):,} sites."

    def heat(name: str) -> str:
        values = [[*(cell.get(name) for cell in cells[model]), means[model].get(name)] for model in models]
        title = f"{label(name)} of each model (rows) at each site (columns)"
        figure = figures.matrix([*map(labels.name, models)], [*sites, "overall"], values)
        if is_sample:
            figure.sentence = ""  # the scores that are left out may differ
        return plot(title, figure, note)

    if shown := names[:_METRICS]:
        rows = [
            [label(labels.name(m)), *(number(means[m][name]) if name in means[m] else None for name in shown)]
            for m in models
        ]
        overall = table("Each model, overall", ["model", *map(label, shown)], rows, note=note)
        yield side_by_side([*map(heat, shown), overall, *_left_out(names)])


def _provenance(result: RecordedResult) -> Iterator[tuple[str, object]]:
    yield from (
        ("job id", result.job_id),
        ("status", result.status),
        ("simulated sites" if is_simulated(result) else "sites", listing(result.sites, ROWS)),
    )
    yield (
        "workflows",
        ", ".join(w["name"] + f" ({w['use']})" * (w["use"] != w["name"]) for w in result.workflows) or None,
    )
    for key, name in (("bundle", "bundle hash"), ("seed", "seed"), ("version", "ccwf version")):
        yield name, result.provenance[key]
    files = {f"{name} model": result.models.get(name) for name in MODELS}
    files |= {f"output of {workflow['name']}": workflow.get("output") for workflow in result.workflows}
    for title, file in files.items():
        if file:
            facts = [] if file.get("round") is None else [f"round {file['round']}"]
            facts += [f"SHA-256 {file['sha256']}"] if file["sha256"] else []
            yield title, ", ".join([*facts, f"at {listing(file['sites'], 4)}"])


def _left_out(names: list[str]) -> Iterator[str]:
    """A note that names the metrics which got no figure, if there are any."""
    if rest := [label(name) for name in names[_METRICS:]]:
        yield element("p", f"Not drawn, but in {FILE_NAME}: {listing(rest, 10)}.", "note")


def _sample(items: Sequence[_T], limit: int) -> list[_T]:
    """At most `limit` items, evenly spaced."""
    return [items[index * len(items) // limit] for index in range(limit)] if len(items) > limit else list(items)


def _total(series: Series) -> float:
    return sum(value or 0 for _, value in series)


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
