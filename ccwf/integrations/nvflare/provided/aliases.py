"""NVFlare's import paths, which lead to `ccwf.client` in a job's processes and nowhere else."""

import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

from ....errors import shareable
from .names import CLIENT_MODULES, MODULES, Late


def write_shim(directory: Path) -> None:
    """Write a module `nvflare` that installs the aliases. Early on an import path, it hides an installed NVFlare."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "nvflare.py").write_text(f"import {__name__}\n\n{__name__}.install()\n")


def install() -> None:
    """Make NVFlare's import paths lead to ccwf in this process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "nvflare"]:
        del sys.modules[name]
    for path, names in CLIENT_MODULES.items():
        module = import_module(f"ccwf.{path}")
        vars(module).update(names)
        _register(f"nvflare.{path}", module)
    for path, names in MODULES.items():
        module = _package(f"nvflare.{path}")
        vars(module).update({name: value for name, value in names.items() if not isinstance(value, Late)})
        vars(module)["__getattr__"] = functools.partial(_load_late, path)
    if _Refusal not in sys.meta_path:
        sys.meta_path.insert(0, _Refusal)


def aliased_modules() -> dict[str, object]:
    """Each module that `install` would put in place, or a stand-in with the same names. Nothing is installed."""
    modules: dict[str, object] = {}
    for path, names in MODULES.items():
        parts = f"nvflare.{path}".split(".")
        for length in range(1, len(parts)):
            modules.setdefault(".".join(parts[:length]), SimpleNamespace())
        modules[".".join(parts)] = SimpleNamespace(**names)
    for path, names in CLIENT_MODULES.items():
        modules[f"nvflare.{path}"] = SimpleNamespace(**vars(import_module(f"ccwf.{path}")) | names)
    return modules


def _load_late(path: str, name: str) -> object:
    """What Python calls for a name that the provided module at `path` does not have yet."""
    late = MODULES[path].get(name)
    if not isinstance(late, Late):
        raise shareable(AttributeError(f"nvflare.{path} has no {name!r} in a ccwf job"))
    return getattr(import_module(late.module), late.name or name)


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
            offer = "the Client API, ModelLearner, and the names that go with them"
            text = f"{name} is not available in a ccwf job. Of NVFlare, ccwf provides {offer}"
            # With a `name`, Python would replace this text in `from package import name`.
            raise shareable(ModuleNotFoundError(text))
