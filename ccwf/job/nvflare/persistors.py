"""NVFlare's persistors: the initial model, and the result files under NVFlare's names."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ...disk import replacing
from ...errors import Error
from ..plugins import importable

NUMPY_KEY = "numpy_key"
_NUMPY_DEFAULT = ((1, 2, 3), (4, 5, 6), (7, 8, 9))


@dataclass(frozen=True)
class Persistor:
    app: str
    torch: bool
    last_file: str
    best_file: str
    model: Any = None
    """A class as {path, args}, or NumPy's values."""
    checkpoint: str = ""

    def initial_model(self, folder: Path, site_app: str, seed: int, fill: Callable[[str], str]) -> Any:
        import numpy as np

        from ...tensors.arrays import import_torch
        from ...tensors.files import read_entries

        custom = folder / self.app / "custom"
        if self.checkpoint and self.torch:
            return read_entries(custom / fill(self.checkpoint), ".pt")
        if self.checkpoint:
            return {NUMPY_KEY: np.load(custom / fill(self.checkpoint), allow_pickle=False)}
        if not self.torch:
            return {NUMPY_KEY: np.array(self.model or _NUMPY_DEFAULT, np.float32)}
        torch = import_torch()
        with torch.random.fork_rng(devices=[]):  # the script's own random numbers stay as they would have been
            torch.default_generator.manual_seed(seed)
            if self.app != site_app:  # the server's app, whose modules may be named like the site's
                with importable(custom):
                    return _build(self.model, fill)
            if str(custom) not in sys.path:
                sys.path.insert(0, str(custom))
            return _build(self.model, fill)

    def write(self, which: str, weights: dict[str, Any] | None, directory: Path) -> None:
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


def _build(value: Any, fill: Callable[[str], str]) -> Any:
    """A model's arguments may hold further classes."""
    if isinstance(value, list):
        return [_build(item, fill) for item in value]
    if not isinstance(value, dict):
        return fill(value) if isinstance(value, str) else value
    module, _, name = str(value.get("path") or value.get("class_path")).rpartition(".")
    if value.get("config_type") == "dict" or not module or not f"{module}{name}".replace(".", "").isidentifier():
        return {key: _build(entry, fill) for key, entry in value.items()}
    arguments = {key: _build(entry, fill) for key, entry in (value.get("args") or {}).items()}
    return getattr(import_module(module), name)(**arguments)
