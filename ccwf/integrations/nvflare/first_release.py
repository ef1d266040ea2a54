"""A job that release 0.1.0 began goes on with the order of sites and the scoring that its first rounds had."""

import copy

from ...protocol.plan import Workflow

_AS_IT_WAS = {"site_order": "job", "evaluate_rounds": True, "weigh_scores_by_examples": True, "score_weights": None}


def as_in_first_release(workflow: Workflow) -> Workflow:
    """The workflow without those of NVFlare's settings that release 0.1.0 did not translate."""
    controller = copy.copy(workflow.controller)
    for argument, value in _AS_IT_WAS.items():
        if hasattr(controller, argument):
            setattr(controller, argument, value)
    return workflow._replace(controller=controller)
