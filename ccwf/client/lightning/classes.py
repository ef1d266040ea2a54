"""Our callbacks and logger as classes of Lightning, which comes as two packages that refuse each other's classes."""

import functools
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...errors import Error
from .compatibility import check_compatibility
from .optimizers import OptimizerKeeper
from .ranks import check_launcher
from .result_logger import ResultLogger
from .tasks import TaskAnswerer

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}  # by their top-level names
# For each public name: what the class does, and the module and name of its base within either package.
_CLASSES: dict[str, tuple[type, str, str]] = {
    "FLCallback": (TaskAnswerer, "callbacks", "Callback"),
    "RestoreState": (OptimizerKeeper, "callbacks", "Callback"),
    "logger": (ResultLogger, "loggers", "Logger"),
}


def add_callbacks(trainer: Any, restore_state: bool, load_state_dict_strict: bool, update_fit_loop: bool) -> None:
    """Give the trainer those of our callbacks that it lacks."""
    tops = {base.__module__.partition(".")[0] for base in type(trainer).__mro__ if base.__name__ == "Trainer"}
    packages = tuple(package for top, package in _PACKAGES.items() if top in tops)
    if not packages:
        raise Error(f"patch() takes a Trainer of lightning or pytorch_lightning, not {type(trainer).__name__}")
    check_compatibility(trainer)
    check_launcher(trainer)
    if not any(isinstance(callback, TaskAnswerer) for callback in trainer.callbacks):
        answerer = _derived("FLCallback", packages)(trainer.global_rank, load_state_dict_strict, update_fit_loop)
        trainer.callbacks.append(answerer)
    if restore_state and not any(isinstance(callback, OptimizerKeeper) for callback in trainer.callbacks):
        trainer.callbacks.append(_derived("RestoreState", packages)())


def public_class(name: str) -> type:
    """The class for a script to use by itself. It suits each installed package, since its trainer is not known yet."""
    packages = tuple(package for top, package in _PACKAGES.items() if find_spec(top))
    if not packages:
        raise Error(f"{name} needs Lightning, which is not installed here. Try: pip install lightning")
    return _derived(name, packages)


@functools.cache
def _derived(name: str, packages: tuple[str, ...]) -> type:
    behaviour, module, base = _CLASSES[name]
    bases = [getattr(import_module(f"{package}.{module}"), base) for package in packages]
    return type(name, (behaviour, *bases), {"__module__": __package__, "__doc__": behaviour.__doc__})
