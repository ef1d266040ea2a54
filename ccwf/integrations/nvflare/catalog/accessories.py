"""The components that cannot change a result, or whose work the engine does."""

from .kind import ComponentKind

ACCESSORIES = {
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
