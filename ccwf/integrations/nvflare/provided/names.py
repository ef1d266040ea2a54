"""The table of NVFlare's modules that ccwf provides, each with its names. aliases.py installs it."""

from typing import NamedTuple

from ....client import model
from . import client_extras, constants, fl_context, model_learner, utilities


class Late(NamedTuple):
    """A name whose module imports a framework, and so is loaded only when a job asks for it."""

    module: str
    name: str | None = None
    """What that module calls it, where that differs."""


def _of(module: object, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


_FEDPROX_LOSS: dict[str, object] = {"PTFedProxLoss": Late(f"{__package__}.fedprox_loss")}
_LIGHTNING = Late("ccwf.client.lightning")

CLIENT_MODULES: dict[str, dict[str, object]] = {
    "client": _of(client_extras, "clear evaluate get_config train"),
    "client.api": _of(client_extras, "clear get_config"),
    "client.hf": _of(client_extras, "evaluate get_config train"),
    "client.lightning": _of(client_extras, "get_config"),
    "client.tracking": {},
}
"""The modules of ccwf that NVFlare has under the same path, each with the names that they get on top in a job."""

MODULES: dict[str, dict[str, object]] = {
    "apis.analytix": _of(model, "AnalyticsDataType"),
    "apis.dxo": _of(model, "MetaKey"),
    "apis.event_type": _of(constants, "EventType"),
    "apis.fl_constant": {"FLMetaKey": model.MetaKey} | _of(constants, "FLContextKey ReturnCode"),
    "apis.fl_context": _of(fl_context, "FLContext"),
    "apis.fl_exception": _of(model_learner, "TaskExecutionError"),
    "apis.signal": _of(fl_context, "Signal"),
    "app_common.abstract.fl_model": _of(model, "FLModel MetaKey ParamsType"),
    "app_common.abstract.model_learner": _of(model_learner, "ModelLearner"),
    "app_common.app_constant": _of(model, "ModelName")
    | _of(constants, "AlgorithmConstants AppConstants DefaultCheckpointFileName ValidateType"),
    "app_common.np.constants": _of(constants, "NPConstants"),
    "app_common.pt.pt_fedproxloss": _FEDPROX_LOSS,
    "app_common.utils.fedprox_utils": _of(utilities, "get_fedprox_mu"),
    "app_common.utils.fl_model_utils": _of(utilities, "FLModelUtils"),
    "app_opt.hf": {"patch": Late("ccwf.client.hf")},
    "app_opt.hf.api": {"patch": Late("ccwf.client.hf")},
    "app_opt.lightning": {"FLCallback": _LIGHTNING, "patch": _LIGHTNING},
    "app_opt.lightning.api": {"FLCallback": _LIGHTNING, "patch": _LIGHTNING, "FL_META_KEY": "__fl_meta__"},
    "app_opt.lightning.callbacks": {"RestoreState": _LIGHTNING},
    "app_opt.lightning.loggers.client_logger": {"ClientLogger": _LIGHTNING._replace(name="logger")},
    "app_opt.pt": _FEDPROX_LOSS,
    "app_opt.pt.fedproxloss": _FEDPROX_LOSS,
    "client.config": _of(constants, "ConfigKey ExchangeFormat TransferType"),
    "client.decorator": _of(client_extras, "evaluate train"),
    "fuel.utils.log_utils": _of(utilities, "get_module_logger get_obj_logger get_script_logger"),
}
