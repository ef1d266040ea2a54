"""The summary of a job that has ended, as plain text. The HTML report takes some of its wording from here."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...console.tables import aligned, width_of
from ...console.text import label, printable
from ...job.integration import integration_of
from ...protocol.events import Status
from ...protocol.results import ALONE, MODELS
from ...storage.local_copies import SITES
from ...storage.receipts import model_path, shared_path
from ...storage.site_files import PLACE, has_files
from ...workflow.records import Round, Score
from ..baselines import ModelNames
from ..paths import FILE_NAME, REPORT_NAME, TABLES
from ..privacy import privacy_claim
from ..recorded_result import RecordedResult, model_files, output_folders
from ..studies.as_text import study_lines
from ..studies.load import is_study, studies_of
from ..text import counted, counted_sites, duration, extreme, metric_list, notice_line, number
from .baselines import baseline_blocks

_WIDTH = 100  # columns of a terminal that a matrix of scores may take
_MATRICES_SHOWN = 3
_ROWS_SHOWN = 10
_PRINTED_LINES = 20
_PRINTED_BYTES = 2**15  # that are read for them
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
ONLY_TOTALS = "It is a secure job, so all figures are totals over the sites."
_TRAINING_HEAD = ("workflow", "rounds", "time", "last", "best")


def summary(result: RecordedResult) -> str:
    """The job's outcome, scores, notices and files, with no final newline. `failure_line` gives a failure's cause."""
    blocks = [[f"Job {label(result.name)} {outcome(result.status)} ({sites_of(result)})."]]
    if result.provenance.get("secure"):
        blocks[0].append(ONLY_TOTALS)
    if start := where_it_started(result):
        blocks[0].append(start)
    if claim := privacy_claim(result):
        blocks[0] += [claim.guarantee, *(f"- {condition}" for condition in claim.conditions)]
    blocks += _printed(result)
    head, *rows = training_table(result)
    if rows:
        blocks.append(aligned([head, *rows], right=(1, 2)))
    for workflow in result.workflows:
        blocks += _evaluation(workflow, ModelNames(result, workflow))
    blocks += baseline_blocks(result)
    blocks += ([*study_lines(name, exhibits)] for name, exhibits in studies_of(result).shown.items())
    if notices := [notice_line(e["kind"], e["site"], e["round"], e["detail"]) for e in result.events]:
        blocks.append(["Notices:", *_first(notices)])
    if warnings := warning_lines(result.warnings):
        blocks.append(["Warnings:", *_first(warnings)])
    blocks.append(aligned(list(_places(result))))
    return "\n\n".join("\n".join(block) for block in blocks)


def failure_line(result: RecordedResult) -> str:
    """Where and why the job ended early."""
    line = f"{'Simulated job' if is_simulated(result) else 'Job'} {outcome(result.status)}"
    error = result.error or {}
    places = [
        f"in {label(error['workflow'])}" if error.get("workflow") else "",
        "" if error.get("round") is None else f"{'' if error.get('workflow') else 'in '}round {error['round']}",
        f"at {label(error['site'], 100)}" if error.get("site") else "",
    ]
    line = f"{line} {', '.join(filter(None, places))}".rstrip()
    return f"{line}: {printable(error['message'])}" if error.get("message") else f"{line}."


def warning_lines(warnings: Iterable[dict[str, Any]]) -> list[str]:
    """A line for each warning. Those about the whole job come first, so that many sites' warnings cannot hide them."""
    ordered = sorted(warnings, key=lambda warning: warning["site"] is not None)
    return [notice_line(w["workflow"], w["site"], w["round"], w["message"]) for w in ordered]


def is_simulated(result: RecordedResult) -> bool:
    """Whether a server ran the job on sites that it only simulates."""
    return bool(result.provenance.get("simulated"))


def has_outputs(result: RecordedResult) -> bool:
    return any("output" in workflow for workflow in result.workflows)


def sites_of(result: RecordedResult) -> str:
    return counted_sites(result.sites, is_simulated(result))


def outcome(status: str) -> str:
    """A status as the words that follow "Job"."""
    known: dict[str, str] = {Status.COMPLETED: "completed", Status.ABORTED: "was aborted"}
    return known.get(status, "failed" if status.startswith("FINISHED:") else "has not finished")


def training_table(result: RecordedResult) -> list[list[str]]:
    """The head, and a row for each workflow that has rounds. A job with outputs and no model gets no empty column."""
    rows = [
        _training_row(workflow) for workflow in result.workflows if workflow.get("rounds") and not is_study(workflow)
    ]
    columns = len(_TRAINING_HEAD)
    if has_outputs(result) and not any(result.models.values()):
        while columns > 3 and all(row[columns - 1] == "-" for row in rows):
            columns -= 1
    return [row[:columns] for row in (list(_TRAINING_HEAD), *rows)]


