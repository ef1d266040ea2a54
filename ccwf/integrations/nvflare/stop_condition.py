"""FedAvg's `stop_cond`, such as "accuracy >= 0.8", as the arguments that rank rounds and stop early."""

import math
import re

from ...config.tree import Node
from .components import Component, Config

_CONDITION = re.compile(r"(\S+) (>=|<=|>|<) ([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)")


def stopping(workflow: Component, server: Config) -> dict[str, Node]:
    """The arguments for the workflow's `stop_cond` and `patience`. They take the place of a selector's.

    As in NVFlare, the metric is averaged with the weights of the updates, and `patience` alone does nothing.
    """
    if not (text := workflow.values.get("stop_cond")):
        return {}
    place = workflow.at("stop_cond")
    if not (condition := _CONDITION.fullmatch(text)):
        form = "a metric, one of >=, >, <= and <, and a number, as in 'accuracy >= 0.8'"
        server.fault(place, f"stop_cond must be {form}, not {text!r:.80}.")
        return {}
    metric, comparison, number = condition.groups()
    rising = comparison.startswith(">")
    target = float(number)
    if not comparison.endswith("="):
        target = math.nextafter(target, math.inf if rising else -math.inf)
    texts = {
        "key_metric": metric,
        "key_metric_mode": "max" if rising else "min",
        "stop_at": repr(target),
        "require_key_metric": "false",
    }
    arguments = {name: Node(value, place.source, place.line, "str") for name, value in texts.items()}
    if workflow.values["patience"]:
        arguments["patience"] = workflow.given["patience"]
    if "aggregation_weights" in workflow.given:
        arguments["score_weights"] = workflow.given["aggregation_weights"]
    return arguments
