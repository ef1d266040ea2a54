"""What is said when a job has ended, as plain text."""

import math
import os
import unicodedata
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...console.text import label, printable
from ...protocol.events import Status
from ...workflow.records import Round, Score
from ..paths import FILE_NAME, REPORT_NAME
from ..recorded_result import RecordedResult, model_files
from ..text import counted, counted_sites, duration, extreme, metric_list, notice_line, number

_WIDTH = 100
_MATRICES_SHOWN = 3
_ROWS_SHOWN = 10


def summary(result: RecordedResult) -> str:
    """Everything but the cause of a failure, which is `failure_line`'s. It does not end in a newline."""
    blocks = [[f"Job {label(result.name)} {outcome(result.status)} ({sites_of(result)})."]]
    if rows := [training_row(workflow) for workflow in result.workflows if workflow.get("rounds")]:
        blocks.append(_table([["workflow", "rounds", "time", "last", "best"], *rows], numeric=(1, 2)))
    for workflow in result.workflows:
        blocks += _evaluation(workflow)
    if notices := [notice_line(e["kind"], e["site"], e["round"], e["detail"]) for e in result.events]:
        blocks.append(["Notices:", *_first(notices)])
    if warnings := warning_lines(result.warnings):
        blocks.append(["Warnings:", *_first(warnings)])
    blocks.append(_table(list(_places(result))))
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
    """Those about the whole job come first, so that many sites' warnings cannot hide them."""
    ordered = sorted(warnings, key=lambda warning: warning["site"] is not None)
    return [notice_line(w["workflow"], w["site"], w["round"], w["message"]) for w in ordered]


def is_simulated(result: RecordedResult) -> bool:
    """Whether a server ran the job on sites that it only simulates."""
    return bool(result.provenance.get("simulated"))


def sites_of(result: RecordedResult) -> str:
    return counted_sites(result.sites, is_simulated(result))


def outcome(status: str) -> str:
    known: dict[str, str] = {Status.COMPLETED: "completed", Status.ABORTED: "was aborted"}
    return known.get(status, "failed" if status.startswith("FINISHED:") else "has not finished")


def training_row(workflow: dict[str, Any]) -> list[str]:
    rounds, best = workflow["rounds"], workflow.get("best")
    last = metric_list(rounds[-1]["metrics"], 2, first=best["metric"] if best else None)
    if not last and (trained := weighted(rounds[-1]["contributors"].values())):
        last = f"training {metric_list(trained, 2)}"
    return [
        label(workflow["name"]),
        f"{len(rounds):,}",
        duration(sum(entry["seconds"] or 0 for entry in rounds)),
        last or "-",
        f"{extreme(best['metric'], workflow.get('best_mode'))} {number(best['value'])} (round {best['round']})"
        if best
        else "-",
    ]


def _evaluation(workflow: dict[str, Any]) -> Iterator[list[str]]:
    name, evaluations = label(workflow["name"]), workflow.get("evaluations", {})
    scores = (score for row in evaluations.values() for score in row.values())
    metrics = list(dict.fromkeys(metric for score in scores for metric in score["metrics"]))
    for metric in metrics[:_MATRICES_SHOWN]:
        yield [f"{name}: {label(metric)} of each model (rows) at each site (columns)", *_matrix(evaluations, metric)]
    if len(metrics) > _MATRICES_SHOWN:
        yield [f"{name}: {FILE_NAME} has {counted(len(metrics) - _MATRICES_SHOWN, 'more metric')}."]
    if evaluations and not metrics:
        yield [f"{name}: no site reported a metric."]
    if absent := [f"{label(model)}: {printable(why)}" for model, why in workflow.get("absent", {}).items()]:
        yield [f"{name}: models that were not scored:", *_first(absent)]


def _matrix(evaluations: dict[str, dict[str, Any]], metric: str) -> list[str]:
    """The means are over all sites, also where only some of them fit."""
    models = list(dict.fromkeys(model for row in evaluations.values() for model in row))
    own = [model for model in models if model not in ("last", "best")]
    shown = [*own[:_ROWS_SHOWN], *(model for model in ("last", "best") if model in models)]
    sites = list(evaluations)[: _WIDTH // 8]
    rows = [["model", *(label(site, 16) for site in sites), "overall", "site mean"]]
    for model in shown:
        scores = {site: row[model] for site, row in evaluations.items() if _has(row.get(model), metric)}
        means = weighted(scores.values()), weighted(score | {"examples": 1} for score in scores.values())
        cells = [number(scores[site]["metrics"][metric]) if site in scores else "-" for site in sites]
        rows.append([label(model, 24), *cells, *(number(mean[metric]) if scores else "-" for mean in means)])
    while _width((lines := _table(rows, numeric=range(1, len(rows[0]))))[0]) > _WIDTH and sites:
        sites.pop()
        rows = [row[:-3] + row[-2:] for row in rows]
    if len(sites) < len(evaluations) or len(shown) < len(models):
        part = f"{len(shown)} of {len(models):,} models at {len(sites)} of {len(evaluations):,} sites"
        lines.append(f"Shown: {part}. The means cover all sites; {FILE_NAME} has the rest.")
    return lines


def _has(score: dict[str, Any] | None, metric: str) -> bool:
    return score is not None and score["examples"] > 0 and metric in score["metrics"]


def weighted(scores: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Averaged as a round's metrics are, so that the figures for one model agree."""
    records = (
        Score(score["examples"], {name: math.nan if v is None else v for name, v in score["metrics"].items()})
        for score in scores
    )
    return Round(scores={str(index): record for index, record in enumerate(records)}).metrics


def _places(result: RecordedResult) -> Iterator[list[str]]:
    if result.directory is None:
        return
    yield ["Result:", _short(result.directory / FILE_NAME)]
    if (report := result.directory / REPORT_NAME).is_file():
        yield ["Report:", _short(report)]
    for which in ("last", "best"):
        if paths := model_files(result, which):
            yield [f"{which.title()} model:", _short(paths[0])]
    if (sites := result.directory / "sites").is_dir():
        yield ["Site logs:", _short(sites / ((result.error or {}).get("site") or "*") / "log.jsonl")]
    if (server := result.directory / "server" / "log.jsonl").is_file():
        yield ["Server log:", _short(server)]


def _short(path: Path) -> str:
    with suppress(OSError):  # the current directory may be gone
        return printable(min(str(path), os.path.relpath(path.resolve()), key=len))
    return printable(str(path))


def _first(lines: list[str]) -> list[str]:
    rest = [f"and {len(lines) - _ROWS_SHOWN:,} more in {FILE_NAME}"] if len(lines) > _ROWS_SHOWN else []
    return [f"  {line}" for line in lines[:_ROWS_SHOWN] + rest]


def _table(rows: list[list[str]], numeric: Container[int] = ()) -> list[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - _width(cell))
        return space + cell if column in numeric else cell + space

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def _width(text: str) -> int:
    """In terminal columns."""
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
