"""NVFlare's classes that ccwf understands, with their arguments from version 2.4 to 2.9."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from ...config.arguments import REQUIRED


class ComponentKind(NamedTuple):
    """One of NVFlare's classes: its role in a job, and what becomes of each argument."""

    role: str
    reads: Mapping[str, tuple[Any, Any]] = MappingProxyType({})
    """The type and default of each argument that is read here."""
    idle: str = ""
    """Arguments that cannot change a result, or that are refused or read elsewhere."""
    passes: str = ""
    """Arguments that go to the workflow, which checks them: `theirs`, or `theirs:ours`."""
    use: str = ""
    """The workflow that it is a half of."""


def _texts(**defaults: Any) -> dict[str, tuple[Any, Any]]:
    return {name: (str, default) for name, default in defaults.items()}


def _server(use: str, prefix: str, passes: str, idle: str = "", **reads: tuple[Any, Any]) -> ComponentKind:
    shared = """start_task_timeout configure_task_timeout task_check_period job_status_check_interval progress_timeout
        participating_clients max_status_report_interval private_p2p"""
    return ComponentKind("workflow", _texts(task_name_prefix=prefix) | reads, idle, f"{shared} {passes}", use)


def _script(reads: dict[str, tuple[Any, Any]], tensors: str, idle: str) -> ComponentKind:
    formats = {"params_exchange_format": (Literal["pytorch", "numpy", "raw"], tensors)}
    formats |= {"params_transfer_type": (Literal["FULL", "DIFF"], "FULL")}
    tasks = _texts(train_task_name="train", evaluate_task_name="validate", submit_model_task_name="submit_model")
    shared = """train_with_evaluation server_expected_format memory_gc_rounds cuda_empty_cache task_wait_timeout
        from_nvflare_converter_id to_nvflare_converter_id"""
    return ComponentKind("trainer", reads | formats | tasks, f"{shared} {idle}")


_Words = list[str] | str
_Seconds = Annotated[float, Meta(ge=0)]
_LEARNER = _texts(learn_task_name="train", persistor_id="persistor", shareable_generator_id="shareable_generator")
_ACKS = """task_name_prefix learn_task_check_interval learn_task_abort_timeout learn_task_ack_timeout
    final_result_ack_timeout"""
_CENTRAL = (
    "allow_empty_global_weights task_check_period persist_every_n_rounds memory_gc_rounds enable_tensor_disk_offload"
)
_STRICT = {"ignore_result_error": (bool, False)}
_LAUNCHING: dict[str, tuple[Any, Any]] = {
    "launch_once": (bool, True),
    "shutdown_timeout": (Annotated[float, Meta(ge=0, le=10**6)], 0),
}
_IN_PROCESS = _texts(task_script_path=REQUIRED) | {"task_script_args": (_Words, "")}
_POLLS = "task_wait_time result_pull_interval log_pull_interval"
_LAUNCHED = _texts(launcher_id=REQUIRED)
_PIPED = """pipe_id launch_timeout last_result_transfer_timeout external_execution_wait external_pre_init_timeout
    peer_read_timeout monitor_interval read_interval heartbeat_interval heartbeat_timeout workers config_file_name
    submit_result_timeout download_complete_timeout max_resends"""
_SELECTOR = ComponentKind(
    "selector",
    _texts(key_metric="val_accuracy", validation_metric_name="initial_metrics")
    | {"negate_key_metric": (bool, None), "weigh_by_local_iter": (bool, False)},
    passes="aggregation_weights:score_weights",
)
_FEDAVG = ComponentKind(
    "workflow",
    _texts(persistor_id="persistor", task_name="train", exclude_vars="", save_filename="FL_global_model.pt") | _STRICT,
    f"{_CENTRAL} patience model aggregator stop_cond fedprox_mu",
    "num_rounds start_round num_clients:sites_per_round min_clients:sites_per_round aggregation_weights:site_weights",
    "fedavg",
)

