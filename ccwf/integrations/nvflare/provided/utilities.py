"""NVFlare's small helpers for an `FLModel` and for logging."""

import logging
import sys
from pathlib import Path
from typing import Any

from ....client.model import FLModel, ParamsType
from ....errors import Error
from .constants import AlgorithmConstants


class FLModelUtils:
    """The helpers for an `FLModel` that need no `Shareable`."""

    @staticmethod
    def get_meta_prop(model: FLModel, key: str, default: Any = None) -> Any:
        return model.meta.get(key, default)

    @staticmethod
    def set_meta_prop(model: FLModel, key: str, value: Any) -> None:
        model.meta[key] = value

    @staticmethod
    def get_configs(model: FLModel) -> Any:
        return model.meta.get("configs")

    @staticmethod
    def update_model(model: FLModel, model_update: FLModel, replace_meta: bool = True) -> FLModel:
        """Put an update's weights, or their sum with its difference, into `model`, and return that."""
        if model.params_type != ParamsType.FULL:
            raise Error("update_model needs a model with whole weights")
        if model_update.params_type == ParamsType.DIFF:
            model.params.update({name: model.params[name] + change for name, change in model_update.params.items()})
        else:
            model.params = model_update.params
        model.meta = model_update.meta if replace_meta else model.meta | model_update.meta
        model.metrics = model_update.metrics
        return model


def get_fedprox_mu(model: FLModel) -> float:
    """The `fedprox_mu` of the job's `FedAvg`, from the model that a task to train has brought."""
    if AlgorithmConstants.FEDPROX_MU not in model.meta:
        raise Error("this model came with no fedprox_mu. Give FedAvg that argument, and ask only in a task to train")
    return float(model.meta[AlgorithmConstants.FEDPROX_MU])


def get_obj_logger(obj: object) -> logging.Logger:
    kind = obj if isinstance(obj, type) else type(obj)
    return _logger(f"{kind.__module__}.{kind.__qualname__}")


def get_module_logger(module: str | None = None, name: str | None = None) -> logging.Logger:
    return _logger(".".join(filter(None, [module or sys._getframe(1).f_globals["__name__"], name])))


def get_script_logger() -> logging.Logger:
    return _logger(Path(sys._getframe(1).f_code.co_filename).stem)


def _logger(name: str) -> logging.Logger:
    """A logger that prints from the level INFO on, as NVFlare's do. What a job prints goes to its site's log."""
    parent = logging.getLogger("nvflare")
    if not parent.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        parent.addHandler(handler)
        parent.setLevel(logging.INFO)
        parent.propagate = False
    return parent.getChild(name)
