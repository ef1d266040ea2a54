"""What a patched trainer carries from round to round, as plain values that `ccwf.client.state` can keep."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from accelerate.utils import gather_object
from torch.optim.lr_scheduler import LambdaLR
from transformers.trainer_callback import ExportableState

from ...errors import Error
from ..trainers import random_state
from ..trainers.learning_rates import Rates, starting_rates, warn_if_replaced
from ..trainers.plain_parts import completed, plain_part

FORMAT = 1


@dataclass
class TrainerProgress:
    """A trainer as its last round left it. The fields are stored, so they keep their names and meanings.

    Every round starts from this, whether the script has just started or not. So a recovery takes no path of its own.
    """

    format: int = FORMAT
    steps_done: int = 0
    """In all rounds, also where each starts its own count."""
    names: list[str] = field(default_factory=list)
    """Of the tensors in its last update."""
    tensors: dict[str, Any] = field(default_factory=dict)
    """The site's own model, less an adapter's base."""
    first_rates: Rates = field(default_factory=list)
    """The learning rates that the script asked for in its first round."""
    generators: list[dict[str, Any]] = field(default_factory=list)
    """The random generators of each rank."""
    trainer_state: str = ""
    """The text of a checkpoint's trainer_state.json. It and what follows are empty with `restore_state=False`."""
    parts: dict[str, Any] = field(default_factory=dict)
    """The state dicts of the optimizer, the schedule and the gradient scaler."""
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    """The attributes of those callbacks that have a state, such as the count of early stopping."""

    @classmethod
    def read(cls, stored: dict[str, Any] | None) -> Self:
        if stored is not None and stored["format"] != FORMAT:
            raise Error("a later release of ccwf has saved the trainer's state. Upgrade this site")
        return cls(**stored or {})

    def keep_generators(self) -> None:
        """All ranks call this together."""
        self.generators = gather_object([random_state.capture()])

    def restore_generators(self, rank: int) -> None:
        if rank < len(self.generators):  # a site may have come back with more GPUs
            random_state.restore(self.generators[rank])

    def keep_optimization(self, trainer: Any) -> None:
        # The state's log has whatever `compute_metrics` returned, which need not be JSON.
        self.trainer_state = json.dumps(asdict(trainer.state), default=lambda value: None)
        self.parts = {name: plain_part(part.state_dict()) for name, part in _parts(trainer).items()}
        self.callbacks = [callback.state().get("attributes", {}) for callback in _stateful_callbacks(trainer)]

    def restore_optimization(self, trainer: Any, on_loss: Callable[[], None]) -> None:
        """Call this once the trainer has made its optimizer. It reads `trainer_state` from a file itself.

        `on_loss` is called for each object within a state dict that could not be kept, and so stays as it is now.
        """
        asked = starting_rates([trainer.optimizer])
        self.first_rates = self.first_rates or asked
        for name, part in _parts(trainer).items():
            if name in self.parts:
                part.load_state_dict(completed(self.parts[name], part.state_dict(), on_loss))
        warn_if_replaced(first=self.first_rates, asked=asked, restored=starting_rates([trainer.optimizer]))
        if self.parts and trainer._created_lr_scheduler:
            _follow_schedule(trainer.lr_scheduler)
        for callback, attributes in zip(_stateful_callbacks(trainer), self.callbacks, strict=False):
            for name, value in attributes.items():
                setattr(callback, name, value)


def _follow_schedule(schedule: Any) -> None:
    """Set the next step's rates by a schedule that may have been lengthened. At its old end they had fallen to 0."""
    if isinstance(schedule, LambdaLR):
        for group, rate, factor in zip(
            schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
        ):
            group["lr"] = rate * factor(schedule.last_epoch)


def _parts(trainer: Any) -> dict[str, Any]:
    parts = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    return {name: part for name, part in parts.items() if part is not None}


def _stateful_callbacks(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ExportableState)]
