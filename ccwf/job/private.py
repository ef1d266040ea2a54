"""What a private job must be like, as far as that shows without running it.

A job is private if its workflows declare what they cost in differential privacy, with `privacy_cost`.
"""

from collections.abc import Iterable, Iterator, Sequence

from ..protocol.plan import Workflow, privacy_of
from ..workflow.executor import Executor
from ..workflow.privacy import PrivacyCost, cost_fault

_WITHOUT_NOISE = {
    "train": "updates and counts of examples",
    "evaluate": "metrics and counts of examples",
    "score": "the metrics by which rounds are ranked",
    "own_model": "a site's own model",
}


def costs_of(workflows: Iterable[Workflow]) -> tuple[PrivacyCost, ...]:
    """What each workflow of a checked job costs. It is empty unless the job is private."""
    return tuple(cost for workflow in workflows if (cost := privacy_of(workflow.controller)))


def workflow_faults(workflow: Workflow) -> Iterator[tuple[str, str]]:
    """Yield (argument, fault) for what does not go with the cost that a workflow declares, if it declares one."""
    controller = workflow.controller
    if (cost := controller.privacy_cost()) is None:
        return
    if fault := cost_fault(cost):
        yield "", f"the privacy cost of {workflow.name} is unsound: {fault}."
    if controller.min_clients:
        why = "since a site gives each noisy sum once, for one set of sites"
        yield "min_clients", f"a private job cannot have min_clients, {why}. Remove it: the job then needs every site."
    for need in sorted(controller.needs() & _WITHOUT_NOISE.keys()):
        why = f"since {_WITHOUT_NOISE[need]} would leave without noise"
        yield "", f"{workflow.name} is private, and so cannot need `{need}`, {why}. Use private_sum."


def job_faults(model: str | None, local: Sequence[str], executor: Executor | None) -> Iterator[tuple[str, str]]:
    """Yield (key of job.yaml, fault) for each way in which a private job's data could leave past its sums."""
    if model is not None and "{data}" in model:
        why = "since a model from a site's data may have been fitted to it"
        yield "model", f"a private job cannot have the model {model!r}, {why}. Put a public one into the job folder."
    if local:
        yield "weights", "a private job cannot have weights.local, since only `train` could change those tensors."
    if executor is not None and executor._runs_scripts:
        yield "executor", "a private job cannot run scripts, which are not held to private_sum. Use a module."


def mixture_faults(workflows: Sequence[Workflow]) -> Iterator[tuple[str, str]]:
    """Yield (name, fault) for each workflow without a cost in a job where another has one, or with another unit."""
    costs = {workflow.name: workflow.controller.privacy_cost() for workflow in workflows}
    private = [name for name, cost in costs.items() if cost is not None]
    units = [(name, cost.unit) for name, cost in costs.items() if isinstance(cost, PrivacyCost)]
    for name, unit in units:
        if unit != units[0][1]:
            fact = f"{units[0][0]} protects each {units[0][1]} and {name} each {unit}, so their costs do not add up"
            yield name, f"{fact}. Give them the same unit."
    for name, _, controller, _ in workflows if private else ():
        if name not in private:
            fact = f"{private[0]} is private and {name} is not, so the job's epsilon would not cover all that it shows"
            advice = f"Set {name}.skip to true" if controller._trains_alone else f"Run {name} as a job of its own"
            yield name, f"{fact}. {advice}."
