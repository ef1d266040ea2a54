"""The components that cannot change a result, or whose work the engine does."""

from .kind import ComponentKind


def _accessories(note: str = "", **arguments: str) -> dict[str, ComponentKind]:
    """A kind for each class that is named, with the names of its arguments."""
    return {name: ComponentKind("accessory", idle=idle, note=note) for name, idle in arguments.items()}


_KEPT = "Values that the sites log go to result.json, under `logged`."
# A job must not choose where a server or a site writes or connects, so a receiver's folder and address are not used.
_COMMANDS = "'ccwf submit --follow' or 'ccwf report'"
RECEIVERS = {"TBAnalyticsReceiver": "tensorboard", "MLflowReceiver": "mlflow"}
_SILENT = _accessories(
    CellPipe="mode site_name token root_url secure_mode workspace_dir",
    FilePipe="mode root_path file_check_interval",
    ExternalConfigurator="component_ids config_file_name",
    MetricRelay="""pipe_id event_type fed_event read_interval heartbeat_interval heartbeat_timeout
        pipe_channel_name bootstrap_file_name""",
    ConvertToFedEvent="events_to_convert fed_event_prefix",
    AnalyticsSender="event_type writer_name",
    MetricsArtifactWriter="results_dir summary_file_name round_file_name limits",
    ValidationJsonGenerator="results_dir json_file_name",
    TBWriter="event_type",
    MLflowWriter="event_type",
    CWEResultPrinter="",
    NumberMetricComparator="",
    TensorClientStreamer="format tasks tensor_send_timeout",
    TensorServerStreamer="format tasks tensor_send_timeout wait_send_task_data_all_clients_timeout",
)
_TRACKERS = (
    _accessories(
        f"writes to tb_events/ in a simulation's workspace. For a deployed job, give --tensorboard DIR to {_COMMANDS}.",
        TBAnalyticsReceiver="tb_folder events",
    )
    | _accessories(
        "writes to mlflow.db in a simulation's workspace, whatever its tracking_uri. For another place, or a deployed "
        f"job, give --mlflow URI to 'ccwf simulate', {_COMMANDS}.",
        MLflowReceiver="tracking_uri kwargs kw_args artifact_location events buffer_flush_time",
    )
    | _accessories(
        f"sends nothing to Weights & Biases here. {_KEPT}",
        WandBReceiver="kwargs wandb_args mode events process_timeout",
        WandBWriter="event_type",
    )
)
_MONITORS = _accessories(
    "collects and sends nothing here. The time that each round took is in result.json.",
    JobStatsReporter="filename json_filename error_filename collect_resources resource_sample_interval",
    JobMetricsCollector="tags streaming_to_server",
    SysMetricsCollector="tags streaming_to_server",
    RemoteMetricsReceiver="events",
    StatsDReporter="site host port",
) | _accessories(
    "moves no logs here. A site's log leaves it only if its policy has share_logs.",
    JobLogStreamer="log_file_name liveness_interval poll_interval target_parent_server",
    JobLogReceiver="dest_dir idle_timeout",
    ErrorLogSender="event_type should_report_error_log",
    LogReceiver="",
)

ACCESSORIES = _SILENT | _TRACKERS | _MONITORS