def _training_row(workflow: dict[str, Any]) -> list[str]:
    rounds = workflow["rounds"]
    best = workflow.get("best")
    last = metric_list(rounds[-1]["metrics"], 2, first=best["metric"] if best else None)
    if not last and (trained := overall_values(rounds[-1], "contributors")):
        last = f"training {metric_list(trained, 2)}"
    if "alone" in workflow:
        last = "each site has its own model"
    return [
        label(workflow["name"]),
        f"{len(rounds):,}",
        duration(sum(entry["seconds"] or 0 for entry in rounds)),
        last or "-",
        f"{extreme(best['metric'], workflow.get('best_mode'))} {number(best['value'])} (round {best['round']})"
        if best
        else "-",
    ]


def _printed(result: RecordedResult) -> Iterator[list[str]]:
    """The last lines that the job's own program has printed, if that is where it gives its results."""
    name = integration_of(result.provenance.get("layout") or "").printed_file
    for folder in output_folders(result).values() if name else ():
        try:
            with (folder / name).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _PRINTED_BYTES))
                text = file.read().decode(errors="replace")
        except OSError:
            continue
        # Of a line that a progress bar has redrawn, only the last state is shown.
        lines = [line.rstrip().rpartition("\r")[2] for line in _COLOUR.sub("", text).split("\n")]
        if lines := [f"  {label(line.expandtabs(4), 2 * _WIDTH)}" for line in lines if line][-_PRINTED_LINES:]:
            yield [f"The end of {_short(folder / name)}:", *lines]


def _evaluation(workflow: dict[str, Any], names: ModelNames) -> Iterator[list[str]]:
    """The blocks of lines about a workflow's evaluations: a matrix for each of the first metrics."""
    name = label(workflow["name"])
    evaluations = workflow.get("evaluations", {})
    scores = (score for row in evaluations.values() for score in row.values())
    metrics = list(dict.fromkeys(metric for score in scores for metric in score["metrics"]))
    for metric in metrics[:_MATRICES_SHOWN]:
        matrix = _matrix(evaluations, workflow.get("pooled", {}), metric, names)
        yield [f"{name}: {label(metric)} of each model (rows) at each site (columns)", *matrix]
    if len(metrics) > _MATRICES_SHOWN:
        yield [f"{name}: {FILE_NAME} has {counted(len(metrics) - _MATRICES_SHOWN, 'more metric')}."]
    if metrics and (legend := [[f"  {kind}", meaning] for kind, meaning in names.legend()]):
        yield [f"{name}: the models", *aligned(legend)]
    if evaluations and not metrics:
        yield [f"{name}: no site reported a metric."]
    if "examples" in workflow:
        yield [f"{name}: each model over all sites", *_totals(workflow)]
    if absent := [f"{label(model)}: {printable(why)}" for model, why in workflow.get("absent", {}).items()]:
        yield [f"{name}: models that were not scored:", *_first(absent)]


def where_it_started(result: RecordedResult) -> str | None:
    """A sentence that names the other job's model which the job started from, if it did."""
    if not (start := result.provenance.get("start_from")):
        return None
    round = "" if start["round"] is None else f" (round {start['round']})"
    return f"It started from the {label(start['model'])} model of job {label(start['job_id'])}{round}."


def total_rows(workflow: dict[str, Any]) -> list[list[str]]:
    """A secure evaluation as a table with a column for each model: its head, the examples, and the metrics."""
    pooled = workflow["pooled"]
    names = dict.fromkeys(name for metrics in pooled.values() for name in metrics)
    rows = [["", *(label(model, 24) for model in pooled)]]
    rows.append(["examples", *(f"{count:,}" if count else "-" for count in map(workflow["examples"].get, pooled))])
    cells = ([number(metrics[name]) if name in metrics else "-" for metrics in pooled.values()] for name in names)
    return rows + [[label(name), *row] for name, row in zip(names, cells, strict=True)]


def _totals(workflow: dict[str, Any]) -> list[str]:
    head, examples, *metrics = total_rows(workflow)
    lines = aligned([head, examples, *metrics[:_ROWS_SHOWN]], right=range(1, len(head)))
    if len(metrics) > _ROWS_SHOWN:
        lines.append(f"{FILE_NAME} has {counted(len(metrics) - _ROWS_SHOWN, 'more metric')}.")
    return lines


