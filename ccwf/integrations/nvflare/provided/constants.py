"""NVFlare's constants that scripts and learners use, beside those of `ccwf.client`."""

from enum import StrEnum


class AppConstants:
    """NVFlare's names of tasks, and its keys for rounds and models."""

    TASK_TRAIN = "train"
    TASK_VALIDATION = "validate"
    TASK_SUBMIT_MODEL = "submit_model"
    TASK_CONFIGURE = "configure"
    START_ROUND = "start_round"
    CURRENT_ROUND = "current_round"
    NUM_ROUNDS = "num_rounds"
    MODEL_OWNER = "_model_owner_"
    SUBMIT_MODEL_NAME = "submit_model_name"
    VALIDATE_TYPE = "_validate_type"


class NPConstants:
    """NVFlare's name for the one array of a NumPy model."""

    NUMPY_KEY = "numpy_key"


class AlgorithmConstants:
    """The key of `meta` under which `FedAvg` sends its `fedprox_mu`."""

    FEDPROX_MU = "fedprox_mu"


class DefaultCheckpointFileName:
    """The usual names of a PyTorch persistor's files."""

    GLOBAL_MODEL = "FL_global_model.pt"
    BEST_GLOBAL_MODEL = "best_FL_global_model.pt"


class ValidateType:
    """Why a learner's `validate` is called: before it trains, or to score a model."""

    BEFORE_TRAIN_VALIDATE = "before_train_validate"
    MODEL_VALIDATE = "model_validate"


class ReturnCode:
    """What a learner may return in place of a model. Each fails the task, except from `validate` before training."""

    OK = "OK"
    BAD_PEER_CONTEXT = "BAD_PEER_CONTEXT"
    BAD_REQUEST_DATA = "BAD_REQUEST_DATA"
    BAD_TASK_DATA = "BAD_TASK_DATA"
    EMPTY_RESULT = "EMPTY_RESULT"
    ERROR = "ERROR"
    EXECUTION_EXCEPTION = "EXECUTION_EXCEPTION"
    EXECUTION_RESULT_ERROR = "EXECUTION_RESULT_ERROR"
    MODEL_UNRECOGNIZED = "MODEL_UNRECOGNIZED"
    TASK_ABORTED = "TASK_ABORTED"
    TASK_UNKNOWN = "TASK_UNKNOWN"
    TASK_UNSUPPORTED = "TASK_UNSUPPORTED"
    VALIDATE_TYPE_UNKNOWN = "VALIDATE_TYPE_UNKNOWN"


class FLContextKey:
    """The properties of a learner's `fl_ctx`."""

    APP_ROOT = "__app_root__"
    ARGS = "__args__"
    CLIENT_NAME = "__client_name__"
    CURRENT_RUN = "__run_num__"
    TASK_NAME = "__task_name__"
    WORKSPACE_OBJECT = "__workspace_object__"
    WORKSPACE_ROOT = "__workspace_root__"


class EventType:
    """The two events that a learner's `handle_event` gets."""

    START_RUN = "_start_run"
    END_RUN = "_end_run"


class ConfigKey:
    """The keys of what `get_config` returns."""

    TASK_NAME = "TASK_NAME"
    TASK_EXCHANGE = "TASK_EXCHANGE"
    EXCHANGE_FORMAT = "exchange_format"
    TRANSFER_TYPE = "transfer_type"
    TRAIN_WITH_EVAL = "train_with_eval"
    TRAIN_TASK_NAME = "train_task_name"
    EVAL_TASK_NAME = "eval_task_name"
    SUBMIT_MODEL_TASK_NAME = "submit_model_task_name"


class ExchangeFormat(StrEnum):
    """The values of an executor's `params_exchange_format`."""

    RAW = "raw"
    PYTORCH = "pytorch"
    NUMPY = "numpy"


class TransferType(StrEnum):
    """The values of an executor's `params_transfer_type`."""

    FULL = "FULL"
    DIFF = "DIFF"
