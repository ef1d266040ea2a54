"""Writers in the manner of experiment trackers. Their numbers go to the job's result, with their round and step."""

from collections.abc import Mapping
from typing import Any

from .api import init, log

__all__ = ["MLflowWriter", "SummaryWriter", "WandBWriter", "log"]


class _Writer:
    """What all writers share: they need no set-up, and buffer nothing."""

    def __init__(self, ctx: object = None) -> None:
        pass

    def flush(self) -> None:
        """Do nothing, since each value is passed on at once."""

    close = flush


class SummaryWriter(_Writer):
    """A writer with the methods for numbers of TensorBoard's writer."""

    def add_scalar(self, tag: str, scalar: Any, global_step: int | None = None, **details: object) -> None:
        log(tag, scalar, step=global_step)

    def add_scalars(self, tag: str, scalars: Mapping[str, Any], global_step: int | None = None, **details: Any) -> None:
        log(tag, scalars, step=global_step)


class WandBWriter(_Writer):
    """A writer with the `log` of Weights & Biases."""

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        init().log(metrics, step)


class MLflowWriter(_Writer):
    """A writer with MLflow's methods. Only metrics are recorded, and the other methods give a warning."""

    def log_metric(self, key: str, value: Any, step: int | None = None) -> None:
        log(key, value, step=step)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        init().log(metrics, step)

    def log_text(self, *arguments: object, **keywords: object) -> None:
        init().warn("MLflowWriter's texts, params and tags are not recorded, since a result keeps only metrics")

    log_param = log_params = set_tag = set_tags = log_text
