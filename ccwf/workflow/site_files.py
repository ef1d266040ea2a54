"""The place of the files that a job's code writes for its site to hand over, with `ctx.output`."""

import os
from pathlib import Path

from ..errors import Error, shareable
from ..file_names import as_file_name, file_name_fault

FOLDER = "ccwf-files"
"""It lies within the work folder, since a sandbox or a container lets the job's code write nowhere else."""


def path_to_write(workdir: Path, name: object) -> Path:
    """Return the path for a file of that name, and make the folders that lead to it."""
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str):
        raise Error(f"output takes a file's name, and not a value of the type {type(name).__name__}")
    if fault := file_name_fault(text):  # a name may be a patient's
        reason = f"its name {fault}"
        raise shareable(Error(f"output cannot take {text!r:.300}: {reason}"), f"output cannot take the file: {reason}")
    path = workdir.absolute() / FOLDER / as_file_name(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
