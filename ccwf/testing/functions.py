"""A job that is made of Python objects, and has no folder: its executor, and the checks that job.yaml would get."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import Error, describe, suggest
from ..job import private, secure, site_arguments
from ..job.plugins import check_workflow_class
from ..protocol.plan import Workflow
from ..tensors.packed import Weights
from ..workflow.context import Context, Result
from ..workflow.executor import Executor


class GivenFunctions(Executor):
    """The executor of a job whose functions are given by name, in place of a module that has them."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], model: object) -> None:
        self._by_name = dict(functions)
        self._model = model

    def tasks(self) -> set[str]:
        """What it offers, in the words of a workflow's `needs`."""
        tasks = {"train", "evaluate"} & self._by_name.keys()
        if "evaluate" in tasks:
            tasks.add("score")
        if self._model is not None:
            tasks.add("model")
        return tasks | {f"call:{name}" for name in self._by_name}

    def load(self, ctx: Context) -> set[str]:
        return self.tasks()

    def execute(self, task: str, weights: Weights, ctx: Context) -> Result:
        if task == "model":
            first: Any = self._model(ctx) if callable(self._model) else self._model
            return Result(weights=first)
        result: Result = self._by_name[task](weights, ctx)
        return result

    def _call(self, name: str, value: Any, ctx: Context) -> object:
        if name not in self._by_name:
            raise Error(f"the workflow calls {name!r}, which is not among `functions`.{suggest(name, self._by_name)}")
        return self._by_name[name](value, ctx)


def faults_of(workflows: Sequence[Workflow], sites: Sequence[str], executor: GivenFunctions) -> Iterator[str]:
    """Yield what `ccwf check` would find wrong with these workflows in a job folder."""
    if workflows[0].controller.secure and len(sites) < secure.MIN_CONTRIBUTORS:
        yield f"a secure job needs at least {secure.MIN_CONTRIBUTORS} sites: {secure.WITH_TWO}."
    yield from (fault for _, fault in private.mixture_faults(workflows))
    for workflow in workflows:
        name, use, controller, _ = workflow
        try:
            check_workflow_class(type(controller), use)
        except Error as error:
            yield describe(error)
        found = list(site_arguments.faults(controller, sites, len(sites)))
        found += private.workflow_faults(workflow)
        if controller.secure:
            found += secure.workflow_faults(name, controller)
            found += secure.cohort_faults(workflows[0], workflow, sites)
        yield from (f"{name}: {fault}" for _, fault in found)
        for need in sorted(controller.needs() - executor.tasks() - {"own_model"}):
            if need.startswith("call:"):
                yield f"{name} calls the function {need.removeprefix('call:')!r}. Give it in functions=."
            elif need != "score" or "evaluate" not in controller.needs():
                yield f"{name} needs the argument {'evaluate' if need == 'score' else need}=."
