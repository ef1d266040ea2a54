"""The filters on the weights that tasks are given and return."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from .kind import ComponentKind

_Positive = Annotated[float, Meta(gt=0, le=1e30)]
_KINDS_OF_DATA: dict[str, tuple[Any, Any]] = {
    "data_kinds": (list[Literal["WEIGHTS", "WEIGHT_DIFF"]], ["WEIGHTS", "WEIGHT_DIFF"])
}

# With a percentile or a gamma outside these limits, NVFlare's PercentilePrivacy lets all pass without a word.
FILTER_KINDS = {
    "ExcludeVars": ComponentKind("filter", _KINDS_OF_DATA | {"exclude_vars": (list[str] | str, "")}),
    "PercentilePrivacy": ComponentKind(
        "filter",
        _KINDS_OF_DATA | {"percentile": (Annotated[float, Meta(ge=0, le=100)], 10), "gamma": (_Positive, 0.01)},
    ),
    "SVTPrivacy": ComponentKind(
        "filter",
        _KINDS_OF_DATA
        | {"fraction": (Annotated[float, Meta(ge=0)], 0.1), "gamma": (_Positive, 1e-5), "tau": (float, 1e-6)}
        | {"epsilon": (_Positive, 0.1), "noise_var": (_Positive, 0.1), "replace": (bool, True)}
        | dict.fromkeys(("epsilon_threshold", "epsilon_query", "epsilon_release"), (_Positive, None)),
    ),
}
