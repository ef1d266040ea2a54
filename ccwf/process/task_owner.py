"""The background tasks of a daemon."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ..errors import Error
from ..logs import log


class TaskOwner:
    """The owner of a daemon's background tasks, and of the signal that stops the daemon.

    Unlike in a TaskGroup, one task's failure is logged and leaves the others running, since they may belong to other
    jobs.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        self._cancelled = False

    def create_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        if self._cancelled:
            task.cancel()
        return task

    def stop(self, error: Error | None = None) -> None:
        """Ask the daemon to stop, by making `stopped` return or raise `error`. Only the first call counts."""
        if not self._stopped.done():
            self._stopped.set_result(error)

    async def stopped(self) -> None:
        """Wait for `stop`, and raise its error if it had one."""
        if error := await asyncio.shield(self._stopped):
            raise error

    async def cancel_all(self) -> None:
        """Cancel every task, and any that is created from now on, and wait until all have ended."""
        self._cancelled = True
        for task in self._tasks:
            task.cancel()
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self._stopped.done():
            log.error("a task of the daemon failed", exc_info=error)
