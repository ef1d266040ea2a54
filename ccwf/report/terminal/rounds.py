"""How the progress displays word a round."""

from ...protocol import events
from ...workflow.records import Round
from ..text import metric_list


def round_name(workflow: events.WorkflowStarted, round: int) -> str:
    """The round's number as results and errors give it, then its place in the workflow, if its length is known."""
    place = round - workflow.start_round + 1
    return f"round {round} ({place}/{workflow.num_rounds})" if place <= workflow.num_rounds else f"round {round}"


def round_metrics(record: Round, limit: int) -> str:
    """The scores of the round's model or, in a job without `evaluate`, what training reported."""
    if metrics := record.metrics:
        return metric_list(metrics, limit)
    metrics = Round(scores=record.contributors, score_total=record.training_total).metrics
    return f"training {metric_list(metrics, limit)}" if metrics else ""
