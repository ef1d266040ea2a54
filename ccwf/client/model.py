"""What a script receives and sends, and the constants that scripts use with it. The names are NVFlare's."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any


class ParamsType(StrEnum):
    FULL = "FULL"
    DIFF = "DIFF"


@dataclass(eq=False)
class FLModel:
    params_type: ParamsType | str | None = None
    params: Any = field(default=None, repr=False)
    optimizer_params: Any = field(default=None, repr=False)
    """Accepted, and never sent."""
    metrics: dict[str, Any] | None = None
    """They score the model that was received."""
    start_round: int | None = 0
    current_round: int | None = None
    total_rounds: int | None = None
    meta: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.meta = self.meta or {}
        if self.params_type is not None or self.params is not None:
            self.params_type = ParamsType(self.params_type or ParamsType.FULL)


class MetaKey:
    NUM_STEPS_CURRENT_ROUND = "NUM_STEPS_CURRENT_ROUND"
    INITIAL_METRICS = "initial_metrics"
    CURRENT_ROUND = "current_round"
    TOTAL_ROUNDS = "total_rounds"
    JOB_ID = "job_id"
    SITE_NAME = "site_name"
    SUBMIT_MODEL_NAME = "submit_model_name"
    VALIDATE_TYPE = "validate_type"


class ModelName:
    BEST_MODEL = "best_model"
    FINAL_MODEL = "final_model"


class AppConstants:
    TASK_TRAIN = "train"
    TASK_VALIDATION = "validate"
    TASK_SUBMIT_MODEL = "submit_model"
    CURRENT_ROUND = "current_round"
    NUM_ROUNDS = "num_rounds"
    MODEL_OWNER = "_model_owner_"
    SUBMIT_MODEL_NAME = "submit_model_name"


class NPConstants:
    NUMPY_KEY = "numpy_key"


class AnalyticsDataType(Enum):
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
