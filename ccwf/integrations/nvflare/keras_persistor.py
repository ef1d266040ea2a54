"""NVFlare's `TFModelPersistor`, through Keras 3 and so on any of its backends."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ...disk import replacing
from ...errors import Error
from ...job.plugins import importable
from .persistors import Persistor, build_class

LAYER_SEPARATOR = "_nvf_"  # NVFlare names a layer's first tensor as in dense_nvf_0
WEIGHTS_SUFFIX = ".weights.h5"  # Keras 3 saves weights under no other


@dataclass(frozen=True, kw_only=True)
class KerasPersistor(Persistor):
    """A persistor whose `model` is a Keras class. It builds an instance to write a result too, as Keras needs one."""

    folder: Path
    """The job's folder."""

    def initial_model(self, folder: Path, site_app: str, seed: int, fill_at_site: Callable[[str], str]) -> Any:
        from ...client.layer_lists import by_tensor  # late, since `ccwf check` must not load NumPy
        from ...tensors.entries import is_known_buffer, mark_buffers, model_entries

        fill = self._filler(folder, fill_at_site)
        model = self._build(seed, fill)
        if self.checkpoint:
            model.load_weights(os.path.normpath(folder / self.app / "custom" / fill(self.checkpoint)))
        entries = model_entries(by_tensor({layer.name: layer.get_weights() for layer in model.layers}, LAYER_SEPARATOR))
        variables = by_tensor({layer.name: layer.weights for layer in model.layers}, LAYER_SEPARATOR)
        entries.tensors = mark_buffers(entries.tensors, lambda name: is_known_buffer(variables[name].path))
        return entries

    def write(self, which: str, weights: dict[str, Any] | None, directory: Path) -> None:
        from ...client.layer_lists import by_layer

        if weights is None:
            super().write(which, None, directory)
            return
        model = self._build(None, self._filler(self.folder, str))
        for name, arrays in by_layer(weights, LAYER_SEPARATOR).items():
            model.get_layer(name).set_weights(arrays)
        path = directory / (self.last_file if which == "last" else self.best_file)
        try:
            with replacing(path) as partial, tempfile.TemporaryDirectory(dir=directory, prefix=".") as scratch:
                saved = Path(scratch, f"model{WEIGHTS_SUFFIX}")
                model.save_weights(saved)
                shutil.move(saved, partial)
        except OSError as error:
            raise Error(f"cannot write {path}: {error}") from None

    def _build(self, seed: int | None, fill: Callable[[str], str]) -> Any:
        """A new instance with weights, whose layers have the names that a script's first instance gives them."""
        custom = self.folder / self.app / "custom"
        with nullcontext() if str(custom) in sys.path else importable(custom):
            import_module(self.model["path"].rpartition(".")[0])  # before Keras, whose backend it may choose
            keras = import_module("keras")
            keras.backend.clear_session()  # which starts the automatic names of this thread at `dense` again
            if seed is not None:
                keras.utils.set_random_seed(seed)
            model = build_class(self.model, fill)
            if not isinstance(model, keras.Model):
                raise Error(f"TFModelPersistor needs a model of Keras 3, and {self.model['path']} is none")
            if not model.built and not hasattr(model, "_input_shape"):
                raise Error(f"{self.model['path']} has no weights yet. Build it in __init__, or set its _input_shape")
            if not model.built:
                model.build(input_shape=model._input_shape)
        return model
