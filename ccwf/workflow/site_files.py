"""The names and the place of the files that a job's code writes for its site to hand over, with `ctx.output`."""

import os
from pathlib import Path

from ..errors import Error, shareable
from ..file_names import as_file_name

FOLDER = "ccwf-files"
"""It lies within the work folder, since a sandbox or a container lets the job's code write nowhere else."""
MAX_DEPTH = 16  # parts of a name
MAX_NAME_BYTES = 255  # of a whole name, with its folders


def name_fault(name: str) -> str | None:
    """Why a file of this name is not handed over, or None. The reason does not quote the name."""
    parts = name.split("/")
    if not name.isprintable() or "\\" in name:
        return "its name has a backslash, or a character that cannot be printed"
    if not all(parts):
        return "its name is not a relative path such as plots/roc.png"
    if any(part.startswith(".") for part in parts):  # besides `..`, other programs obey folders such as `.git`
        return "a part of its name begins with a dot"
    if len(parts) > MAX_DEPTH or len(name.encode()) > MAX_NAME_BYTES:
        return f"its name has more than {MAX_DEPTH} parts or {MAX_NAME_BYTES} bytes"
    return None


def path_to_write(workdir: Path, name: object) -> Path:
    """Return the path for a file of that name, and make the folders that lead to it."""
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str):
        raise Error(f"output takes a file's name, and not a value of the type {type(name).__name__}")
    if fault := name_fault(text):  # a name may be a patient's
        raise shareable(Error(f"output cannot take {text!r:.300}: {fault}"), f"output cannot take the file: {fault}")
    path = workdir.absolute() / FOLDER / as_file_name(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
