"""Writing an unfinished job's models from checkpoints on this machine: the server's own, or simulated sites'."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from ...errors import Error
from ...protocol.messages import CheckpointRef
from ...protocol.order import Order
from ...protocol.results import result_in_words
from ...storage import model_copies as copies
from ...storage.local_copies import SITES, write_copy
from ...trust.credentials import SERVER


class LocalModels:
    """A server's writer of models. It writes one at a time, in a thread, since a model may be large."""

    def __init__(self, directory_of: Callable[[str], Path]) -> None:
        self._directory_of = directory_of
        self._writing = asyncio.Lock()

    async def write(
        self, order: Order, which: str, checkpoint: CheckpointRef, home: Path, site: str | None = None
    ) -> Path:
        """Write the checkpoint's model as a copy within `home`, and return the copy's folder.

        It has the local tensors of the simulated `site`, if one is named.
        """
        directory = self._directory_of(order.job)
        async with self._writing:
            try:
                return await asyncio.to_thread(
                    write_copy, order, which, checkpoint, directory, directory / SITES, home, site
                )
            except OSError as error:
                raise Error(f"the server cannot write {result_in_words(which)}: {error.strerror}.") from None

    async def rescue(self, order: Order, which: str, checkpoint: CheckpointRef) -> None:
        """Write the model to `models/` of the job's folder, if this machine still has its checkpoint."""
        directory = self._directory_of(order.job)
        holders = [directory if holder == SERVER else directory / SITES / holder for holder in checkpoint.holders]
        if any(copies.checkpoint_path(holder, checkpoint).exists() for holder in holders):
            copy = await self.write(order, which, checkpoint, directory)
            await asyncio.to_thread(copies.install, copy, directory, which)
