"""Carrying optimizers and schedules from round to round, since Lightning builds new ones for each `fit`."""

from copy import deepcopy
from typing import Any

from ...errors import Error
from ..trainers.learning_rates import Rates, RateWatch, starting_rates, warn_if_replaced
from .kept import keep, kept, load_into


class OptimizerKeeper:
    """A callback that gives each `fit` the optimizers' and schedulers' state from the end of the last one.

    It has that state whole in memory, and keeps its plain part in `ccwf.client.state` for a script that starts again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._states: list[Any] | None = None  # of the optimizers, and then of the schedulers
        self._first_rates: Rates = []
        self._rate_watch = RateWatch()
        self._trained = False

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._trained = False
        asked = starting_rates(trainer.optimizers)
        self._first_rates = kept("first rates") or asked
        states = kept("optimizers") if self._states is None else self._states
        if states is None:
            return
        owners = [*trainer.optimizers, *_schedulers(trainer)]
        if len(owners) != len(states):
            raise Error(
                f"configure_optimizers gave {len(owners)} optimizers and schedulers, and {len(states)} in the last "
                "round. To start each round with new ones, call patch(trainer, restore_state=False)"
            )
        for owner, state in zip(owners, states, strict=True):
            if self._states is None:
                load_into(owner, state)
            else:
                owner.load_state_dict(state)
        warn_if_replaced(first=self._first_rates, asked=asked, restored=starting_rates(trainer.optimizers))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._trained = True
        self._rate_watch = RateWatch()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._rate_watch.note_step(optimizer)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self._trained:
            self._rate_watch.warn_if_all_zero()
            # The optimizers' tensors need no copy: they next change in a training that replaces this state.
            self._states = [optimizer.state_dict() for optimizer in trainer.optimizers]
            self._states += [deepcopy(scheduler.state_dict()) for scheduler in _schedulers(trainer)]
            keep("optimizers", self._states)
            keep("first rates", self._first_rates)


def _schedulers(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]
