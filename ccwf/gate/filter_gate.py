"""The gate between a site's training code and its workflows, where the job's filters are applied."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import Error
from ..execution.calls import Call, Outcome, Task
from ..execution.loaded_job import LoadedJob
from ..protocol.events import Warned
from ..storage.recovery_files import RECOVERY
from ..tensors.average import Offload
from ..tensors.frozen.known_parts import KnownParts
from ..tensors.layout import TensorError
from ..tensors.packed import Packed, Source
from ..workflow.filters import Filter, TaskFilters, bypassed
from ..workflow.records import Score
from .filtering import Filtered, as_model, as_update, run_chain
from .noised_results import NoisedResults
from .task_gate import examples_of


@dataclass(frozen=True)
class _Difference(Filter):
    """A filter that changes no number, and so yields the plain difference of an update from what training was given."""

    name = "difference"
    changes_numbers = True


class FilterGate:
    """The filters on the weights that a site's code is given and returns, applied before any workflow gets them.

    It is in the job process, so code in the executor's process cannot turn it off.
    """

    def __init__(
        self,
        job: LoadedJob,
        site: str,
        directory: Path,
        offload: Offload,
        emit: Callable[[Warned], None],
        known_parts: KnownParts,
    ) -> None:
        self._job = job
        self._site = site
        self._offload = offload
        self._emit = emit
        self._known_parts = known_parts
        self._filters = job.executor._filters_of(site) if job.executor else TaskFilters()
        self._noised = NoisedResults(directory / RECOVERY / "noised")
        self._warnings: list[str] = []  # of the running task; they come from another thread

    @property
    def lets_code_submit_model(self) -> bool:
        """Whether the site's own model may come from its code. If not, it is the last update, which was filtered."""
        return self._filters.cover_submitted_model

    async def run(self, call: Call, run: Callable[[Call], Awaitable[Outcome]]) -> Outcome:
        """Have `run` do the call on the filtered model, and return its outcome with the filtered weights."""
        if call.task is Task.CALL and any(self._filters.returned.values()):
            raise Error("a job with filters cannot use `call`, since its result would leave without them")
        on_given = self._filters.given.get(call.task, ())
        on_returned = self._filters.returned.get(call.task, ())
        if not on_given and not on_returned:
            return await run(call)
        given = call.model
        if on_given and given is not None:
            given = await self._offload(self._filter_given, on_given, given)
        outcome = await run(call._replace(model=given))
        if outcome.model is not None:
            returned = await outcome.model.load()
            if given is None:
                model = await self._offload(self._filter_model, call, on_returned, returned, _steps(call, outcome))
                outcome = outcome._replace(model=model)
            else:
                outcome = await self._offload(self._filter_update, call, given, returned, outcome)
        self._emit_warnings(call)
        if call.model is None or outcome.model is None:
            return outcome
        # The tensors that the filters keep back stay as the job's model has them.
        return outcome._replace(model=await self._known_parts.complete(outcome.model, call.model))

    async def as_own_model(self, update: Packed, workflow: int, round: int, name: str = "") -> Source:
        """An update as the site's own model, after those filters on `submit_model` that it has not met yet.

        `name` tells it from another model that the site hands out in the same round.
        """
        met = self._filters.returned.get(Task.TRAIN, ())
        chain = [step for step in self._filters.returned.get(Task.SUBMIT_MODEL, ()) if step not in met]
        if not chain:
            return update
        call = Call(Task.SUBMIT_MODEL, self._site, workflow, round, result=name)
        model: Packed = await self._offload(self._filter_model, call, chain, update, 1)
        self._emit_warnings(call)
        return model

    def _filter_given(self, chain: Sequence[Filter], model: Packed) -> Packed:
        """The model keeps the tensors that a filter drops, since updates must fit it. The executor withholds them."""
        filtered = run_chain(chain, model, warn=self._warnings.append)
        return as_model(filtered, model, whole=True) if filtered.changed else model

    def _filter_model(self, call: Call, chain: Sequence[Filter], model: Packed, steps: float) -> Packed:
        filtered = self._once(call, chain, lambda: run_chain(chain, model, steps=steps, warn=self._warnings.append))
        if not filtered.tensors:
            raise Error("the job's filters let no tensor of this site's own model leave")
        return as_model(filtered, model, whole=False)

    def _filter_update(self, call: Call, given: Packed, trained: Packed, outcome: Outcome) -> Outcome:
        """A difference is taken from the model that training was `given`, and added to the job's own."""
        assert call.model is not None
        chain = self._filters.returned.get(call.task, ())
        difference = outcome.difference or self._filters.updates_are_differences
        omitted = set(outcome.score.omitted)
        if difference:
            on_given = [step for step in self._filters.given.get(call.task, ()) if step.for_weights]
            omitted |= {name for name in trained.layout.by_name if not all(step.keeps(name) for step in on_given)}
            chain = chain if given is call.model else (_Difference(), *chain)

        def filter_update() -> Filtered:
            less = given if difference else None
            steps = _steps(call, outcome)
            return run_chain(chain, trained, omitted=omitted, less=less, steps=steps, warn=self._warnings.append)

        try:
            if missed := bypassed(chain, difference=difference):
                kind = "differences" if difference else "whole weights"
                raise TensorError(f"it holds {kind}, which the data_kinds of the filter {missed[0].name} rule out")
            filtered = self._once(call, chain, filter_update)
            if not filtered.tensors:
                raise TensorError("the job's filters let none of its tensors leave")
            update, left_out = as_update(filtered, trained, call.model, self._job.buffers)
        except TensorError as error:
            return Outcome(score=Score(refused=str(error)), state=outcome.state)
        return outcome._replace(model=update, score=replace(outcome.score, omitted=left_out))

    def _once(self, call: Call, chain: Sequence[Filter], run: Callable[[], Filtered]) -> Filtered:
        return self._noised.once(call, run) if any(step.draws_noise for step in chain) else run()

    def _emit_warnings(self, call: Call) -> None:
        for message in dict.fromkeys(self._warnings):
            self._emit(Warned(self._site, self._job.workflows[call.workflow].name, call.round, message))
        self._warnings.clear()


def _steps(call: Call, outcome: Outcome) -> float:
    return examples_of(call.task, outcome.score) or 1
