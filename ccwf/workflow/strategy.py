"""How a round's updates become the next model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from ..config.arguments import Configurable

if TYPE_CHECKING:
    from ..tensors.average import Floats


class Strategy(Configurable):
    """Both steps see the model a range of numbers at a time, as float64, and must treat each number on its own.

    Annotated attributes are its arguments. Integer and boolean tensors are reduced and rounded, and never applied.
    """

    slots: ClassVar[Any] = ()
    """The names of its state: each is one number for each of the model's, and starts at zero."""

    def reduce(self, updates: Floats, weights: Floats) -> Floats:
        """One row from `updates`, which has a row for each site. By default, their weighted mean."""
        mean: Floats = (updates * weights[:, None]).sum(axis=0) / weights.sum()
        return mean

    def apply(self, current: Floats, reduced: Floats, state: dict[str, Floats], step: int) -> Floats:
        """The new values. `state` may be changed, and `step` counts the rounds that it has seen."""
        return reduced
