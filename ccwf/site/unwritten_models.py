"""A site's files of the latest models of a job that is running, or that ended before it wrote any."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from pathlib import Path

from ..disk import remove_tree
from ..errors import Error, JobStateError, NotAuthorized
from ..job.files.restore import restore_bundle
from ..kit.settings import SiteSettings
from ..logs import log
from ..process.job_query import JobQuery, query_job
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..protocol.policy import check_from_server
from ..protocol.requests import ReadCheckpoint, SealedPiece
from ..protocol.results import is_output, result_in_words
from ..sandbox.settings import ExecutorSettings
from ..storage import model_copies as copies
from ..storage.model_download import ModelReader, checkpoint_subject
from ..storage.receipts import read_receipt
from ..storage.recovery_files import RECOVERY, STATE, points_in
from ..tensors.origin import Origin
from ..trust.certificates import Identity
from ..trust.credentials import SERVER
from .approval.ruling import Ruling
from .authorization import faults_kept_at
from .job_records import SiteJobRecords

FETCHED = "fetched"  # the folder for another holder's checkpoint, within that of the copy that is made from it


class UnwrittenModels:
    """A site's writer of such files. It makes each from its own checkpoint, or from one that it fetches from a holder.

    The server names the commit and nothing else: which sites keep a workflow's models follows from the signed job.
    Its requests are not signed, so each is held to the site's present policy, and to the workflows that have closed.
    """

    def __init__(
        self,
        identity: Identity,
        records: SiteJobRecords,
        settings: Callable[[], SiteSettings],
        bundle: Callable[[Order], bytes | None],
        authorize_loading: Callable[[str], Ruling],
        executor_settings: Callable[[], ExecutorSettings],
        running: Container[str],
        ask_holder: Callable[[ReadCheckpoint], Awaitable[SealedPiece]],
    ) -> None:
        self._identity = identity
        self._site = identity.name
        self._records = records
        self._settings = settings
        self._bundle = bundle
        self._authorize_loading = authorize_loading
        self._executor_settings = executor_settings
        self._running = running
        self._ask_holder = ask_holder
        self._plans: dict[str, tuple[Plan, ...]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def make(self, job: str, which: str, kept: CheckpointRef, *, only_copy: bool = False) -> None:
        """Write that commit's model: to `models/`, or to a folder of its own while the job still runs here.

        Only a result site does so, unless this site's checkpoint is the `only_copy`, and is about to be deleted.
        """
        order = self._records.order_of(job)
        directory = self._records.directory_of(job)
        async with self._locks[job]:
            if await asyncio.to_thread(copies.holds, directory, which, kept):
                return
            if not any(which in plan.result_names for plan in await self._plans_of(job)):
                raise NotAuthorized(f"the signed job has no result named {which}.")
            try:
                folder = copies.make_copy_folder(directory, which, kept)
                if not await asyncio.to_thread(copies.holds, folder, which, kept):
                    await self._write(order, which, kept, folder, only_copy)
                self._require_not_superseded(job, which, kept, folder)
                if job not in self._running and self._records.order_of(job) == order:  # not resumed since
                    if is_output(which):  # whose files are written now. A model's are only renamed.
                        await asyncio.to_thread(copies.install, folder, directory, which)
                    else:
                        copies.install(folder, directory, which)
            except OSError as error:
                raise Error(f"{self._site} cannot write {result_in_words(which)}: {error.strerror}.") from None

    async def plan_of(self, job: str, checkpoint: Path, kept: CheckpointRef) -> Plan:
        """Return the plan of the workflow that made the commit."""
        from ..storage.model_writing import workflow_of

        plans = await self._plans_of(job)
        try:
            return plans[await asyncio.to_thread(workflow_of, checkpoint, kept)]
        except (Error, IndexError) as error:
            log.warning("%s", error, job=job)
            raise Error(f"the checkpoint of round {kept.round} is missing or damaged.") from None

    async def forget(self, job: str, unsaved: dict[str, CheckpointRef]) -> None:
        """Clear a deleted job's files. Its `unsaved` models are at no result site, so their holders keep them."""
        directory = self._records.directory_of(job)
        try:
            for which, kept in unsaved.items():
                if copies.checkpoint_path(directory, kept).exists():
                    await self._plans_of(job)  # raises if the site's policy now refuses to load the job
                    with suppress(NotAuthorized):  # the workflow has no result sites
                        await self.make(job, which, kept, only_copy=True)
            await self.rescue_local_tensors(job)
        except Error as error:
            log.error("%s keeps the checkpoints of the deleted job %s, since %s", self._site, job, error, job=job)
            return
        async with self._locks[job]:
            await asyncio.to_thread(self._records.clear, job)
        self._plans.pop(job, None)
        self._locks.pop(job, None)

    async def rescue_local_tensors(self, job: str) -> None:
        """Write those of a deleted job's local tensors that no whole model holds."""
        if not points_in(self._records.directory_of(job) / RECOVERY, STATE):
            return
        from ..storage.local_tensor_files import rescue_local_tensors

        origin = Origin(job, bundle=self._records.order_of(job).bundle, site=self._site)
        async with self._locks[job]:
            await asyncio.to_thread(rescue_local_tensors, self._records.directory_of(job), origin)

    def _require_not_superseded(self, job: str, which: str, kept: CheckpointRef, copy: Path) -> None:
        concluded = self._records.require(job).concluded
        receipt = read_receipt(copy, which)
        assert receipt is not None
        if concluded is not None and not concluded.allows(which, receipt.workflow, kept):
            what = "output" if is_output(which) else f"{which} model"
            raise JobStateError(f"the workflow has closed at {self._site}, with another commit as its {what}.")

    async def _write(self, order: Order, which: str, kept: CheckpointRef, folder: Path, only_copy: bool) -> None:
        from ..storage.model_writing import write_from_checkpoint

        directory = self._records.directory_of(order.job)
        refusal = NotAuthorized(f"{self._site} is not one of the workflow's result_clients.")
        if not only_copy and not any(self._site in plan.keepers for plan in await self._plans_of(order.job)):
            raise refusal
        try:
            checkpoint, plan = await self._find(order, kept, folder / FETCHED)
            if not (plan.keepers if only_copy else self._site in plan.keepers):
                raise refusal
            owner = copies.ModelOwner(self._site, directory)
            await asyncio.to_thread(write_from_checkpoint, checkpoint, kept, order, folder, which, owner)
        finally:
            remove_tree(folder / FETCHED)
        if order.layout and not is_output(which):
            try:
                await self._query(order, (which, str(folder.absolute())))
            except Error as error:  # the model itself is safe
                log.warning(
                    "the %s model of job %s lacks its framework's files: %s", which, order.job, error, job=order.job
                )

    async def _find(self, order: Order, kept: CheckpointRef, scratch: Path) -> tuple[Path, Plan]:
        """Find an intact checkpoint: this site's own, or else the first holder's, which is fetched into `scratch`."""
        faults = []
        for holder in sorted(kept.holders, key=lambda holder: holder != self._site):
            try:
                if holder == self._site:
                    path = copies.checkpoint_path(self._records.directory_of(order.job), kept)
                else:
                    path = scratch / "checkpoint"
                    await self._fetch(order, kept, holder, path)
                plan = await self.plan_of(order.job, path, kept)
                if holder == SERVER and not plan.on_server:
                    raise NotAuthorized(f"{plan.name} commits at the sites.")
                return path, plan
            except Error as error:
                faults.append(f"at {holder}: {str(error).rstrip('.')}")
        raise Error(f"{self._site} cannot get the checkpoint of round {kept.round} ({'; '.join(faults)}).")

    async def _fetch(self, order: Order, kept: CheckpointRef, holder: str, path: Path) -> None:
        """Fetch the checkpoint to `path`, and its frozen parts beside it."""
        from ..tensors.snapshot_file import frozen_files

        if holder != SERVER and holder not in order.sites:
            raise NotAuthorized("it is not one of the job's sites.")
        with faults_kept_at(self._site):
            if holder == SERVER:
                check_from_server(self._settings().policy)
        reader = ModelReader(self._identity, order.job, holder)

        async def fetch_file(part: int, target: Path) -> None:
            def ask(offset: int) -> Awaitable[SealedPiece]:
                return self._ask_holder(ReadCheckpoint(holder, order.job, reader.card, kept, offset, part))

            target.unlink(missing_ok=True)  # an earlier holder's, which may still be mapped
            with target.open("wb") as file:
                await reader.copy(ask, checkpoint_subject(kept, part), file)

        path.parent.mkdir(exist_ok=True)
        await fetch_file(0, path)
        for part, target in enumerate(frozen_files(path), 1):
            await fetch_file(part, target)

    async def _query(self, order: Order, export: tuple[str, str] | None = None) -> tuple[Plan, ...]:
        """Load the job in a process. If its code is damaged or has expired, that is put back from the site's bundle."""
        directory = self._records.directory_of(order.job)
        with faults_kept_at(self._site):
            approved = self._authorize_loading(order.job).vouches_for_code
            query = JobQuery(order, self._site, self._executor_settings(), approved, export)
            max_log_mib = self._settings().max_log_mib
        try:
            return await query_job(query, directory, max_log_mib)
        except Error:
            if (bundle := await asyncio.to_thread(self._bundle, order)) is None or order.job in self._running:
                raise
        with suppress(OSError):  # the query then says what is wrong
            await asyncio.to_thread(restore_bundle, bundle, directory / "code")
        return await query_job(query, directory, max_log_mib)

    async def _plans_of(self, job: str) -> tuple[Plan, ...]:
        """Return the plans of the job's workflows. That loads its code, so the site's policy is checked again first."""
        with faults_kept_at(self._site):
            self._authorize_loading(job)
            order = self._records.order_of(job)
        if job not in self._plans:
            self._plans[job] = await self._query(order)
        return self._plans[job]
