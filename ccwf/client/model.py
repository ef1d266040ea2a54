"""What a script receives and sends, and the constants that scripts use with it."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any


class ParamsType(StrEnum):
    """Whether `params` holds whole weights, or their difference from those that were received."""

    FULL = "FULL"
    DIFF = "DIFF"


@dataclass(eq=False)
class FLModel:
    """A model with its metrics and round: what `receive` returns and `send` takes."""

    params_type: ParamsType | str | None = None
    params: Any = field(default=None, repr=False)
    optimizer_params: Any = field(default=None, repr=False)
    """Accepted, and never sent."""
    metrics: dict[str, Any] | None = None
    """The scores of the model that was received, not of the one that is sent."""
    start_round: int | None = 0
    current_round: int | None = None
    total_rounds: int | None = None
    meta: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.meta = self.meta or {}
        if self.params_type is not None or self.params is not None:
            self.params_type = ParamsType(self.params_type or ParamsType.FULL)


class MetaKey:
    """The keys of `FLModel.meta` that ccwf sets or accepts."""

    NUM_STEPS_CURRENT_ROUND = "NUM_STEPS_CURRENT_ROUND"
    INITIAL_METRICS = "initial_metrics"
    CURRENT_ROUND = "current_round"
    TOTAL_ROUNDS = "total_rounds"
    JOB_ID = "job_id"
    WORKFLOW = "workflow"
    JOB_PARAMS = "job_params"
    SITE_NAME = "site_name"
    SUBMIT_MODEL_NAME = "submit_model_name"
    VALIDATE_TYPE = "validate_type"


class ModelName:
    """The values of `MetaKey.SUBMIT_MODEL_NAME`, which says which model a script is asked for."""

    BEST_MODEL = "best_model"
    FINAL_MODEL = "final_model"


class AnalyticsDataType(Enum):
    """The kinds that `log` accepts as `data_type`. It records numbers alike, whatever their kind."""

    SCALAR = "SCALAR"
    SCALARS = "SCALARS"
    METRIC = "METRIC"
    METRICS = "METRICS"
    PARAMETER = "PARAMETER"
    PARAMETERS = "PARAMETERS"
    TAG = "TAG"
    TAGS = "TAGS"
    TEXT = "TEXT"
    IMAGE = "IMAGE"
    MODEL = "MODEL"
