"""What a trainer carries from `fit` to `fit` by itself, and loses when its script starts again."""

from typing import Any

from ..api import init
from .kept import keep, kept, load_into


def keep_progress(trainer: Any) -> None:
    """Keep it now, and again once the script is through with the task: a `test` of a checkpoint resets callbacks."""
    before_saving = init().before_saving

    def keep_again() -> None:
        del before_saving[__name__]
        _keep(trainer)

    _keep(trainer)
    before_saving[__name__] = keep_again


def _keep(trainer: Any) -> None:
    keep("loop", trainer.fit_loop.state_dict())
    keep("parts", {name: state for name, part in _parts(trainer).items() if (state := part.state_dict())})


def restore_counters(trainer: Any) -> bool:
    """Set the epochs, batches and steps that have been trained. False if no round is on record."""
    counters = kept("loop")
    if counters is not None:
        _load_counters(trainer.fit_loop, counters, "")
    return counters is not None


def restore_parts(trainer: Any) -> None:
    """Restore the callbacks, the data module and the scaler of mixed precision. All of them must have been set up."""
    states = kept("parts") or {}
    for name, part in _parts(trainer).items():
        if name in states:
            load_into(part, states[name])


def _parts(trainer: Any) -> dict[str, Any]:
    parts = {f"callback {callback.state_key}": callback for callback in trainer.callbacks}
    parts["precision"] = trainer.precision_plugin
    if trainer.datamodule is not None:
        parts["data module"] = trainer.datamodule
    return parts


def _load_counters(loop: Any, counters: dict[str, Any], prefix: str) -> None:
    """Load the counters of a loop and of those within it.

    The loop's own `load_state_dict` would also mark it as interrupted. It would then skip hooks and draw other batches
    than a trainer that simply fits again.
    """
    loop._load_from_state_dict(counters, prefix)
    for name, inner in vars(loop).items():
        if hasattr(inner, "_load_from_state_dict"):
            _load_counters(inner, counters, f"{prefix}{name}.")
