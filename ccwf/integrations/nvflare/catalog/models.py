"""The components that load, average, rank and save a workflow's model."""

from typing import Any, Literal

from .kind import ComponentKind, texts

_AGGREGATOR = ComponentKind(
    "aggregator",
    {"expected_data_kind": (Literal["WEIGHTS", "WEIGHT_DIFF"], "WEIGHT_DIFF"), "exclude_vars": (str, "")}
    | {"weigh_by_local_iter": (bool, True)},
    passes="aggregation_weights:site_weights",
)
_SELECTOR = ComponentKind(
    "selector",
    texts(key_metric="val_accuracy", validation_metric_name="initial_metrics")
    | {"negate_key_metric": (bool, None), "weigh_by_local_iter": (bool, False)},
    passes="aggregation_weights:score_weights",
)

MODEL_HANDLERS = {
    "PTFileModelPersistor": ComponentKind(
        "persistor",
        texts(global_model_file_name="FL_global_model.pt", best_global_model_file_name="best_FL_global_model.pt")
        | texts(source_ckpt_file_full_name="", exclude_vars="")
        | {"allow_numpy_conversion": (bool, True)},
        "model load_weights_only load_device filter_id",
    ),
    "TFModelPersistor": ComponentKind(
        "persistor", texts(save_name="tf_model.weights.h5", source_ckpt_file_full_name=""), "model filter_id"
    ),
    "NPFileModelPersistor": ComponentKind(
        "persistor",
        texts(last_global_model_file_name="last_global_model.npy", source_ckpt_file_full_name="")
        | texts(best_global_model_file_name="best_global_model.npy", model_dir="models")
        | texts(model_file_name="model.npy", initial_model_file_name=""),
    ),
    "NPModelPersistor": ComponentKind(
        "persistor",
        texts(model_name="server.npy", model_dir="models", source_ckpt_file_full_name="")
        | {"model": (list[Any], None)},
    ),
    "InTimeAccumulateWeightedAggregator": _AGGREGATOR,
    "AccumulateWeightedAggregator": _AGGREGATOR,
    "SimpleModelShareableGenerator": ComponentKind("shareable generator"),
    "FullModelShareableGenerator": ComponentKind("shareable generator"),
    "PTFedOptModelShareableGenerator": ComponentKind(
        "shareable generator",
        {
            "source_model": (str | dict[str, Any], "model"),
            "optimizer_args": (dict[str, Any], None),
            "lr_scheduler_args": (dict[str, Any], None),
        },
        "device",
    ),
    "PTFileModelLocator": ComponentKind("model locator", texts(pt_persistor_id="")),
    "NPModelLocator": ComponentKind(
        "model locator", texts(model_dir="models") | {"model_name": (str | dict[str, str], "server.npy")}
    ),
    "NPFormatter": ComponentKind("formatter"),
    "IntimeModelSelector": _SELECTOR,
    "SimpleIntimeModelSelector": _SELECTOR,
}
