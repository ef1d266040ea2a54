"""How the progress displays word a round."""

import math
from collections import defaultdict

from ...console.text import label
from ...errors import listing
from ...protocol import events
from ...workflow.records import Round, Score
from ..text import metric_list, span


def round_name(workflow: events.WorkflowStarted, round: int) -> str:
    """The round's number as results and errors give it, then its place in the workflow, if its length is known."""
    place = round - workflow.start_round + 1
    return f"round {round} ({place}/{workflow.num_rounds})" if place <= workflow.num_rounds else f"round {round}"


def round_metrics(record: Round, limit: int) -> str:
    """The scores of the round's model or, in a job without `evaluate`, what training reported."""
    if record._is_of_several_models:
        return _spans(record.scores, limit) or _spans(record.contributors, limit, "training ")
    if metrics := record.metrics:
        return metric_list(metrics, limit)
    metrics = Round(scores=record.contributors, score_total=record.training_total).metrics
    return f"training {metric_list(metrics, limit)}" if metrics else ""


def _spans(scores: dict[str, Score], limit: int, kind: str = "") -> str:
    """The lowest and the highest of the sites' values of each metric."""
    values: dict[str, list[float]] = defaultdict(list)
    for score in scores.values():
        for name, value in score.metrics.items():
            if score.examples and math.isfinite(value):
                values[name].append(value)
    spans = [f"{label(name)} {span(found)}" for name, found in values.items()]
    return f"{kind}{listing(spans, limit)} by site" if spans else ""
