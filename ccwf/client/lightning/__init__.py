"""`patch(trainer)`, which federates a Lightning `Trainer`, beside the functions that such a script calls.

Importing this module imports neither Lightning nor PyTorch. The classes are made when they are first asked for.
"""

from typing import Any

from ..api import (
    get_job_id,
    get_site_name,
    get_task_name,
    init,
    is_evaluate,
    is_running,
    is_submit_model,
    is_train,
    log,
    receive,
    send,
    shutdown,
    state,
    system_info,
)
from ..model import AnalyticsDataType, FLModel, ParamsType
from ..tables import table

__all__ = [
    "AnalyticsDataType",
    "FLCallback",
    "FLModel",
    "ParamsType",
    "RestoreState",
    "get_job_id",
    "get_site_name",
    "get_task_name",
    "init",
    "is_evaluate",
    "is_running",
    "is_submit_model",
    "is_train",
    "log",
    "logger",
    "patch",
    "receive",
    "send",
    "shutdown",
    "state",
    "system_info",
    "table",
]


def patch(
    trainer: Any, restore_state: bool = True, load_state_dict_strict: bool = True, update_fit_loop: bool = True
) -> None:
    """Make the trainer's `validate` and `fit` work on the job's models, and answer its tasks.

    `restore_state` carries the optimizers and schedules from round to round. `update_fit_loop` makes `max_epochs` and
    `max_steps` count for each round.
    """
    from .classes import add_callbacks

    add_callbacks(trainer, restore_state, load_state_dict_strict, update_fit_loop)


def __getattr__(name: str) -> type:
    if name not in ("FLCallback", "RestoreState", "logger"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .classes import public_class

    return public_class(name)
