"""The arguments and classes that ccwf refuses, and what to do in their place."""

# Arguments that are accepted only while they are left empty.
UNSUPPORTED = {
    "filter_id": "ccwf never skips a filter, and has none for a saved model. Filter the updates.",
    "from_nvflare_converter_id": "Convert the weights in the training script.",
    "to_nvflare_converter_id": "Convert the weights in the training script.",
    "clean_up_script": "Clean up at the end of the training script.",
    "aggregator": "Leave it out for a weighted average, or choose a strategy with the override fedavg.strategy.",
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

OTHER_FILTERS = (
    "It runs PercentilePrivacy, SVTPrivacy and ExcludeVars, and never skips a filter. "
    "Do the same in the training script, and then remove it."
)

# What to do about an unknown class, by the first pattern that its name matches.
ALTERNATIVES = {
    r"^HE|Privacy|Filter|ExcludeVars|[Qq]uantizer|cryptor": OTHER_FILTERS,
    r"CrossSite|ModelEval": "Use CrossSiteModelEval.",
    r"Locator": "Use PTFileModelLocator or NPModelLocator.",
    r"Formatter": "Remove it, and the formatter_id: the scores are in result.json and cross_val_results.json.",
    r"Executor|Learner|Trainer|Validator": "Run a script with ClientAPIExecutor, or a ModelLearner with its executor.",
    r"Aggregator": "Use InTimeAccumulateWeightedAggregator, or a strategy in a job.yaml.",
    r"Persistor": "Use PTFileModelPersistor or NPFileModelPersistor.",
    r"Generator": "Use FullModelShareableGenerator, or PTFedOptModelShareableGenerator for a server optimizer.",
    r"Receiver|Writer|Sender": "Remove it: logged metrics are always kept in result.json.",
    r"Comparator|Selector": "Use IntimeModelSelector, with key_metric and negate_key_metric.",
    r"Controller|Scatter|Fed|Scaffold": "Use the swarm, cyclic or FedAvg controller, or write a workflow for job.yaml.",
    r"": "Remove it, or move what it does into the training script.",
}
