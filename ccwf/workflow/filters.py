"""How a job describes the filters on its weights. The gate applies them, in gate/filter_gate.py."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from ..tensors.packed import Weights


@dataclass(frozen=True, kw_only=True)
class Filter:
    """One step that drops tensors or changes their numbers. It runs in the job process, so it is never a job's code.

    Two filters are equal if they do the same to the same numbers, whatever they are applied to.
    """

    name: ClassVar[str]
    changes_numbers: ClassVar[bool] = False
    """Whether `apply` does anything. Tensors that meet no such filter keep their exact bytes."""
    draws_noise: ClassVar[bool] = False

    for_weights: bool = field(default=True, compare=False)
    for_differences: bool = field(default=True, compare=False)
    after_adding: bool = field(default=False, compare=False)
    """Whether a difference is first added to the model, so that this filter and those after it get whole weights."""

    def is_for(self, *, difference: bool) -> bool:
        """Whether the filter works on what enters its chain as a `difference`, or else as whole weights."""
        return self.for_differences if difference and not self.after_adding else self.for_weights

    def keeps(self, name: str) -> bool:
        """Whether the tensor of that name may pass."""
        return True

    def check_names(self, tensors: Collection[str]) -> None:
        """Raise an Error if the filter names a tensor that is not among those of the model."""

    def apply(self, tensors: Weights, steps: float) -> Weights:
        """The filtered tensors, which all are finite floats. `steps` is the count that came with them, or 1."""
        return tensors


def bypassed(chain: Sequence[Filter], *, difference: bool) -> list[Filter]:
    """The filters that such data would not meet. One does not count if the chain has its like for that kind of data."""
    met = {step.name for step in chain if step.is_for(difference=difference)}
    return [step for step in chain if step.name not in met]


@dataclass(frozen=True, kw_only=True)
class TaskFilters:
    """All filters of one site: for each task, those on the model that it is given and on the one that it returns."""

    given: Mapping[str, tuple[Filter, ...]] = field(default_factory=dict)
    returned: Mapping[str, tuple[Filter, ...]] = field(default_factory=dict)
    updates_are_differences: bool = False
    """Whether every update is filtered as its difference from the model, even if the code returned whole weights."""

    @property
    def cover_submitted_model(self) -> bool:
        """Whether an answer to `submit_model` meets every filter that an update does. If not, it must stay."""
        applied = [step for step in self.returned.get("submit_model", ()) if step.for_weights]
        return all(step in applied for step in self.returned.get("train", ()))
