"""The latest models of an unfinished job whose checkpoints are all on this machine, as in any simulation."""

import os
import shutil
from pathlib import Path

from ..errors import Error
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..storage import model_copies as copies
from ..storage.receipts import model_path, receipt_path
from ..trust.credentials import SERVER


def write_copy(order: Order, which: str, kept: CheckpointRef, server: Path, sites: Path, home: Path) -> Path:
    """Write that commit's model as a copy within `home`, and return the copy's folder.

    `server` is the server's folder of the job, and `sites` holds a folder for each site.
    """
    from ..storage.model_writing import write_from_checkpoint

    folder = copies.make_copy_folder(home, which, kept)
    if copies.holds(folder, which, kept):
        return folder
    faults = []
    for holder in kept.holders:
        checkpoint = copies.checkpoint_path(server if holder == SERVER else sites / holder, kept)
        try:
            write_from_checkpoint(checkpoint, kept, order, folder, which)
            return folder
        except Error as error:
            faults.append(str(error))
    raise Error(f"cannot make the {which} model from the checkpoint of round {kept.round}: {'; '.join(faults)}")


def install_at_all(copy: Path, which: str, kept: CheckpointRef, homes: list[Path]) -> None:
    """Give each of the sites' folders the copy's files. They are links, as there may be thousands of sites."""
    files = [file for file in model_path(copy, which).parent.rglob("*") if file.is_file()]
    for home in homes:
        folder = copies.copy_folder(home, which, kept)
        if folder != copy:
            for file in [*files, receipt_path(copy, which)]:
                link = folder / file.relative_to(copy)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                try:
                    os.link(file, link)
                except OSError:  # a file system has no links, or a file has as many as it can
                    shutil.copy(file, link)
    for home in homes:
        copies.install(copies.copy_folder(home, which, kept), home, which)
