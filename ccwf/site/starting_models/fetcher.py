"""Getting the model that a job starts from, before the site says that it is ready for that job."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...disk import remove_tree, replacing
from ...errors import DiskFault, Error, NotAuthorized, ProtocolError, Unreachable, listing
from ...logs import log
from ...process.attend import to_the_end
from ...protocol.cohorts import check_source
from ...protocol.order import Order, StartingModel
from ...protocol.requests import OpenStart, Readiness, ReadStart, SealedPiece
from ...storage.model_download import ModelReader
from ...storage.receipts import model_path, write_receipt
from ...storage.starting_files import intact_receipt, is_receipt_of, link_model, start_folder
from ...trust.certificates import Identity, Signed, Signer
from ..job_records import SiteJobRecords

HOLDER_PATIENCE = 3600.0  # seconds for which a job waits for a holder, unless its `wait_for_sites` is more
RETRY = 60.0  # seconds after which a holder is asked again, if the server has not offered the job anew by then
FETCHING = Readiness("fetching", "fetching the starting model")


@dataclass
class _StartFetch:
    """One site's work to get the starting model for one attempt at a job."""

    signed: Signed
    order: Order
    submitter: Signer
    start: StartingModel
    folder: Path
    readiness: Readiness = FETCHING
    faults: dict[str, str] = field(default_factory=dict)
    """Why each holder that has answered does not give the model. It is not asked again."""
    offered_again: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class StartingModelFetcher:
    """The fetcher of the starting models of the jobs that wait at a site.

    `own_model` is that of the site's `StartingModelHolder`, and `ask` sends a request to another holder by way of the
    server. `on_change` is given a job whose readiness has changed.
    """

    def __init__(
        self,
        identity: Identity,
        records: SiteJobRecords,
        own_model: Callable[[Order, Signer], Awaitable[Path]],
        ask: Callable[[OpenStart | ReadStart], Awaitable[SealedPiece]],
        on_change: Callable[[str], None],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._identity = identity
        self._site = identity.name
        self._records = records
        self._own_model = own_model
        self._ask = ask
        self._on_change = on_change
        self._spawn = spawn
        self._fetches: dict[str, _StartFetch] = {}
        self._copying = asyncio.Lock()  # one model at a time, so that the later jobs of a sweep find the first one's

    def readiness(self, signed: Signed, order: Order, submitter: Signer) -> Readiness:
        """Say whether the job's model is here, and begin to fetch it. Raises NotAuthorized if it cannot be had."""
        if (start := order.start_from) is None:
            return Readiness("ready")
        fetch = self._fetches.get(order.job)
        if fetch is None or fetch.signed != signed:
            if self._records.knows(start.job):
                check_source(order, self._records.order_of(start.job))
            self.forget(order.job)
            fetch = _StartFetch(signed, order, submitter, start, start_folder(self._records.directory_of(order.job)))
            fetch.task = self._spawn(self._fetch(fetch))
            self._fetches[order.job] = fetch
        fetch.offered_again.set()  # which the server does when a holder connects
        if fetch.readiness.state == "refused":
            raise NotAuthorized(fetch.readiness.reason)
        return fetch.readiness

    def forget(self, job: str) -> None:
        """Stop the work for a job that waits no longer. Its model stays only if the site has accepted the job."""
        if (fetch := self._fetches.pop(job, None)) is not None and fetch.task is not None and not fetch.task.done():
            fetch.task.cancel()
            fetch.task.add_done_callback(lambda _: self._remove_unused(job))
        else:
            self._remove_unused(job)

    def _remove_unused(self, job: str) -> None:
        directory = self._records.directory_of(job)
        if job not in self._fetches and not self._records.knows(job):
            remove_tree(folder := start_folder(directory))
            with suppress(OSError):
                folder.parent.rmdir()
                directory.rmdir()

    async def _fetch(self, fetch: _StartFetch) -> None:
        try:
            if not await self._is_here(fetch):
                await self._wait_for_a_holder(fetch)
        except Error as error:
            remove_tree(fetch.folder)
            self._tell(fetch, Readiness("refused", f"it cannot get {fetch.start.in_words()}: {error}"))
        else:
            self._tell(fetch, Readiness("ready"))

    async def _wait_for_a_holder(self, fetch: _StartFetch) -> None:
        """Return once a holder has given the model. Raises an Error if none will, or none has within the bound."""
        loop = asyncio.get_running_loop()
        patience = max(HOLDER_PATIENCE, fetch.order.wait_for_sites_in_force)
        deadline = loop.time() + patience
        while True:
            wake = fetch.offered_again
            try:
                return await self._try_each_holder(fetch)
            except Unreachable as error:
                obstacle = str(error)
            except OSError as error:
                obstacle = f"it cannot store the model: {error.strerror}"
                wake = asyncio.Event()  # no offer makes room, and telling the server of this brings one
            if (left := deadline - loop.time()) <= 0:
                raise Error(f"it has waited {patience:g} s, and {obstacle}. Resume the job to try again")
            self._tell(fetch, Readiness("waiting", f"the starting model, for up to {patience:g} s: {obstacle}"))
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, RETRY)):
                    await wake.wait()

    async def _try_each_holder(self, fetch: _StartFetch) -> None:
        """Get the model. Raises Unreachable if a holder that is away may yet give it, and else another Error."""
        fetch.offered_again.clear()
        holders = [holder for holder in fetch.start.holders if holder not in fetch.faults]
        random.Random(self._site).shuffle(holders)  # so that many sites do not all ask the same one
        away = []
        for holder in sorted(holders, key=lambda holder: holder != self._site):
            try:
                await (self._take_own(fetch) if holder == self._site else self._take_from(holder, fetch))
                return
            except Unreachable:
                away.append(holder)
            except Error as error:
                fetch.faults[holder] = str(error).rstrip(".")
        if away:
            raise Unreachable(f"its holder {listing(sorted(away))} cannot be reached")
        raise Error("; ".join(list(dict.fromkeys(fetch.faults.values()))[:3]) or "the order names no holder")

    async def _take_own(self, fetch: _StartFetch) -> None:
        kept = await self._own_model(fetch.order, fetch.submitter)
        await to_the_end(asyncio.to_thread(link_model, kept, fetch.folder, fetch.start.name))
        await self._require_here(fetch, self._site)

    async def _take_from(self, holder: str, fetch: _StartFetch) -> None:
        """The holder is asked even if another waiting job has the model, since it has to allow this job too."""
        start = fetch.start
        reader = ModelReader(self._identity, start.job, holder)

        def ask(offset: int) -> Awaitable[SealedPiece]:
            return self._ask(ReadStart(holder, start.job, fetch.signed, reader.card, offset))

        async with self._copying:
            sealed = await self._ask(OpenStart(holder, start.job, fetch.signed, reader.card))
            receipt = reader.receipt(sealed, start.name)
            if receipt is None or not is_receipt_of(start, receipt):
                raise ProtocolError(f"the model at {holder} is not the one that the submitter signed for")
            if receipt.shared_only:
                raise Error(f"that job has weights.local, and {self._site} has no local tensors of that model")
            if await self._take_from_waiting_job(fetch):
                return
            self._tell(fetch, FETCHING)
            with replacing(model_path(fetch.folder, start.name)) as partial, partial.open("wb") as file:
                await reader.copy(ask, start.name, file)
            try:
                write_receipt(fetch.folder, start.name, receipt)
            except DiskFault as fault:  # whose text has a path of this site's, and which is no fault of the holder
                raise fault.__context__ or fault from None
            await self._require_here(fetch, holder)

    async def _take_from_waiting_job(self, fetch: _StartFetch) -> bool:
        ready = (other for other in self._fetches.values() if other.readiness.state == "ready")
        if (twin := next((other for other in ready if other.start == fetch.start), None)) is None:
            return False
        with suppress(Error, OSError):  # that job may be withdrawn meanwhile
            await to_the_end(asyncio.to_thread(link_model, twin.folder, fetch.folder, fetch.start.name))
        return await self._is_here(fetch)

    async def _require_here(self, fetch: _StartFetch, holder: str) -> None:
        if not await self._is_here(fetch):
            raise Error(f"the model at {holder} was changed or damaged, or lacks that site's local tensors")

    async def _is_here(self, fetch: _StartFetch) -> bool:
        """Whether the job's folder has the whole model that the order names."""
        receipt = await asyncio.to_thread(intact_receipt, fetch.folder, fetch.start.name)
        return receipt is not None and is_receipt_of(fetch.start, receipt) and receipt.model_sha256 is not None

    def _tell(self, fetch: _StartFetch, readiness: Readiness) -> None:
        if readiness != fetch.readiness:
            fetch.readiness = readiness
            job = fetch.order.job
            if readiness.state == "waiting":
                log.warning("job %s waits for %s", job, readiness.reason, job=job)
            self._on_change(job)
