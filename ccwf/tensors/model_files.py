"""Model files: safetensors out, safetensors, .npz or PyTorch's weights in. None can run code when it is read."""

import hashlib
import re
import shutil
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import numpy as np

from ..disk import replacing
from ..errors import DiskFault, Error, shareable, too_new
from .arrays import are_equal
from .entries import Entries, mark_buffers, model_entries
from .layout import ITEM_SIZES, Tensor, TensorError, numpy_dtype
from .origin import Origin
from .packed import Packed, Weights
from .torch_files import read_state_dict

METADATA_KEY = "ccwf"  # the only one, since safetensors writes several in an order that varies
FORMAT = 2  # files of format 1 have no metadata
_SAFETENSORS_DTYPES = {"F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"}


class _Versioned(msgspec.Struct):
    """The one field that the metadata of every format has. It is read first, so that a newer format can be named."""

    format: int


class _Metadata(_Versioned, omit_defaults=True):
    """What a model is besides its tensors, as JSON under `METADATA_KEY`."""

    job: str
    round: int | None
    bundle: str
    order: list[str]
    ties: dict[str, str]
    loose_ties: list[str]
    buffers: list[str]
    extra_state: dict[str, bytes]
    lacks: tuple[str, ...] = ()
    site: str = ""


def write_model(model: Packed, path: Path, origin: Origin = Origin()) -> str:  # noqa: B008
    """Put the whole file on the disk, or leave `path` as it was. Returns the file's SHA-256."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    tensors = model.layout.tensors
    metadata = _Metadata(
        format=FORMAT,
        job=origin.job,
        round=origin.round,
        bundle=origin.bundle,
        order=[tensor.name for tensor in tensors],
        ties={tensor.name: tensor.tied_to for tensor in tensors if tensor.tied_to},
        loose_ties=[tensor.name for tensor in tensors if tensor.loose_tie],
        buffers=[tensor.name for tensor in tensors if tensor.buffer],
        extra_state={tensor.name: tensor.extra_state for tensor in tensors if tensor.extra_state},
        lacks=origin.lacks,
        site=origin.site,
    )
    # The library needs contiguous arrays, as these views are.
    arrays = {name: view for name, view in model.views().items() if name not in metadata.extra_state}
    # The library renames a private file of its own into place, which a killed writer would leave among the models.
    scratch = path.with_name(f".{path.name}.writing")
    try:
        with replacing(path) as partial:
            scratch.mkdir(exist_ok=True)
            written = scratch / path.name
            save_file(arrays, written, {METADATA_KEY: msgspec.json.encode(metadata).decode()})
            shutil.copymode(partial, written)
            with written.replace(partial).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, SafetensorError) as error:
        raise DiskFault(f"cannot write {path}: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return digest


def read_model(path: Path, suffix: str = "") -> Weights:
    """A model file as a dict in the model's order, in which tied tensors are one array."""
    return read_entries(path, suffix).values()


def patterns_lacked_by(path: Path) -> tuple[str, ...]:
    """The job's `weights.local` if this file of ccwf's holds only the shared tensors, and else nothing."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as stored:
            metadata = _metadata(path, stored.metadata() or {})
    except (OSError, ValueError, SafetensorError) as error:
        raise Error(f"cannot read the model file {path}: {error}") from None
    return metadata.lacks if metadata else ()


def read_entries(path: Path, suffix: str = "", warn: Callable[[str], None] = lambda message: None) -> Entries:
    """A model file with its ties and buffers, for `pack`. `suffix` names the format if the file's name does not."""
    from safetensors import SafetensorError

    suffix = suffix or path.suffix.lower()
    try:
        if suffix in (".pt", ".pth"):
            return model_entries(read_state_dict(path, warn))
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return model_entries(archive)
        return _read_safetensors(path)
    except FileNotFoundError:
        raise Error(f"the model file {path} does not exist") from None
    except (OSError, ValueError, TypeError, EOFError, SafetensorError, zipfile.BadZipFile, TensorError) as error:
        raise Error(f"cannot read the model file {path}: {error}") from None


def _read_safetensors(path: Path) -> Entries:
    from safetensors import safe_open
    from safetensors.numpy import load_file

    with safe_open(path, "numpy") as stored:
        metadata = _metadata(path, stored.metadata() or {})
        dtypes = {name: stored.get_slice(name).get_dtype() for name in stored.keys()}  # noqa: SIM118
    for name, dtype in dtypes.items():
        if dtype not in _SAFETENSORS_DTYPES:
            raise TensorError(f"tensor {name!r} has dtype {dtype}. Use one of {', '.join(ITEM_SIZES)}")
    if "BF16" in dtypes.values():
        numpy_dtype("bfloat16")  # registers the dtype with NumPy
    arrays = load_file(path)
    entries = model_entries({name: arrays[name] for name in sorted(arrays, key=_by_numbers)})
    return entries if metadata is None else _restored(entries, metadata)


def _metadata(path: Path, found: Mapping[str, str]) -> _Metadata | None:
    if METADATA_KEY not in found:
        return None
    try:
        version = msgspec.json.decode(found[METADATA_KEY], type=_Versioned).format
        if version > FORMAT:
            raise Error(too_new(path, version, FORMAT))
        return msgspec.json.decode(found[METADATA_KEY], type=_Metadata)
    except (msgspec.DecodeError, RecursionError):
        raise shareable(ValueError(f"its metadata {METADATA_KEY!r} is damaged")) from None


def _by_numbers(name: str) -> list[tuple[int, str]]:
    """Sorts layer2 before layer10, which is the best guess at the order of a file that does not record one."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if index % 2 else (0, part) for index, part in enumerate(parts)]


def _restored(entries: Entries, metadata: _Metadata) -> Entries:
    """Give the tensors the order, ties, buffers and extra state that the file's metadata records.

    Another program may have changed the tensors and kept the metadata, so only what is still true of them is applied.
    """
    tensors = {tensor.name: tensor for tensor in entries.tensors}
    for name, value in metadata.extra_state.items():
        tensors.setdefault(name, Tensor(name, "uint8", (0,), extra_state=value))
    loose = set(metadata.loose_ties)
    for name, first in metadata.ties.items():
        if first not in metadata.ties and are_equal(entries.arrays.get(name), entries.arrays.get(first)):
            tensors[name] = tensors[name]._replace(tied_to=first, loose_tie=name in loose)
    names = dict.fromkeys(name for name in [*metadata.order, *tensors] if name in tensors)
    return Entries(mark_buffers(map(tensors.__getitem__, names), set(metadata.buffers).__contains__), entries.arrays)
