"""The server's workflows, and their halves at the sites."""

from typing import Annotated, Any

from msgspec import Meta

from ....config.arguments import REQUIRED
from .kind import ComponentKind, Seconds, texts


def _server(use: str, prefix: str, passes: str, idle: str = "", **reads: tuple[Any, Any]) -> ComponentKind:
    shared = """start_task_timeout configure_task_timeout task_check_period job_status_check_interval progress_timeout
        participating_clients max_status_report_interval private_p2p"""
    return ComponentKind("workflow", texts(task_name_prefix=prefix) | reads, idle, f"{shared} {passes}", use)


def _server_controlled(use: str, reads: dict[str, Any], idle: str = "", passes: str = "", **more: Any) -> ComponentKind:
    return ComponentKind("workflow", reads, idle, passes, use, server_controlled=True, **more)


_LEARNER = texts(learn_task_name="train", persistor_id="persistor", shareable_generator_id="shareable_generator")
_ACKS = """task_name_prefix learn_task_check_interval learn_task_abort_timeout learn_task_ack_timeout
    final_result_ack_timeout"""
_CENTRAL = (
    "allow_empty_global_weights task_check_period persist_every_n_rounds memory_gc_rounds enable_tensor_disk_offload"
)
_STRICT = {"ignore_result_error": (bool, False)}
_FIVE_ROUNDS = {"num_rounds": "5"}
_FEDAVG = _server_controlled(
    "fedavg",
    texts(persistor_id="persistor", task_name="train", exclude_vars="", save_filename="FL_global_model.pt")
    | {"fedprox_mu": (Annotated[float, Meta(ge=0, le=1e30)], 0)}
    | {"stop_cond": (str, ""), "patience": (int, 0)}
    | _STRICT,
    f"{_CENTRAL} model aggregator",
    "num_rounds start_round num_clients:sites_per_round min_clients:sites_per_round aggregation_weights:site_weights",
    defaults=_FIVE_ROUNDS | {"sites_per_round": "3"},
    may_be_empty="persistor_id",
)
_FEDOPT = _FEDAVG._replace(
    reads={
        **_FEDAVG.reads,
        "source_model": (str | dict[str, Any], REQUIRED),
        "optimizer_args": (dict[str, Any], {"name": "SGD", "args": {"lr": 1.0, "momentum": 0.6}}),
        "lr_scheduler_args": (dict[str, Any], {"name": "CosineAnnealingLR", "args": {"T_max": 3, "eta_min": 0.9}}),
    },
    idle=f"{_FEDAVG.idle} device",
    may_be_empty="persistor_id lr_scheduler_args",
)
_LOCATING = texts(model_locator_id="", formatter_id="", validation_task_name="validate")
_VALIDATION_TIMEOUT = {"validation_timeout": (Seconds, 0)}
_EVALUATING = "task_check_period cross_val_dir cleanup_models wait_for_clients_timeout"

WORKFLOWS = {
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
        eval_task_timeout=(Seconds, 0),
    ),
    "FedAvg": _FEDAVG,
    "PTFedAvg": _FEDAVG,
    "FedOpt": _FEDOPT,
    "ScatterAndGather": _server_controlled(
        "fedavg",
        texts(persistor_id="", train_task_name="train", aggregator_id="aggregator")
        | texts(shareable_generator_id="shareable_generator")
        | {"min_clients": (int, 1000), "train_timeout": (Seconds, 0)}
        | _STRICT,
        f"{_CENTRAL} wait_time_after_min_received snapshot_every_n_rounds",
        "num_rounds start_round",
        defaults=_FIVE_ROUNDS,
    ),
    "CyclicController": _server_controlled(
        "cyclic",
        texts(persistor_id="persistor", shareable_generator_id="shareable_generator", task_name="train")
        | {"order": (str | list[str], "FIXED")},
        """task_assignment_timeout task_check_period persist_every_n_rounds snapshot_every_n_rounds memory_gc_rounds
        allow_early_termination""",
        "num_rounds",
        defaults=_FIVE_ROUNDS,
    ),
    "Cyclic": _server_controlled(
        "cyclic",
        texts(persistor_id="persistor") | _STRICT,
        "allow_empty_global_weights task_check_period memory_gc_rounds",
        "num_rounds start_round num_clients:sites_per_round",
        defaults=_FIVE_ROUNDS | {"sites_per_round": "2"},
        may_be_empty="persistor_id",
    ),
    "CrossSiteModelEval": _server_controlled(
        "cross_site_eval",
        _LOCATING | texts(submit_model_task_name="submit_model") | _VALIDATION_TIMEOUT,
        f"{_EVALUATING} submit_model_timeout",
        "participating_clients",
        may_be_empty="submit_model_task_name",
    ),
    "GlobalModelEval": _server_controlled(
        "cross_site_eval",
        _LOCATING | texts(model_locator_id=REQUIRED) | _VALIDATION_TIMEOUT,
        _EVALUATING,
        "participating_clients",
    ),
    "CrossSiteEval": _server_controlled(
        "cross_site_eval",
        texts(persistor_id="persistor")
        | {"server_models": (list[str], ["FL_global_model.pt"])}
        | _VALIDATION_TIMEOUT
        | _STRICT,
        "allow_empty_global_weights task_check_period cross_val_dir submit_model_timeout",
        "participating_clients",
        may_be_empty="server_models",
    ),
    "EvalController": _server_controlled("cross_site_eval", texts(persistor_id=REQUIRED) | {"timeout": (Seconds, 0)}),
    # Neither a script nor a ModelLearner can answer its task, and a persistor's model wins over the answer.
    "InitializeGlobalWeights": ComponentKind(
        "workflow",
        idle="""task_name min_responses_required wait_time_after_min_received task_timeout weights_prop_name
        weight_method weights_client_name""",
        note="asks no site for weights here. The job starts from its persistor's model, which wins in NVFlare too.",
    ),
    "SwarmClientController": ComponentKind(
        "controller",
        _LEARNER | texts(aggregator_id="aggregator"),
        f"""{_ACKS} request_to_submit_result_max_wait request_to_submit_result_msg_timeout max_concurrent_submissions
        request_to_submit_result_interval memory_gc_rounds cuda_empty_cache enable_tensor_disk_offload
        metric_comparator_id""",
        "learn_task_timeout min_responses_required wait_time_after_min_resps_received",
        "swarm",
    ),
    "CyclicClientController": ComponentKind("controller", _LEARNER, _ACKS, use="cyclic"),
    "CrossSiteEvalClientController": ComponentKind(
        "controller",
        texts(validation_task_name="validate", submit_model_task_name="submit_model", persistor_id="persistor"),
        "task_name_prefix get_model_timeout",
        use="cross_site_eval",
    ),
}
