"""Made-up outputs of the four studies, and a result's folder that holds them."""

import math

from ccwf.protocol.events import ModelFile, RoundFinished, WorkflowStarted
from ccwf.protocol.results import output_name
from ccwf.report.recorder import enter_results
from ccwf.report.result import JobResult
from ccwf.report.result_file import write_result
from ccwf.storage.receipts import result_path
from ccwf.storage.stored_outputs import write_output
from ccwf.workflow.output_codec import pack_output
from ccwf.workflow.records import Round
from tests.report.story import COMPLETED, STARTED, document_of


def numbers(mean, missing=0):
    quantiles = {"0.05": None, "0.25": mean - 6, "0.5": mean + 1, "0.75": mean + 7, "0.95": None}
    histogram = {"edges": [None, 50.0, 55.0, 60.0, 70.0, None], "counts": [20, 12, 31, 40, 9]}
    return {
        "count": 100,
        "missing": missing,
        "mean": mean,
        "std": 9.125,
        "quantiles": quantiles,
        "histogram": histogram,
    }


def statistics(number="age", factor="stage", levels=("I", "II"), groups=("male", "female")):
    def group(rows, mean, counts):
        counted = {"count": rows, "missing": 0, "levels": dict(zip(levels, counts, strict=True))}
        return {"rows": rows, "columns": {number: numbers(mean), "loss": numbers(-1 / 3, None), factor: counted}}

    return group(200, 62.44, [150, 50]) | {
        "correlations": {number: {number: 1.0, "loss": -0.25}, "loss": {number: -0.25, "loss": 1.0}},
        "by": "sex",
        "groups": {groups[0]: group(120, 63.0, [90, 30]), groups[1]: group(80, 61.0, [None, None])},
        "withheld": [{"what": f"the counts of {factor}", "why": "fewer than 5 rows"}],
    }


def term(low, high, p=0.04):
    return {"estimate": (low + high) / 2, "std_error": (high - low) / 3.92, "p": p, "low": low, "high": high}


def fit(family="binomial", number="age", factor="sex", levels=("male", "female"), **more):
    terms = {} if family == "cox" else {"Intercept": term(-3.0, -1.0)}
    terms |= {number: term(0.0, math.log(4), 1e-9), f"{factor}[{levels[1]}]": term(math.log(0.25), 0.0)}
    names = (
        {"time": "days", "event": "died", "events": 150} if family == "cox" else {"outcome": "ill", "deviance": 80.5}
    )
    counts = {"family": family, "rows": 200, "dropped": 12, "withheld": []}
    return counts | names | {"coefficients": terms, "reference": {factor: levels[0]}} | more


def curve(at_risk, events):
    survival = [
        math.prod(1 - d / n for d, n in zip(events[: i + 1], at_risk, strict=False)) for i in range(len(events))
    ]
    bands = {"low": [0.8 * share for share in survival], "high": [share**0.7 for share in survival]}
    times = [100.0, 200.0, 400.0][: len(events)]
    return {"time": times, "at_risk": at_risk, "exposed": at_risk, "events": events, "survival": survival} | bands


def kaplan_meier(groups=("male", "female", "other")):
    curves = [curve([120, 60], [48, 30]), curve([80, 70, 50], [10, 7, 10]), None]
    test = {"statistic": 10.25, "df": 1, "p": 0.00137, "groups": list(groups[:2])}
    return {"groups": dict(zip(groups, curves, strict=True)), "log_rank": test, "withheld": []}


def result_with(directory, *studies):
    """The result of a job whose workflows are these triples of a name, a `use` and an output."""
    events, files = [], {}
    for index, (name, use, output) in enumerate(studies):
        events += [WorkflowStarted(name, use, 0, 1), RoundFinished(name, 0, 0.5, Round())]
        path = result_path(directory, output_name(index))
        path.parent.mkdir(parents=True, exist_ok=True)
        files[output_name(index)] = ModelFile(write_output(pack_output(name, output), path), ("a",), 0)
    document = document_of(STARTED, *events, COMPLETED)
    enter_results(document, files)
    write_result(document, directory)
    return JobResult.load(directory)


def all_four(directory):
    outputs = {"statistics": statistics(), "glm": fit(), "cox": fit("cox"), "kaplan_meier": kaplan_meier()}
    return result_with(directory, *((use, use, output) for use, output in outputs.items()))
