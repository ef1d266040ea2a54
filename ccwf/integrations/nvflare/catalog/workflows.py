"""The server's workflows, and their halves at the sites."""

from typing import Any

from .kind import ComponentKind, Seconds, texts


def _server(use: str, prefix: str, passes: str, idle: str = "", **reads: tuple[Any, Any]) -> ComponentKind:
    shared = """start_task_timeout configure_task_timeout task_check_period job_status_check_interval progress_timeout
        participating_clients max_status_report_interval private_p2p"""
    return ComponentKind("workflow", texts(task_name_prefix=prefix) | reads, idle, f"{shared} {passes}", use)


_LEARNER = texts(learn_task_name="train", persistor_id="persistor", shareable_generator_id="shareable_generator")
_ACKS = """task_name_prefix learn_task_check_interval learn_task_abort_timeout learn_task_ack_timeout
    final_result_ack_timeout"""
_CENTRAL = (
    "allow_empty_global_weights task_check_period persist_every_n_rounds memory_gc_rounds enable_tensor_disk_offload"
)
_STRICT = {"ignore_result_error": (bool, False)}
_FEDAVG = ComponentKind(
    "workflow",
    texts(persistor_id="persistor", task_name="train", exclude_vars="", save_filename="FL_global_model.pt") | _STRICT,
    f"{_CENTRAL} patience model aggregator stop_cond fedprox_mu",
    "num_rounds start_round num_clients:sites_per_round min_clients:sites_per_round aggregation_weights:site_weights",
    "fedavg",
)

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
    "ScatterAndGather": ComponentKind(
        "workflow",
        texts(persistor_id="", train_task_name="train", aggregator_id="aggregator")
        | texts(shareable_generator_id="shareable_generator")
        | {"min_clients": (int, 1000), "train_timeout": (Seconds, 0)}
        | _STRICT,
        f"{_CENTRAL} wait_time_after_min_received snapshot_every_n_rounds",
        "num_rounds start_round",
        "fedavg",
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
