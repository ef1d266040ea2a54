"""The executors that train at a site, and their launchers."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from ....config.arguments import REQUIRED
from .kind import ComponentKind, texts


def _script(reads: dict[str, tuple[Any, Any]], tensors: str, idle: str) -> ComponentKind:
    formats: dict[str, tuple[Any, Any]] = {
        "params_exchange_format": (Literal["pytorch", "numpy", "raw", "keras_layer_weights"], tensors)
    }
    formats |= {"params_transfer_type": (Literal["FULL", "DIFF"], "FULL"), "train_with_evaluation": (bool, False)}
    tasks = texts(train_task_name="train", evaluate_task_name="validate", submit_model_task_name="submit_model")
    shared = """server_expected_format memory_gc_rounds cuda_empty_cache task_wait_timeout
        from_nvflare_converter_id to_nvflare_converter_id"""
    return ComponentKind("trainer", reads | formats | tasks, f"{shared} {idle}")


_Words = list[str] | str
_LAUNCHING: dict[str, tuple[Any, Any]] = {
    "launch_once": (bool, True),
    "shutdown_timeout": (Annotated[float, Meta(ge=0, le=10**6)], 0),
}
_IN_PROCESS = texts(task_script_path=REQUIRED) | {"task_script_args": (_Words, "")}
_POLLS = "task_wait_time result_pull_interval log_pull_interval"
_LAUNCHED = texts(launcher_id=REQUIRED)
_PIPED = """pipe_id launch_timeout last_result_transfer_timeout external_execution_wait external_pre_init_timeout
    peer_read_timeout monitor_interval read_interval heartbeat_interval heartbeat_timeout workers config_file_name
    submit_result_timeout download_complete_timeout max_resends"""

TRAINERS = {
    "ClientAPIExecutor": _script(
        {"execution_mode": (Literal["in_process", "external_process"], REQUIRED)}
        | _LAUNCHING
        | {"command": (_Words, ""), "task_script_path": (str, ""), "task_script_args": (_Words, "")},
        "raw",
        """launch_timeout stop_grace_period heartbeat_interval heartbeat_timeout result_wait_timeout
        attach_id attach_timeout allow_reconnect allow_insecure_attach""",
    ),
    "InProcessClientAPIExecutor": _script(_IN_PROCESS, "numpy", _POLLS),
    "PTInProcessClientAPIExecutor": _script(_IN_PROCESS, "pytorch", _POLLS),
    "TFInProcessClientAPIExecutor": _script(_IN_PROCESS, "keras_layer_weights", _POLLS),
    "TFClientAPILauncherExecutor": _script(_LAUNCHED, "keras_layer_weights", _PIPED),
    "ClientAPILauncherExecutor": _script(_LAUNCHED, "numpy", _PIPED),
    "PTClientAPILauncherExecutor": _script(_LAUNCHED, "pytorch", _PIPED),
    "SubprocessLauncher": ComponentKind("launcher", {"script": (_Words, REQUIRED)} | _LAUNCHING, "clean_up_script"),
    "ModelLearnerExecutor": ComponentKind(
        "trainer",
        texts(learner_id=REQUIRED, train_task="train", validate_task="validate", submit_model_task="submit_model"),
        "configure_task",
    ),
    "NPTrainer": ComponentKind(
        "trainer",
        {"delta": (float, 1), "sleep_time": (float, 0)},
        "train_task_name submit_model_task_name validate_model_task_name model_name model_dir",
    ),
    "NPValidator": ComponentKind("trainer", {"sleep_time": (float, 0)}, "epsilon validate_task_name"),
}
