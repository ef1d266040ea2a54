"""NVFlare's import paths, which lead to `ccwf.client` in a job's processes and nowhere else."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

from ....client import model
from ....errors import shareable


class AppConstants:
    """NVFlare's names of tasks, and its keys for rounds and models."""

    TASK_TRAIN = "train"
    TASK_VALIDATION = "validate"
    TASK_SUBMIT_MODEL = "submit_model"
    CURRENT_ROUND = "current_round"
    NUM_ROUNDS = "num_rounds"
    MODEL_OWNER = "_model_owner_"
    SUBMIT_MODEL_NAME = "submit_model_name"


class NPConstants:
    """NVFlare's name for the one array of a NumPy model."""

    NUMPY_KEY = "numpy_key"


_MODULES = ("client", "client.api", "client.tracking")
_NAMES: dict[str, dict[str, object]] = {
    "apis.analytix": {"AnalyticsDataType": model.AnalyticsDataType},
    "apis.dxo": {"MetaKey": model.MetaKey},
    "apis.fl_constant": {"FLMetaKey": model.MetaKey},
    "app_common.abstract.fl_model": {
        "FLModel": model.FLModel,
        "MetaKey": model.MetaKey,
        "ParamsType": model.ParamsType,
    },
    "app_common.app_constant": {"AppConstants": AppConstants, "ModelName": model.ModelName},
    "app_common.np.constants": {"NPConstants": NPConstants},
}


def write_shim(directory: Path) -> None:
    """Write a module `nvflare` that installs the aliases. Early on an import path, it hides an installed NVFlare."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "nvflare.py").write_text(f"import {__name__}\n\n{__name__}.install()\n")


def install() -> None:
    """Make NVFlare's import paths lead to ccwf in this process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "nvflare"]:
        del sys.modules[name]
    for path, names in _NAMES.items():
        vars(_package(f"nvflare.{path}")).update(names)
    for path in _MODULES:
        _register(f"nvflare.{path}", import_module(f"ccwf.{path}"))
    if _Refusal not in sys.meta_path:
        sys.meta_path.insert(0, _Refusal)


def aliased_modules() -> dict[str, object]:
    """Each module that `install` would put in place, or a stand-in with the same names. Nothing is installed."""
    modules: dict[str, object] = {f"nvflare.{path}": import_module(f"ccwf.{path}") for path in _MODULES}
    for path, names in _NAMES.items():
        parts = f"nvflare.{path}".split(".")
        modules |= {".".join(parts[:length]): SimpleNamespace() for length in range(1, len(parts))}
        modules[".".join(parts)] = SimpleNamespace(**names)
    return modules


def _package(name: str) -> ModuleType:
    if name not in sys.modules:
        _register(name, module_from_spec(ModuleSpec(name, None, is_package=True)))
    return sys.modules[name]


def _register(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(_package(parent), last, module)


class _Refusal:
    """An import finder that explains why the rest of NVFlare is missing. Python does not ask it for the aliases."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("nvflare."):
            offer = "nvflare.client, its api and tracking modules, FLModel and the constants that go with it"
            text = f"{name} is not available in a ccwf job. Of NVFlare, ccwf provides {offer}"
            # With a `name`, Python would replace this text in `from package import name`.
            raise shareable(ModuleNotFoundError(text))
