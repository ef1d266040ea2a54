"""The entries for a site's own log, which take the place of what a secure job does not tell the server."""

import logging

from ..execution.calls import Call
from ..protocol.events import Logged, Warned
from ..protocol.messages import LogLine
from ..workflow.records import Score

WARNINGS_STAY = "it has warnings, which a secure job keeps in the site's log.jsonl"
"""What leaves in place of a warning, whose text may hold a figure."""


def entry_for_score(call: Call, workflow: str, score: Score) -> LogLine:
    """The count, the metrics and the time of one task."""
    figures = {
        "examples": score.examples,
        **{f"metrics.{name}": value for name, value in score.metrics.items()},
        **{f"seconds.{name}": value for name, value in score.seconds.items()},
    }
    return LogLine(logging.INFO, f"result of {call.task}", {"workflow": workflow, "round": call.round, **figures})


def entry_for_value(value: Logged) -> LogLine:
    fields = {key: getattr(value, key) for key in ("workflow", "round", "name", "value", "step")}
    return LogLine(logging.INFO, "logged", fields)


def entry_for_warning(warning: Warned) -> LogLine:
    return LogLine(logging.WARNING, warning.message, {"workflow": warning.workflow, "round": warning.round})
