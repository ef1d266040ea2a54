"""`patch`, which federates a Hugging Face `Trainer`, beside the functions that such a script calls.

Importing this package loads neither transformers nor PyTorch. `patch` does.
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
from .options import PatchOptions

__all__ = [
    "AnalyticsDataType",
    "FLModel",
    "ParamsType",
    "get_job_id",
    "get_site_name",
    "get_task_name",
    "init",
    "is_evaluate",
    "is_running",
    "is_submit_model",
    "is_train",
    "log",
    "patch",
    "receive",
    "send",
    "shutdown",
    "state",
    "system_info",
    "table",
]


def patch(
    trainer: Any,
    restore_state: bool = True,
    load_state_dict_strict: bool = True,
    params_scope: str | None = "auto",
    server_key_prefix: str | None = None,
    local_epochs: float | None = None,
    local_steps: int | None = None,
    stream_metrics: bool = False,
) -> Any:
    """Make the trainer's `train` and `evaluate` answer the job's tasks, and return the trainer.

    `PatchOptions` says what each argument means.
    """
    from .patched_trainer import patch_trainer

    options = PatchOptions(
        restore_state=bool(restore_state),
        strict=bool(load_state_dict_strict),
        scope=str(params_scope or "auto").lower(),
        prefix=server_key_prefix or "",
        epochs=local_epochs,
        steps=local_steps,
        stream_metrics=bool(stream_metrics),
    )
    patch_trainer(trainer, options)
    return trainer
