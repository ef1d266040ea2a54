"""Writing an unfinished job's models from checkpoints on this machine: the server's own, or simulated sites'."""

import asyncio
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ...errors import Error
from ...protocol.messages import CheckpointRef
from ...protocol.order import Order
from ...storage import model_copies as copies
from ...storage.receipts import model_path, receipt_path
from ...trust.credentials import SERVER

SITES = "sites"  # within a job's folder: the folders of its simulated sites


class LocalModels:
    """A server's writer of models. It writes one at a time, in a thread, since a model may be large."""

    def __init__(self, directory_of: Callable[[str], Path]) -> None:
        self._directory_of = directory_of
        self._writing = asyncio.Lock()

    async def write(self, order: Order, which: str, checkpoint: CheckpointRef, home: Path) -> Path:
        """Write the checkpoint's model as a copy within `home`, and return the copy's folder."""
        directory = self._directory_of(order.job)
        async with self._writing:
            try:
                return await asyncio.to_thread(write_copy, order, which, checkpoint, directory, directory / SITES, home)
            except OSError as error:
                raise Error(f"the server cannot write the {which} model: {error.strerror}.") from None

    async def rescue(self, order: Order, which: str, checkpoint: CheckpointRef) -> None:
        """Write the model to `models/` of the job's folder, if this machine still has its checkpoint."""
        directory = self._directory_of(order.job)
        holders = [directory if holder == SERVER else directory / SITES / holder for holder in checkpoint.holders]
        if any(copies.checkpoint_path(holder, checkpoint).exists() for holder in holders):
            copies.install(await self.write(order, which, checkpoint, directory), directory, which)


def write_copy(order: Order, which: str, checkpoint: CheckpointRef, server: Path, sites: Path, home: Path) -> Path:
    """Write that commit's model as a copy within `home`, and return the copy's folder.

    `server` is the server's folder of the job, and `sites` holds a folder for each site.
    """
    from ...storage.model_writing import write_from_checkpoint

    folder = copies.make_copy_folder(home, which, checkpoint)
    if copies.holds(folder, which, checkpoint):
        return folder
    faults = []
    for holder in checkpoint.holders:
        path = copies.checkpoint_path(server if holder == SERVER else sites / holder, checkpoint)
        try:
            write_from_checkpoint(path, checkpoint, order, folder, which)
            return folder
        except Error as error:
            faults.append(str(error))
    raise Error(f"cannot make the {which} model from the checkpoint of round {checkpoint.round}: {'; '.join(faults)}")


def install_at_all(copy: Path, which: str, checkpoint: CheckpointRef, homes: list[Path]) -> None:
    """Give each of the sites' folders the copy's files. They are links, as there may be thousands of sites."""
    files = [file for file in model_path(copy, which).parent.rglob("*") if file.is_file()]
    for home in homes:
        folder = copies.copy_folder(home, which, checkpoint)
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
        copies.install(copies.copy_folder(home, which, checkpoint), home, which)
