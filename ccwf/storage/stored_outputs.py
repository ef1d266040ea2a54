"""A workflow's output on the disk: its stored file, and the folder `outputs/<workflow>/` that shows it to people.

The stored file is what receipts, digests and downloads are about. It is a snapshot file with one buffer, which
`workflow/output_codec.py` describes. The folder is made from it: the output's files, or else the value as JSON.
"""

import json
import math
import os
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ..codec import decode, encode
from ..disk import move_aside, put_in_place, remove_tree
from ..errors import DiskFault, Error, too_new
from ..file_names import as_file_name
from ..tensors.arrays import Array
from ..tensors.packed import CHUNK, Packed
from ..tensors.snapshot_file import SnapshotFile, read_snapshot
from ..workflow.output_codec import CommittedOutput, unpack_output
from ..workflow.output_files import OutputFiles
from .receipts import output_folder, result_path, sha256_of

FORMAT = 1
VALUE_FILE = "output.json"
MAX_SHOWN = 250_000  # elements of all of a value's arrays in its JSON


def write_output(packed: Packed, path: Path) -> str:
    """Put the whole stored file on the disk, or leave `path` as it was. Returns the file's SHA-256."""
    SnapshotFile(encode({"format": FORMAT}), [packed]).write(path)
    return sha256_of(path)


def read_output(path: Path, *, writable: bool = False) -> CommittedOutput:
    stored = read_snapshot(path)
    if (version := decode(stored.body, dict[str, int]).get("format", 0)) > FORMAT:
        raise Error(too_new(path, version, FORMAT))
    if not version or len(stored.models) != 1:
        raise Error(f"{path} is not a workflow's output")
    return unpack_output(stored.models[0], writable=writable)


def files_in(output: CommittedOutput, directory: Path) -> dict[Path, bytes | memoryview]:
    """What the output's folder within `directory` is to hold."""
    folder = output_folder(directory, output.workflow)
    if isinstance(output.value, OutputFiles):
        return {folder / as_file_name(path): contents for path, contents in output.value.items()}
    return {folder / VALUE_FILE: _json_text(output.value).encode()}


def has_contents(path: Path, contents: bytes | memoryview) -> bool:
    with suppress(OSError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size == len(contents):
            with path.open("rb") as file:
                pieces = (bytes(contents[at : at + CHUNK]) for at in range(0, len(contents), CHUNK))
                return all(file.read(CHUNK) == piece for piece in pieces)
    return False


def is_shown(output: CommittedOutput, directory: Path) -> bool:
    """Whether the output's folder holds its files as they were written, and no others."""
    folder = output_folder(directory, output.workflow)
    if not folder.is_dir():
        return False
    files = files_in(output, directory)
    found = sum(len(names) for _, _, names in os.walk(folder))
    return found == len(files) and all(map(has_contents, files, files.values()))


def show_output(new: Path, directory: Path, name: str) -> None:
    """Make the folder for the stored file `new`, all at once. Call this before that replaces the result `name`.

    The folder of the result so far is removed if it is as ccwf wrote it. Any other is renamed.
    """
    output = read_output(new)
    if is_shown(output, directory):
        return
    folder = output_folder(directory, output.workflow)
    stored = result_path(directory, name)
    staging = stored.with_name(f".{name}.unpacking")
    try:
        remove_tree(staging)  # of a writer that was killed
        staged = output_folder(staging, output.workflow)
        staged.mkdir(parents=True)
        for path, contents in files_in(output, staging).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
        if _shows_stored_file(directory, stored, output.workflow):
            folder.rename(staging / "replaced")
        elif os.path.lexists(folder):
            move_aside(folder, "changed")
        put_in_place(staged, folder)
    except OSError as error:
        raise DiskFault(f"cannot write {folder}: {error.strerror}") from None
    finally:
        remove_tree(staging)


def install_output(new: Path, directory: Path, name: str) -> None:
    """Move the stored file `new` to its place as the result `name`, and make its folder."""
    show_output(new, directory, name)
    target = result_path(directory, name)
    target.parent.mkdir(parents=True, exist_ok=True)
    put_in_place(new, target)


def set_output_aside(directory: Path, name: str, tag: str = "earlier") -> None:
    """Rename the files of an output that is no longer the job's, so that it is not taken for that."""
    stored = result_path(directory, name)
    with suppress(Error, FileNotFoundError):  # a damaged file names no folder
        move_aside(output_folder(directory, read_output(stored).workflow), tag)
    with suppress(FileNotFoundError):
        move_aside(stored, tag)


def _shows_stored_file(directory: Path, stored: Path, workflow: str) -> bool:
    with suppress(Error):
        earlier = read_output(stored)
        return earlier.workflow == workflow and is_shown(earlier, directory)
    return False


def _json_text(value: Any) -> str:
    """The smaller arrays are written out, as many as MAX_SHOWN allows. Of the others it gives the dtype and shape."""
    arrays: list[Array] = []
    tree = _as_json(value, arrays)
    counts = Counter(map(_cost, arrays))
    costs = sorted(counts)
    totals = accumulate(cost * counts[cost] for cost in costs)
    shown = {cost for cost, total in zip(costs, totals, strict=True) if total <= MAX_SHOWN}

    def array_as_json(array: Array) -> Any:
        if _cost(array) in shown:
            return _as_json(array.tolist(), [])
        return {"dtype": array.dtype.name, "shape": list(array.shape)}

    return f"{json.dumps(tree, indent=1, default=array_as_json)}\n"


def _cost(array: Array) -> int:
    """The number of its elements, or of its empty rows if it has none."""
    return math.prod(length or 1 for length in array.shape)


def _as_json(value: Any, arrays: list[Array]) -> Any:
    """The value as JSON can hold it, but for its arrays, which stay as they are and are added to `arrays`.

    A number that is not finite is null, and what JSON has no type for is text.
    """
    match value:
        case None | bool() | str():
            return value
        case int():
            return value if value.bit_length() <= 4096 else hex(value)  # Python spells no longer decimals
        case float():
            return float(value) if math.isfinite(value) else None
        case bytes():
            return {"bytes": len(value)}
        case Mapping():
            return {_as_key(key): _as_json(item, arrays) for key, item in value.items()}
        case list() | tuple() | deque():
            return [_as_json(item, arrays) for item in value]
        case set() | frozenset():
            return sorted((_as_json(item, arrays) for item in value), key=repr)
        case np.generic():
            return _as_json(value.item(), arrays)
        case np.ndarray():
            arrays.append(value)
            return value
    return str(value)


def _as_key(key: object) -> str:
    if isinstance(key, bytes | float | np.floating):  # which as values would make different keys alike
        return str(key)
    plain = _as_json(key, [])
    return plain if isinstance(plain, str) else json.dumps(plain)
