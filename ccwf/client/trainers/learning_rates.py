"""Noticing learning rates that a script cannot have meant, which come of carrying its optimizer from round to round."""

from collections.abc import Iterable
from typing import Any

from ..api import init

Rates = list[float | None]


class RateWatch:
    """The learning rates of one round's steps, to notice a round that they keep from training.

    That is the fate of every round after a schedule's end, and a schedule that suits a single `fit` ends in the first.
    The update need not show it, since BatchNorm's statistics still change.
    """

    def __init__(self) -> None:
        self._has_stepped = False
        self._has_had_rate = False

    def note_step(self, optimizer: Any) -> None:
        self._has_stepped = True
        self._has_had_rate = self._has_had_rate or any(group.get("lr") != 0 for group in optimizer.param_groups)

    def warn_if_all_zero(self) -> None:
        if self._has_stepped and not self._has_had_rate:
            init().warn(
                "the learning rate was 0 in every step of a round, so it trained nothing. "
                "A schedule goes on from round to round: size it for the whole job"
            )


def starting_rates(optimizers: Iterable[Any]) -> Rates:
    """The learning rate of each group of parameters, before a schedule has changed it. None if it has no rate."""
    rates = [group.get("initial_lr", group.get("lr")) for optimizer in optimizers for group in optimizer.param_groups]
    return [None if rate is None else float(rate) for rate in rates]


def warn_if_replaced(*, first: Rates, asked: Rates, restored: Rates) -> None:
    """Compare the rates of the site's first round with those of this round, before and after the state was loaded."""
    if asked not in (first, restored):
        init().warn(
            "the script has changed its learning rate, but the optimizer and its schedule go on from the last round, "
            "with the old rate. To start each round with new ones, call patch(trainer, restore_state=False)"
        )
