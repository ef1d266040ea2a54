"""Making a result's file when all of its checkpoint's holders are folders on this machine, as in a simulation."""

import os
import shutil
from pathlib import Path

from ..errors import Error
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..protocol.results import result_in_words
from ..trust.credentials import SERVER
from . import model_copies
from .receipts import receipt_path, result_path

SITES = "sites"  # within a job's folder: the folders of its simulated sites


def write_copy(
    order: Order, name: str, checkpoint: CheckpointRef, server: Path, sites: Path, home: Path, site: str | None = None
) -> Path:
    """Write that commit's model as a copy within `home`, and return the copy's folder.

    `server` is the server's folder of the job, and `sites` holds a folder for each site. The copy has the local
    tensors of `site`, if the job has any.
    """
    from .model_writing import write_from_checkpoint

    folder = model_copies.make_copy_folder(home, name, checkpoint)
    if model_copies.holds(folder, name, checkpoint):
        return folder
    owner = None if site is None else model_copies.ModelOwner(site, sites / site)
    faults = []
    for holder in checkpoint.holders:
        path = model_copies.checkpoint_path(server if holder == SERVER else sites / holder, checkpoint)
        try:
            write_from_checkpoint(path, checkpoint, order, folder, name, owner)
            return folder
        except Error as error:
            faults.append(str(error))
    what = result_in_words(name)
    raise Error(f"cannot make {what} from the checkpoint of round {checkpoint.round}: {'; '.join(faults)}")


def install_at_all(copy: Path, name: str, checkpoint: CheckpointRef, homes: list[Path]) -> None:
    """Give each of the sites' folders the copy's files, as hard links, since there may be thousands of sites."""
    files = [file for file in result_path(copy, name).parent.rglob("*") if file.is_file()]
    for home in homes:
        folder = model_copies.copy_folder(home, name, checkpoint)
        if folder != copy:
            for file in [*files, receipt_path(copy, name)]:
                link = folder / file.relative_to(copy)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                try:
                    os.link(file, link)
                except OSError:  # the file system has no hard links, or the file has as many as it may
                    shutil.copy(file, link)
    for home in homes:
        model_copies.install(model_copies.copy_folder(home, name, checkpoint), home, name)
