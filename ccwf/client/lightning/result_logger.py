"""A Lightning logger whose numbers go to the job's result."""

from collections.abc import Mapping
from typing import Any

from ..api import init


class ResultLogger:
    """A logger that records what the module logs in the job's result, with `prefix` and a hyphen before each name."""

    name = "ccwf"  # with `version`, the folder in which Lightning puts checkpoints if this is the first logger
    version = 0

    def __init__(self, prefix: str = "") -> None:
        super().__init__()
        self._prefix = f"{prefix}-" if prefix else ""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if init().leads:
            init().log({self._prefix + name: value for name, value in metrics.items()}, step)

    def log_hyperparams(self, *arguments: object, **keywords: object) -> None:
        """Do nothing, since a result keeps only numbers. Lightning calls this unasked, so it is worth no warning."""
