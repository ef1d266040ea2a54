"""The owner of a daemon's tasks."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ..errors import Error
from ..logs import log


class TaskOwner:
    """Unlike in a TaskGroup, one task's failure is logged and leaves the others running: they are other jobs'."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        self._over = False

    def create_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._done)
        if self._over:
            task.cancel()
        return task

    def stop(self, error: Error | None = None) -> None:
        if not self._stopped.done():
            self._stopped.set_result(error)

    async def stopped(self) -> None:
        """Wait for `stop`, and raise its error if it had one."""
        if error := await asyncio.shield(self._stopped):
            raise error

    async def cancel_all(self) -> None:
        self._over = True
        for task in self._tasks:
            task.cancel()
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self._stopped.done():
            log.error("a task of the daemon failed", exc_info=error)
