"""NVFlare's persistors: the initial model, and the result files under NVFlare's names."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ...disk import replacing
from ...errors import Error
from ...job.plugins import importable

NUMPY_KEY = "numpy_key"
_NUMPY_DEFAULT = ((1, 2, 3), (4, 5, 6), (7, 8, 9))


@dataclass(frozen=True)
class Persistor:
    """Where a job's first model comes from, and the names of its result files."""

    app: str
    torch: bool
    last_file: str
    best_file: str
    model: Any = None
    """A class as {path, args}, or NumPy's values."""
    checkpoint: str = ""
    """A file to start from, absolute or relative to the app's custom/."""
    stepped_model: Any = None
    """The class that an optimizer steps, as {path, args}. A checkpoint does not tell its buffers from parameters."""

    def initial_model(self, folder: Path, site_app: str, seed: int, fill_at_site: Callable[[str], str]) -> Any:
        import numpy as np

        from ...tensors.entries import mark_buffers, named_values
        from ...tensors.model_files import read_entries

        custom = folder / self.app / "custom"
        fill = self._filler(folder, fill_at_site)
        checkpoint = Path(os.path.normpath(custom / fill(self.checkpoint)))  # custom/ need not exist
        if self.checkpoint and self.torch:
            entries = read_entries(checkpoint, ".pt")
            if self.stepped_model:
                _, buffers = named_values(self._torch_module(self.stepped_model, custom, site_app, seed, fill))
                entries.tensors = mark_buffers(entries.tensors, lambda name: name in buffers)
            return entries
        if self.checkpoint:
            return {NUMPY_KEY: np.load(checkpoint, allow_pickle=False)}
        if not self.torch:
            return {NUMPY_KEY: np.array(self.model or _NUMPY_DEFAULT, np.float32)}
        return self._torch_module(self.model, custom, site_app, seed, fill)

    def _torch_module(self, model: Any, custom: Path, site_app: str, seed: int, fill: Callable[[str], str]) -> Any:
        """An instance of a PyTorch class in the folder `custom`, whose weights are drawn by `seed`."""
        from ...tensors.arrays import import_torch

        torch = import_torch()
        with torch.random.fork_rng(devices=[]):  # the script's own random numbers stay as they would have been
            torch.default_generator.manual_seed(seed)
            if self.app != site_app:  # the server's app, whose modules may be named like the site's
                with importable(custom):
                    return build_class(model, fill)
            if str(custom) not in sys.path:
                sys.path.insert(0, str(custom))
            return build_class(model, fill)

    def _filler(self, folder: Path, fill_at_site: Callable[[str], str]) -> Callable[[str], str]:
        """What fills in the variables. The directories are those of the persistor's app, which may be the server's."""
        custom = folder / self.app / "custom"

        def fill(text: str) -> str:
            text = text.replace("{JOB_CUSTOM_DIR}", str(custom))
            return fill_at_site(text.replace("{JOB_CONFIG_DIR}", str(custom.with_name("config"))))

        return fill

    def write(self, which: str, weights: dict[str, Any] | None, directory: Path) -> None:
        """Write the model `last` or `best` as NVFlare would. With no weights, remove its file."""
        import numpy as np

        from ...tensors.arrays import import_torch
        from ...tensors.packed import to_torch

        path = directory / (self.last_file if which == "last" else self.best_file)
        try:
            if weights is None:
                path.unlink(missing_ok=True)
                return
            with replacing(path) as partial, partial.open("wb") as file:
                if self.torch:
                    import_torch().save({"model": to_torch(weights)}, file)
                else:
                    np.save(file, weights[NUMPY_KEY])
        except OSError as error:
            raise Error(f"cannot write {path}: {error}") from None


def is_class(argument: Any) -> bool:
    """Whether a model's argument names a class to build. NVFlare builds none that stands within a list or mapping."""
    if not isinstance(argument, dict) or argument.get("config_type") == "dict":
        return False
    parts = str(argument.get("path") or argument.get("class_path")).split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts)) and isinstance(argument.get("args") or {}, dict)


def build_class(named: dict[str, Any], fill: Callable[[str], str]) -> Any:
    """An instance of the class that is named as {path, args}. `fill` replaces the variables in its arguments."""
    module, _, name = str(named.get("path") or named["class_path"]).rpartition(".")
    given = named.get("args") or {}
    arguments = {
        key: build_class(value, fill) if is_class(value) else _filled(value, fill) for key, value in given.items()
    }
    return getattr(import_module(module), name)(**arguments)


def _filled(value: Any, fill: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(entry, fill) for key, entry in value.items()}
    if isinstance(value, list):
        return [_filled(item, fill) for item in value]
    return fill(value) if isinstance(value, str) else value