def _matrix(
    evaluations: dict[str, dict[str, Any]], pooled: dict[str, dict[str, Any]], metric: str, names: ModelNames
) -> list[str]:
    """The lines of a table of each model's score at each site. Its means cover all sites, even if only some fit."""
    models = list(dict.fromkeys(model for row in evaluations.values() for model in row))
    own = [model for model in models if model not in MODELS]
    shown = [*own[:_ROWS_SHOWN], *(model for model in MODELS if model in models)]
    sites = list(evaluations)[: _WIDTH // 8]
    rows = [["model", *(label(site, 16) for site in sites), "overall", "site mean"]]
    for model in shown:
        scores = {site: row[model] for site, row in evaluations.items() if _has(row.get(model), metric)}
        overall = weighted(scores.values(), pooled.get(model))
        site_mean = weighted(score | {"examples": 1} for score in scores.values())
        cells = [number(scores[site]["metrics"][metric]) if site in scores else "-" for site in sites]
        means = [
            number(mean[metric]) if scores and not names.stayed_at_home(model) else "-" for mean in (overall, site_mean)
        ]
        rows.append([label(names.name(model), 32), *cells, *means])
    while sites and width_of(rows) > _WIDTH:
        sites.pop()
        rows = [row[:-3] + row[-2:] for row in rows]  # without the last site's column
    lines = aligned(rows, right=range(1, len(rows[0])))
    if len(sites) < len(evaluations) or len(shown) < len(models):
        part = f"{len(shown)} of {len(models):,} models at {len(sites)} of {len(evaluations):,} sites"
        lines.append(f"Shown: {part}. The means cover all sites; {FILE_NAME} has the rest.")
    return lines


def _has(score: dict[str, Any] | None, metric: str) -> bool:
    return score is not None and score["examples"] > 0 and metric in score["metrics"]


def overall_values(entry: dict[str, Any], key: str) -> dict[str, float]:
    """The overall values of a round's "scores" or "contributors". In a secure job they are all that it has."""
    if entry.get("own_models"):
        return {}
    pooled = entry["metrics"] if key == "scores" else entry.get("pooled_training", {})
    if not entry[key]:
        return {name: math.nan if value is None else value for name, value in pooled.items()}
    return weighted(entry[key].values(), pooled)


def weighted(scores: Iterable[dict[str, Any]], pooled: Mapping[str, float | None] | None = None) -> dict[str, float]:
    """The scores' overall values: those that the result gives as `pooled`, and else the means by examples.

    `Round` computes the means, so that they agree with a round's metrics.
    """
    records = (
        Score(score["examples"], {name: math.nan if v is None else v for name, v in score["metrics"].items()})
        for score in scores
    )
    means = Round(scores={str(index): record for index, record in enumerate(records)}).metrics
    return means | {name: math.nan if v is None else v for name, v in (pooled or {}).items() if name in means}


def _places(result: RecordedResult) -> Iterator[list[str]]:
    """A title and a path for each of the result's files that exists."""
    if result.directory is None:
        return
    yield ["Result:", _short(result.directory / FILE_NAME)]
    if (report := result.directory / REPORT_NAME).is_file():
        yield ["Report:", _short(report)]
    if (tables := result.directory / TABLES).is_dir():
        yield ["Tables:", _short(tables)]
    for name in MODELS:
        if paths := model_files(result, name):
            yield from _model_places(name, paths[0])
    if any("alone" in workflow for workflow in result.workflows):
        homes = [result.directory / SITES / site for site in result.sites]
        if any(model_path(home, ALONE).is_file() for home in homes):
            home = homes[0] if len(homes) == 1 else homes[0].with_name("*")
            yield ["Trained alone:", _short(model_path(home, ALONE))]
    for workflow, folder in output_folders(result).items():
        yield [f"Output of {label(workflow)}:", _short(folder)]
    if (sites := result.directory / "sites").is_dir():
        if any(has_files(sites / site) for site in result.sites):
            yield ["Site files:", _short(sites.joinpath("*", *PLACE))]
        yield ["Site logs:", _short(sites / ((result.error or {}).get("site") or "*") / "log.jsonl")]
    if (server := result.directory / "server" / "log.jsonl").is_file():
        yield ["Server log:", _short(server)]


def _model_places(name: str, path: Path) -> Iterator[list[str]]:
    """A simulated site that has a file of the shared tensors has its own whole model beside it."""
    home = path.parents[1]
    if path == shared_path(home, name) and home.parent.name == SITES:
        yield [f"{name.title()} models:", _short(model_path(home.with_name("*"), name))]
    else:
        yield [f"{name.title()} model:", _short(path)]


def _short(path: Path) -> str:
    """The path as it is, or from the current directory if that is shorter."""
    with suppress(OSError):  # the current directory may be gone
        return printable(min(str(path), os.path.relpath(path.resolve()), key=len))
    return printable(str(path))


def _first(lines: list[str]) -> list[str]:
    """The first few lines, indented, and a count of the rest."""
    rest = [f"and {len(lines) - _ROWS_SHOWN:,} more in {FILE_NAME}"] if len(lines) > _ROWS_SHOWN else []
    return [f"  {line}" for line in lines[:_ROWS_SHOWN] + rest]
