"""Writers in the manner of experiment trackers. Their numbers go to the job's result, filed by round, not by step."""

from collections.abc import Mapping
from typing import Any

from .api import init, log

__all__ = ["MLflowWriter", "SummaryWriter", "WandBWriter", "log"]


class _Writer:
    def __init__(self, ctx: object = None) -> None:
        pass

    def flush(self) -> None:
        """Nothing is held back."""

    close = flush


class SummaryWriter(_Writer):
    def add_scalar(self, tag: str, scalar: Any, global_step: int | None = None, **details: object) -> None:
        log(tag, scalar)

    def add_scalars(self, tag: str, scalars: Mapping[str, Any], global_step: int | None = None, **details: Any) -> None:
        log(tag, scalars)


class WandBWriter(_Writer):
    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        init().log(metrics)


class MLflowWriter(_Writer):
    def log_metric(self, key: str, value: Any, step: int | None = None) -> None:
        log(key, value)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        init().log(metrics)

    def log_text(self, *arguments: object, **keywords: object) -> None:
        """A result keeps metrics alone."""

    log_param = log_params = set_tag = set_tags = log_text
