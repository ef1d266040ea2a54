"""Noticing that a script has asked for another learning rate, which the optimizer's kept state then replaces."""

from collections.abc import Iterable
from typing import Any

from ..api import init

Rates = list[float | None]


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
