"""The server's `keep_days`. A job stays in the store with its result, and loses its code, checkpoints and logs."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from ..disk import remove_tree
from ..job_store.store import Store, StoredJob
from ..logs import log
from ..protocol.events import Status
from ..storage.expired_files import has_expired, mark_expired, remove_expired
from ..storage.local_copies import SITES
from ..tensors.origin import Origin
from .bundles import Bundles


class EndedServerJobs:
    """The server's `EndedJobs`. The folders of a job's simulated sites expire with it."""

    def __init__(self, store: Store, bundles: Bundles, directory_of: Callable[[str], Path]) -> None:
        self._store = store
        self._bundles = bundles
        self._directory_of = directory_of

    def ids(self) -> list[str]:
        return self._store.ids()

    def end_time(self, job: str) -> float | None:
        found = self._store.find(job)
        return found[0].record.ended if found and found[0].record.status.finished else None

    async def expire(self, job: str) -> None:
        (stored,) = self._store.find(job)
        directory = self._directory_of(job)
        is_first_time = not has_expired(directory)
        mark_expired(directory)
        bundle = stored.order.bundle
        if self._bundles.size(bundle) and all(map(has_expired, map(self._directory_of, self._store.ids(bundle)))):
            self._bundles.remove(bundle)
        await asyncio.to_thread(_remove_files, stored, directory)
        if is_first_time:
            log.info("the code, checkpoints and log of job %s were removed, after keep_days", job, job=job)


def _remove_files(job: StoredJob, directory: Path) -> None:
    for folder in (directory, *directory.glob(f"{SITES}/*")):
        origin = Origin(job.order.job, bundle=job.order.bundle, site="" if folder == directory else folder.name)
        remove_tree(folder / "code")
        remove_expired(folder, origin, completed=job.record.status == Status.COMPLETED)
