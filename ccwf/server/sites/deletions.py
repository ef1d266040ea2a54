"""Telling sites of deleted jobs, until each has confirmed that it has removed their files."""

import asyncio
from collections.abc import Awaitable, Callable

from ...errors import Error, Unreachable
from ...job_store.store import Store
from ...process.task_owner import TaskOwner
from ...protocol.requests import Forget

FIRST_RETRY = 5.0  # seconds. Each later retry waits twice as long.
LONGEST_RETRY = 3600.0


class Deletions:
    """The deleted jobs that sites have yet to hear of. The store has the list, so it outlasts the server.

    A site that is away is told when it connects. One that is there may still fail to confirm, as while the job's
    process is stopping, and is then told again later.
    """

    def __init__(
        self,
        store: Store,
        tasks: TaskOwner,
        ask: Callable[[str, Forget], Awaitable[object]],
        is_connected: Callable[[str], bool],
    ) -> None:
        self._store = store
        self._tasks = tasks
        self._ask = ask
        self._is_connected = is_connected
        self._retries: dict[str, asyncio.Task[None]] = {}

    async def tell(self, site: str) -> None:
        if not await self._try(site):
            if earlier := self._retries.get(site):
                earlier.cancel()
            self._retries[site] = self._tasks.create_task(self._retry(site))

    async def _retry(self, site: str) -> None:
        delay = FIRST_RETRY
        while self._is_connected(site):
            await asyncio.sleep(delay)
            if await self._try(site):
                return
            delay = min(2 * delay, LONGEST_RETRY)

    async def _try(self, site: str) -> bool:
        """Whether the site has now confirmed all. A job that it refuses holds up no other."""
        for job in self._store.untold(site):
            try:
                await self._ask(site, self._store.deletion(job))
            except Unreachable:
                return False
            except Error:
                continue
            self._store.told(site, job)
        return not self._store.untold(site)
