"""The daemon's care of jobs that have not started: it keeps them for the owner to read, and fetches their files."""

import asyncio
import hashlib
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...disk import put_in_place
from ...errors import Error, NotAuthorized
from ...job.files.folder import MAX_BYTES
from ...job.files.stored_bundles import BundleChecker
from ...job.links import is_probe
from ...logs import log
from ...protocol.order import Order
from ...protocol.requests import Readiness, Reconsider
from ...trust.certificates import Signed, Signer
from ..job_records import BUNDLE
from ..starting_models.fetcher import StartingModelFetcher
from .approvals import Approvals
from .ruling import Ruling
from .waiting_jobs import MAX_WAITING, MAX_WAITING_BYTES, WaitingJob

SHORT_ID = 8  # characters of a job's id in a command for people to type
NOT_AS_SIGNED = "the code that the server sent is not what the submitter signed"
_FETCHES_AT_ONCE = 4
_NO_ROOM = "it has no room for more waiting jobs, until its owner has decided on others"


@dataclass(frozen=True)
class _Fetch:
    """The download of one bundle, which the server allows for the sake of one `job`."""

    job: str
    task: asyncio.Task[None]


class Intake:
    """The keeper of a site's waiting jobs. It says what each waits for, and tells the server of changes.

    `read_bundle` gets a piece of a job's bundle from the server, and `tell_server` sends it a request. `starts` gets
    the model of a job that starts from another's; a simulated site has none, since it is given the files.
    """

    def __init__(
        self,
        approvals: Approvals,
        read_bundle: Callable[[str, int], Awaitable[bytes]],
        tell_server: Callable[[Reconsider], Awaitable[object]],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        starts: StartingModelFetcher | None = None,
    ) -> None:
        self._approvals = approvals
        self._waiting = approvals.waiting
        self._read_bundle = read_bundle
        self._tell_server = tell_server
        self._spawn = spawn
        self._starts = starts
        self._fetches: dict[str, _Fetch] = {}  # by the bundle's hash
        self._fetch_slots = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._failed_fetches: dict[str, Error] = {}  # by the bundle's hash, until something has changed
        self._checker = BundleChecker()
        self._was_full = False
        self._logged: set[str] = set()  # the waiting jobs that the daemon's log has announced
        self._changed = asyncio.Event()
        self._untold: set[str] | None = set()  # the jobs to be offered again. None stands for all.
        self._telling: asyncio.Task[None] | None = None

    def readiness(self, signed: Signed, order: Order, submitter: Signer, ruling: Ruling, *, is_new: bool) -> Readiness:
        """Keep the job if it has yet to start, and say what it waits for. Raises NotAuthorized if its files are false.

        `is_new` is whether the site has never accepted this attempt at the job.
        """
        if self._approvals.simulated or is_probe(order) or (ruling.may_run and not is_new):
            return Readiness("ready")
        # A job that may run is kept only for the owner's list, so it leaves room for those that must be read.
        is_kept = self._keep(signed, order, submitter, MAX_WAITING // 2 if ruling.may_run else MAX_WAITING)
        if not ruling.may_run:
            return self._what_it_lacks(order, submitter) if is_kept else Readiness("waiting", _NO_ROOM)
        if self._approvals.decisions.is_drained():
            return Readiness("waiting", "drained by its owner")
        return self._starts.readiness(signed, order, submitter) if self._starts else Readiness("ready")

    def hand_over(self, order: Order, job_directory: Path) -> None:
        """Take an accepted job from among the waiting ones. Its own folder gets the bundle, if that is here."""
        with suppress(OSError):  # it is then fetched again
            os.link(self._waiting.bundle_path(order.bundle), job_directory / BUNDLE)
        self.drop(order.job)

    def drop(self, job: str) -> None:
        """Remove a job that waits no longer. That may make room for others."""
        self._logged.discard(job)
        if self._starts is not None:
            self._starts.forget(job)
        if not self._waiting.remove(job):
            return
        for bundle, fetch in list(self._fetches.items()):
            if fetch.job == job:
                del self._fetches[bundle]
                fetch.task.cancel()
                self._note_change(self._waiting.ids(bundle))  # another job with that bundle takes the download over
        if self._was_full or self._failed_fetches:
            self.reconsider_all()

    def reconsider(self, job: str) -> None:
        """Have one job judged again, here and by the server."""
        self._note_change([job])

    def reconsider_all(self) -> None:
        """Have every job judged again, here and by the server."""
        self.forget_failures()
        self._untold = None
        self._note_change(())

    def forget_failures(self) -> None:
        self._failed_fetches.clear()
        self._was_full = False

    async def changed(self) -> None:
        """Return when any job's readiness may have changed."""
        await self._changed.wait()

    def _keep(self, signed: Signed, order: Order, submitter: Signer, max_jobs: int) -> bool:
        """Put the job among the waiting ones, if there is room. Returns whether it is there."""
        if (known := self._waiting.get(order.job)) is not None and known.order == signed:
            return True
        size = 2 * len(signed.statement) + 4096  # more than it takes in JSON, with its certificate
        if len(self._waiting.ids()) >= max_jobs or self._waiting.bytes_used() + size > MAX_WAITING_BYTES:
            self._was_full |= max_jobs == MAX_WAITING
            return False
        self._waiting.put(order, WaitingJob(order=signed, submitter=submitter, time=time.time()))
        return True

    def _what_it_lacks(self, order: Order, submitter: Signer) -> Readiness:
        if not self._checker.is_whole(self._waiting.bundle_path(order.bundle), order.bundle):
            if isinstance(failure := self._failed_fetches.get(order.bundle), NotAuthorized):
                raise NotAuthorized(str(failure))
            if failure is not None:
                return Readiness("waiting", str(failure))
            if order.bundle not in self._fetches:
                self._fetches[order.bundle] = _Fetch(order.job, self._spawn(self._fetch(order)))
            return Readiness("fetching", "fetching the job's files")
        short_id = order.job[:SHORT_ID]
        if order.job not in self._logged:
            self._logged.add(order.job)
            log.warning(
                "job %s (%s) of %s waits for approval. In 'ccwf owner', show_job %s shows it.",
                *(order.job, order.name, submitter.name, short_id),
                job=order.job,
            )
        return Readiness("waiting", f"approval by its owner, with: ccwf owner KIT -c 'approve_job {short_id}'")

    async def _fetch(self, order: Order) -> None:
        path = self._waiting.bundle_path(order.bundle)
        partial = path.with_name(f".{order.job}.partial")
        try:
            for left_by_a_crash in path.parent.glob(".*.partial"):
                left_by_a_crash.unlink()
            async with self._fetch_slots:
                await self._download(order, partial)
            await asyncio.to_thread(put_in_place, partial, path)
            if not await asyncio.to_thread(self._checker.is_whole, path, order.bundle):  # which it then remembers
                raise Error("its disk does not give back the job's files as they were written")
        except Error as error:
            self._failed_fetches[order.bundle] = error
        except OSError as error:
            self._failed_fetches[order.bundle] = Error(f"it cannot store the job's files: {error.strerror}")
        finally:
            with suppress(OSError):
                partial.unlink()
        if failure := self._failed_fetches.get(order.bundle):
            log.warning("the files of job %s are not here: %s", order.job, failure, job=order.job)
        del self._fetches[order.bundle]
        self._note_change(self._waiting.ids(order.bundle))

    async def _download(self, order: Order, path: Path) -> None:
        digest = hashlib.sha256()
        with path.open("wb") as file:
            while file.tell() < 2 * MAX_BYTES and (piece := await self._read_piece(order.job, file.tell())):
                if self._waiting.bytes_used() + len(piece) > MAX_WAITING_BYTES:
                    raise Error(_NO_ROOM)
                file.write(piece)
                file.flush()
                digest.update(piece)
        if digest.hexdigest() != order.bundle:
            raise NotAuthorized(NOT_AS_SIGNED)

    async def _read_piece(self, job: str, offset: int) -> bytes:
        try:
            return await self._read_bundle(job, offset)
        except Error as error:  # whatever its kind, it is no reason for this site to refuse the job
            raise Error(f"it cannot fetch the job's files: {error}") from None

    def _note_change(self, jobs: Iterable[str]) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        if self._untold is not None:
            self._untold.update(jobs)
        if self._telling is None or self._telling.done():
            self._telling = self._spawn(self._tell())

    async def _tell(self) -> None:
        """Ask the server for new offers, one request at a time, so that they do not pile up while it is away."""
        while (jobs := self._untold) != set():
            self._untold = set()
            request = Reconsider(None if jobs is None else tuple(jobs), self._approvals.decisions.is_drained())
            with suppress(Error):  # it offers every job again when the site next connects
                await self._tell_server(request)
