"""Strategies and callbacks that keep weights elsewhere than in the module, where the patch loads and reads them."""

from typing import Any

from ...errors import Error


def check_compatibility(trainer: Any) -> None:
    """Refuse a trainer that would train something other than the job's model, or send only a part of it."""
    strategy = _class_names(trainer.strategy)
    # DeepSpeed's strategy derives from DDP's, and steps a copy of the weights that `load_state_dict` does not reach.
    if strategy.isdisjoint({"SingleDeviceStrategy", "DDPStrategy"}) or "DeepSpeedStrategy" in strategy:
        raise Error(
            f"a patched trainer cannot use {type(trainer.strategy).__name__}, since it needs the whole model in the "
            "module of each rank. Use strategy='ddp'"
        )
    if any("StochasticWeightAveraging" in _class_names(callback) for callback in trainer.callbacks):
        raise Error(
            "a patched trainer cannot use StochasticWeightAveraging, which replaces the schedule and counts on a "
            "single fit. Use the callback WeightAveraging"
        )


def drop_weight_averages(trainer: Any) -> None:
    """Have `validate` score the module, where `WeightAveraging` would swap in its average from the last `fit`.

    Nothing is lost, since each `fit` makes a new average.
    """
    for callback in trainer.callbacks:
        if "WeightAveraging" in _class_names(callback):
            callback._average_model = None


def _class_names(value: object) -> set[str]:
    """The names of its class and of that one's bases, which are the same in both of Lightning's packages."""
    return {base.__name__ for base in type(value).__mro__}
