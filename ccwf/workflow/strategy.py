"""How a round's updates become the next model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from ..config.arguments import Configurable

if TYPE_CHECKING:
    from ..tensors.average import Floats


class Strategy(Configurable):
    """The rule by which a round's updates become the next model, in two steps: `reduce`, and then `apply`.

    Both steps see the model a range of numbers at a time, as float64, and must treat each number on its own.
    Integer and boolean tensors are reduced and rounded, and never passed to `apply`. A subclass's annotated
    attributes are its arguments.
    """

    slots: ClassVar[Any] = ()
    """The names of the arrays in `apply`'s `state`. Each has a number for each of the model's, and starts at zero."""

    def reduce(self, updates: Floats, weights: Floats) -> Floats:
        """Combine `updates`, which has a row for each site, into one row. By default, their weighted mean."""
        mean: Floats = (updates * weights[:, None]).sum(axis=0) / weights.sum()
        return mean

    def apply(self, current: Floats, reduced: Floats, state: dict[str, Floats], step: int) -> Floats:
        """Return the new values, from the `current` and the `reduced` ones.

        `state` may be changed, and `step` is the number of rounds that have gone into it.
        """
        return reduced
