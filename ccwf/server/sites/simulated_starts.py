"""Starting a job from another's model on `ccwf server --simulate`, where both jobs' sites are folders of the server."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from ...disk import remove_tree
from ...errors import ConfigError, Error
from ...job_store.store import StoredJob
from ...protocol.cohorts import check_source
from ...protocol.messages import CheckpointRef
from ...protocol.order import Order
from ...storage import starting_files
from ...storage.local_copies import SITES
from ...storage.model_copies import folder_to_read
from ...storage.receipts import read_receipt
from .local_models import LocalModels


class SimulatedStarts:
    """The server's stand-in for the holders of a starting model, and for the sites that would fetch it from them."""

    def __init__(self, directory_of: Callable[[str], Path], models: LocalModels) -> None:
        self._directory_of = directory_of
        self._models = models
        self._keeping = asyncio.Lock()

    async def keep(self, job: StoredJob, name: str, checkpoint: CheckpointRef | None) -> Path:
        """Keep the model at its first result site, and return its folder there. With local tensors, all keep theirs."""
        if (file := job.ledger.models().get(name)) is None:
            raise Error(f"job {job.order.job} has no {name} model.")
        first, *_ = file.sites
        home = self._folder(job.order.job, first)
        receipt = read_receipt(folder_to_read(home, name, checkpoint), name)
        has_local = receipt is not None and receipt.shared_only
        sites = file.sites if has_local else [first]
        try:
            async with self._keeping:
                kept = [await self._keep_at(site, job.order, name, checkpoint, has_local) for site in sites]
        except OSError as error:
            raise Error(f"the server cannot keep the {name} model: {error.strerror}.") from None
        return kept[0]

    def give_to_sites(self, order: Order, source: Order) -> None:
        """Put the model that the order names into the folder of each of its sites."""
        start = order.start_from
        assert start is not None
        check_source(order, source)
        holders = [site for site in source.sites if site in start.holders] if source.simulated else []
        found = (starting_files.find_kept(self._folder(source.job, site), start) for site in holders)
        if (kept := next(filter(None, found), None)) is None:
            raise ConfigError(f"the server does not have {start.in_words()}.")
        receipt = read_receipt(kept, start.name)
        try:
            for site in order.sites:
                own = self._with_local_tensors(order, site) if receipt and receipt.shared_only else kept
                starting_files.link_model(own, starting_files.start_folder(self._folder(order.job, site)), start.name)
        except (Error, OSError) as error:
            remove_tree(self._directory_of(order.job) / SITES)
            why = error if isinstance(error, Error) else error.strerror
            raise ConfigError(f"cannot start from {start.in_words()}: {why}.") from None

    def _with_local_tensors(self, order: Order, site: str) -> Path:
        start = order.start_from
        assert start is not None
        kept = starting_files.find_kept(self._folder(start.job, site), start)
        if kept is None or (receipt := read_receipt(kept, start.name)) is None or receipt.whole_sha256 is None:
            raise Error(f"that job has weights.local, and {site} has no local tensors of that model")
        return kept

    async def _keep_at(
        self, site: str, order: Order, name: str, checkpoint: CheckpointRef | None, has_local: bool
    ) -> Path:
        home = self._folder(order.job, site)
        source = folder_to_read(home, name, checkpoint)
        scratch = home / starting_files.STARTS / ".whole"
        try:
            if checkpoint is not None and has_local:  # the copy for downloads has only the shared tensors
                source = await self._models.write(order, name, checkpoint, scratch, site)
            if (receipt := read_receipt(source, name)) is None:
                raise Error(f"{site} has no record of the {name} model.")
            if receipt.model_sha256 is None:
                raise Error(f"{site} no longer has its local tensors of round {receipt.round}.")
            return await asyncio.to_thread(starting_files.keep, home, source, name, receipt)
        finally:
            remove_tree(scratch)

    def _folder(self, job: str, site: str) -> Path:
        return self._directory_of(job) / SITES / site
