"""Results' files that are made from a checkpoint, for a job that has not written its own.

Each is made in a folder of its own that is laid out like the job's, so that a running job's files are never touched
and a download reads one round's model to its end.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..disk import move_aside, put_in_place
from ..errors import Error
from ..protocol.messages import CheckpointRef
from ..protocol.results import is_output
from .receipts import (
    Receipt,
    keep_changed_model,
    model_path,
    read_receipt,
    receipt_path,
    result_path,
    sha256_of,
    shared_path,
)
from .recovery_files import RECOVERY, Point

MIN_COPIES_KEPT = 4  # for one job; more if the results of two downloads at a time need more


class ModelOwner(NamedTuple):
    """The site for which a copy is made, and its folder of the job, in which its local tensors are."""

    site: str
    directory: Path


def checkpoint_path(directory: Path, commit: CheckpointRef) -> Path:
    return directory / RECOVERY / Point(commit.view, commit.round).file_name("checkpoint")


def copy_folder(directory: Path, name: str, commit: CheckpointRef) -> Path:
    return directory / RECOVERY / "copies" / Point(commit.view, commit.round).file_name(name)


def make_copy_folder(directory: Path, name: str, commit: CheckpointRef) -> Path:
    """Make the folder for a copy, and make room for it by removing the copies that have been unused for longest."""
    folder = copy_folder(directory, name, commit)
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    by_last_use = sorted(folder.parent.iterdir(), key=lambda other: other.stat().st_mtime_ns)
    names = {other.name.rpartition("-v")[0] for other in by_last_use}
    for other in by_last_use[: -max(MIN_COPIES_KEPT, 2 * len(names))]:
        shutil.rmtree(other, ignore_errors=True)
    return folder


def folder_to_read(directory: Path, name: str, commit: CheckpointRef | None) -> Path:
    """The copy of that commit's model if there is one, and else the job's own folder."""
    if commit is not None:
        folder = copy_folder(directory, name, commit)
        if receipt_path(folder, name).exists():
            os.utime(folder)  # marks it as in use, so that it is not removed to make room
            return folder
    return directory


def holds(folder: Path, name: str, commit: CheckpointRef) -> bool:
    """Whether the folder's model is that of the commit, and whole."""
    with suppress(Error, OSError):
        receipt = read_receipt(folder, name)
        if receipt is not None and (receipt.view, receipt.round) == (commit.view, commit.round):
            return has_intact_model(folder, name, receipt)
    return False


def has_intact_model(folder: Path, name: str, receipt: Receipt) -> bool:
    """Whether the result's files are as they were when that receipt was written."""
    with suppress(OSError):
        if receipt.shared_only and sha256_of(shared_path(folder, name)) != receipt.sha256:
            return False
        return receipt.model_sha256 is None or sha256_of(result_path(folder, name)) == receipt.model_sha256
    return False


def set_aside_earlier_model(directory: Path, name: str, workflow: int) -> None:
    """Rename the result's file, unless that workflow wrote it: to `last.before-workflow-2.safetensors` for index 1."""
    for path in (model_path(directory, name), shared_path(directory, name)):
        if path.exists():
            receipt = _legible_receipt(directory, name)
            if receipt is None or receipt.workflow != workflow:
                path.replace(path.with_suffix(f".before-workflow-{workflow + 1}.safetensors"))


def _legible_receipt(directory: Path, name: str) -> Receipt | None:
    """A damaged receipt counts as none, so that its model is set aside and both are written anew."""
    try:
        return read_receipt(directory, name)
    except Error as error:
        if isinstance(error.__context__, msgspec.DecodeError | UnicodeError):
            return None
        raise


def install(copy: Path, directory: Path, name: str) -> None:
    """Move a copy's files to where a job that completes has them, unless a later model is there."""
    new = read_receipt(copy, name)
    old = _legible_receipt(directory, name)
    assert new is not None
    if old is not None and (old.view, old.round) > (new.view, new.round):
        return
    if is_output(name):
        from .stored_outputs import install_output  # late, since it imports NumPy

        install_output(result_path(copy, name), directory, name)
    keep_changed_model(directory, name)
    set_aside_earlier_model(directory, name, new.workflow)
    if new.model_sha256 is None and model_path(directory, name).exists():  # which no whole model replaces
        move_aside(model_path(directory, name), "earlier")
    models = [file for file in (copy / "models").rglob("*") if file.is_file()]  # an integration's files among them
    models.sort(key=lambda file: file != shared_path(copy, name))
    for file in [*models, receipt_path(copy, name)]:
        target = directory / file.relative_to(copy)
        target.parent.mkdir(parents=True, exist_ok=True)
        put_in_place(file, target)
    shutil.rmtree(copy, ignore_errors=True)