KINDS = {
    "SwarmServerController": _server(
        "swarm",
        "swarm",
        "num_rounds start_round result_clients starting_client aggr_clients train_clients min_clients",
    ),
    "CyclicServerController": _server("cyclic", "cyclic", "num_rounds result_clients starting_client cyclic_order"),
    "CrossSiteEvalServerController": _server(
        "cross_site_eval",
        "cse",
        "evaluators evaluatees global_model_client",
        "eval_result_dir max_parallel_actions",
        eval_task_timeout=(_Seconds, 0),
    ),
    "FedAvg": _FEDAVG,
    "ScatterAndGather": ComponentKind(
        "workflow",
        _texts(persistor_id="", train_task_name="train", aggregator_id="aggregator")
        | _texts(shareable_generator_id="shareable_generator")
        | {"min_clients": (int, 1000), "train_timeout": (_Seconds, 0)}
        | _STRICT,
        f"{_CENTRAL} wait_time_after_min_received snapshot_every_n_rounds",
        "num_rounds start_round",
        "fedavg",
    ),
    "SwarmClientController": ComponentKind(
        "controller",
        _LEARNER | _texts(aggregator_id="aggregator"),
        f"""{_ACKS} request_to_submit_result_max_wait request_to_submit_result_msg_timeout max_concurrent_submissions
        request_to_submit_result_interval memory_gc_rounds cuda_empty_cache enable_tensor_disk_offload
        metric_comparator_id""",
        "learn_task_timeout min_responses_required wait_time_after_min_resps_received",
        "swarm",
    ),
    "CyclicClientController": ComponentKind("controller", _LEARNER, _ACKS, use="cyclic"),
    "CrossSiteEvalClientController": ComponentKind(
        "controller",
        _texts(validation_task_name="validate", submit_model_task_name="submit_model", persistor_id="persistor"),
        "task_name_prefix get_model_timeout",
        use="cross_site_eval",
    ),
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
    "ClientAPILauncherExecutor": _script(_LAUNCHED, "numpy", _PIPED),
    "PTClientAPILauncherExecutor": _script(_LAUNCHED, "pytorch", _PIPED),
    "SubprocessLauncher": ComponentKind("launcher", {"script": (_Words, REQUIRED)} | _LAUNCHING, "clean_up_script"),
    "NPTrainer": ComponentKind(
        "trainer",
        {"delta": (float, 1), "sleep_time": (float, 0)},
        "train_task_name submit_model_task_name validate_model_task_name model_name model_dir",
    ),
    "PTFileModelPersistor": ComponentKind(
        "persistor",
        _texts(global_model_file_name="FL_global_model.pt", best_global_model_file_name="best_FL_global_model.pt")
        | _texts(source_ckpt_file_full_name="", exclude_vars="")
        | {"allow_numpy_conversion": (bool, True)},
        "model load_weights_only load_device filter_id",
    ),
    "NPFileModelPersistor": ComponentKind(
        "persistor",
        _texts(last_global_model_file_name="last_global_model.npy", source_ckpt_file_full_name="")
        | _texts(best_global_model_file_name="best_global_model.npy", model_dir="models")
        | _texts(model_file_name="model.npy", initial_model_file_name=""),
    ),
    "NPModelPersistor": ComponentKind(
        "persistor",
        _texts(model_name="server.npy", model_dir="models", source_ckpt_file_full_name="")
        | {"model": (list[Any], None)},
    ),
    "InTimeAccumulateWeightedAggregator": ComponentKind(
        "aggregator",
        {"expected_data_kind": (Literal["WEIGHTS", "WEIGHT_DIFF"], "WEIGHT_DIFF"), "exclude_vars": (str, "")}
        | {"weigh_by_local_iter": (bool, True)},
        passes="aggregation_weights:site_weights",
    ),
    "SimpleModelShareableGenerator": ComponentKind("shareable generator"),
    "FullModelShareableGenerator": ComponentKind("shareable generator"),
    "IntimeModelSelector": _SELECTOR,
    "SimpleIntimeModelSelector": _SELECTOR,
} | {
    name: ComponentKind("accessory", idle=idle)
    for name, idle in {
        "CellPipe": "mode site_name token root_url secure_mode workspace_dir",
        "FilePipe": "mode root_path file_check_interval",
        "ExternalConfigurator": "component_ids config_file_name",
        "MetricRelay": """pipe_id event_type fed_event read_interval heartbeat_interval heartbeat_timeout
            pipe_channel_name bootstrap_file_name""",
        "ConvertToFedEvent": "events_to_convert fed_event_prefix",
        "TBAnalyticsReceiver": "tb_folder events",
        "MetricsArtifactWriter": "results_dir summary_file_name round_file_name limits",
        "ValidationJsonGenerator": "results_dir json_file_name",
        "CWEResultPrinter": "",
        "NumberMetricComparator": "",
        "PTFileModelLocator": "pt_persistor_id",
        "NPModelLocator": "model_dir model_name",
    }.items()
}

# Arguments that are accepted only while they are left empty.
UNSUPPORTED = {
    "filter_id": "ccwf never skips a filter. Apply it in the training script.",
    "from_nvflare_converter_id": "Convert the weights in the training script.",
    "to_nvflare_converter_id": "Convert the weights in the training script.",
    "clean_up_script": "Clean up at the end of the training script.",
    "aggregator": "Leave it out for a weighted average, or choose a strategy with the override fedavg.strategy.",
    "stop_cond": "To stop early, give a model selector and the override fedavg.patience.",
    "fedprox_mu": "Add the proximal term in the training script.",
}

# Arguments of which only the default is accepted, by the role of their class.
ONLY_DEFAULT = {
    ("aggregator", "weigh_by_local_iter"): (
        "It is meant for encrypted updates; for a plain mean, send no NUM_STEPS_CURRENT_ROUND."
    ),
    ("selector", "validation_metric_name"): "Send the score in the FLModel's metrics, and name it in key_metric.",
    ("workflow", "ignore_result_error"): "Remove it. An error at a site then fails the job, which can be resumed.",
}

# The arguments in which a site fills in `{SITE_NAME}` and its like, beside a model's own.
FILLED_AT_THE_SITE = ("script", "command", "task_script_path", "task_script_args", "source_ckpt_file_full_name")

# What to do about an unknown class, by the first pattern that its name matches.
ALTERNATIVES = {
    r"^HE|Privacy|Filter|ExcludeVars|[Qq]uantizer|cryptor": "ccwf has no filters: do that in the training script.",
    r"CyclicController|^Cyclic$": "Use CyclicServerController with CyclicClientController.",
    r"CrossSite|GlobalModelEval": "Use CrossSiteEvalServerController with CrossSiteEvalClientController.",
    r"Executor|Learner|Trainer|Validator": "Write the training as a script, and run it with ClientAPIExecutor.",
    r"Aggregator": "Use InTimeAccumulateWeightedAggregator, or a strategy in a job.yaml.",
    r"Persistor": "Use PTFileModelPersistor or NPFileModelPersistor.",
    r"Generator": "Use SimpleModelShareableGenerator; a server optimizer is a strategy in a job.yaml.",
    r"Receiver|Writer|Sender": "Remove it: logged metrics are always kept in result.json.",
    r"Comparator|Selector": "Use IntimeModelSelector, with key_metric and negate_key_metric.",
    r"Controller|Scatter|Fed|Scaffold": "Use the swarm, cyclic or FedAvg controller, or write a workflow for job.yaml.",
    r"": "Remove it, or move what it does into the training script.",
}
