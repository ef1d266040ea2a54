"""The files of a model that another job starts from. Each folder here is laid out like a job's, with one model.

    starts/<name>-<digest>/  within the folder of the job that made the model. It stays as `models/` does, so it
                             outlasts that job's later rounds and its deletion
    recovery/start/          within the folder of the job that starts from it

The files are hard links where that is possible, so they take no room while the model is also elsewhere at the site.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..disk import remove_tree
from ..errors import Error
from ..protocol.order import StartingModel
from .receipts import Receipt, model_path, read_receipt, receipt_path, sha256_of, shared_path, write_receipt
from .recovery_files import RECOVERY

STARTS = "starts"
NEEDS_LOCAL = "that job has weights.local and this one has not, so it would send tensors that were to stay at a site"


def start_folder(directory: Path) -> Path:
    """Where a job's own starting model is, given a site's folder of that job."""
    return directory / RECOVERY / "start"


def stand_in_receipt(sha256: str) -> Receipt:
    """A receipt for a file of which only the hash is known, such as one that release 0.1.0 wrote. It has no key."""
    return Receipt(sha256=sha256, key=b"", workflow=0, view=0, round=0)


def is_receipt_of(start: StartingModel, receipt: Receipt) -> bool:
    """Whether the receipt is for the very model that the signed order names."""
    if start.digest:
        return receipt.digest == start.digest and (receipt.round == start.round or not receipt.key)
    return start.checkpoint is not None and (receipt.view, receipt.round) == start.checkpoint[:2]


def files_of(folder: Path, name: str, receipt: Receipt) -> dict[Path, str]:
    """The files that a receipt stands for, with their hashes."""
    files = {shared_path(folder, name): receipt.sha256} if receipt.shared_only else {}
    if receipt.model_sha256 is not None:
        files[model_path(folder, name)] = receipt.model_sha256
    return files


def intact_receipt(folder: Path, name: str) -> Receipt | None:
    """The receipt of the folder's model, or None unless its files are as the receipt has them. This reads them all."""
    with suppress(Error, OSError):
        if receipt := read_receipt(folder, name):
            files = files_of(folder, name, receipt)
            return receipt if all(sha256_of(path) == sha256 for path, sha256 in files.items()) else None
    return None


def link_file(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or else a copy of it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # it is on another file system, or on one without hard links, or has as many as it may
        shutil.copy(source, target)


def link_model(source: Path, target: Path, name: str) -> None:
    """Give the folder `target` the model that is in the folder `source`, with its receipt."""
    if (receipt := read_receipt(source, name)) is None:
        raise Error(f"the {name} model has no receipt")
    for path in [*files_of(source, name, receipt), receipt_path(source, name)]:
        link_file(path, target / path.relative_to(source))


def keep(directory: Path, source: Path, name: str, receipt: Receipt) -> Path:
    """Keep the model in `source` among the starts of the job whose folder is `directory`. Returns its folder there."""
    folder = directory / STARTS / f"{name}-{receipt.digest[:16]}"
    if intact_receipt(folder, name) == receipt:
        return folder
    try:
        for path in files_of(source, name, receipt):
            link_file(path, folder / path.relative_to(source))
        write_receipt(folder, name, receipt)
        if intact_receipt(folder, name) is None:
            raise Error(f"the {name} model is not the one that the job wrote: it was changed or damaged.")
    except (Error, OSError):
        remove_tree(folder)
        raise
    return folder


def find_kept(directory: Path, start: StartingModel) -> Path | None:
    """The folder in which `keep` has put that model, if it has. Its files are not checked."""
    for folder in (directory / STARTS).glob(f"{start.name}-{start.digest[:16] or '*'}"):
        with suppress(Error):
            if (receipt := read_receipt(folder, start.name)) and is_receipt_of(start, receipt):
                return folder
    return None
