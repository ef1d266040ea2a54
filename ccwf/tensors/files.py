"""Model files: safetensors out, safetensors, .npz or PyTorch's weights in. None can run code when it is read."""

import hashlib
import pickle  # for its exception alone
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..disk import replacing
from ..errors import Error, shareable
from .layout import numpy_dtype
from .packed import Packed, Weights, as_array, import_torch


def write_model(model: Packed, path: Path) -> str:
    """Put the whole file on the disk, or leave `path` as it was. Returns the file's SHA-256."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # The library renames a private file of its own into place, which a killed writer would leave among the models.
    scratch = path.with_name(f".{path.name}.writing")
    try:
        with replacing(path) as partial:
            scratch.mkdir(exist_ok=True)
            save_file(model.views(), written := scratch / path.name)  # it needs contiguous arrays, as these views are
            shutil.copymode(partial, written)
            with written.replace(partial).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, SafetensorError) as error:
        raise Error(f"cannot write {path}: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return digest


def read_model(path: Path, suffix: str = "") -> Weights:
    """`suffix` names the format of a file whose own name does not."""
    from safetensors import SafetensorError, safe_open
    from safetensors.numpy import load_file

    suffix = suffix or path.suffix.lower()
    try:
        if suffix in (".pt", ".pth"):
            return _read_torch(path)
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        with safe_open(path, "numpy") as stored:
            if any(stored.get_slice(name).get_dtype() == "BF16" for name in stored.keys()):  # noqa: SIM118
                numpy_dtype("bfloat16")  # registers the dtype with NumPy
        return load_file(path)
    except FileNotFoundError:
        raise Error(f"the model file {path} does not exist") from None
    except (OSError, ValueError, TypeError, EOFError, SafetensorError, zipfile.BadZipFile) as error:
        raise Error(f"cannot read the model file {path}: {error}") from None


def _read_torch(path: Path) -> Weights:
    """A state dict, alone or under one of the usual keys of a training checkpoint."""
    try:
        found = import_torch().load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, IndexError, KeyError):
        raise shareable(ValueError("it is damaged, or holds more than weights. Save model.state_dict()")) from None
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(found, Mapping) and isinstance(found.get(key), Mapping):
            found = found[key]
    if not isinstance(found, Mapping):
        raise shareable(ValueError("it holds no state dict"))
    return {name: as_array(name, value) for name, value in found.items()}
