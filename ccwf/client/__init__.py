"""What a training script calls. An integration may also offer this module under another framework's name."""

from .api import (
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
from .model import AnalyticsDataType, FLModel, MetaKey, ModelName, ParamsType
from .output_files import output
from .tables import table
from .tracking import SummaryWriter

__all__ = [
    "AnalyticsDataType",
    "FLModel",
    "MetaKey",
    "ModelName",
    "ParamsType",
    "SummaryWriter",
    "get_job_id",
    "get_site_name",
    "get_task_name",
    "init",
    "is_evaluate",
    "is_running",
    "is_submit_model",
    "is_train",
    "log",
    "output",
    "receive",
    "send",
    "shutdown",
    "state",
    "system_info",
    "table",
]
