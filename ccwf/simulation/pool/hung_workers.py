"""How the pool finds workers that hang in a tolerant workflow.

The supervisor would blame every site whose call is in a hung worker's batch, or queued behind it. So the pool applies
`progress_timeout` to its workers itself, and keeps the supervisor waiting meanwhile.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ...errors import Error
from ...execution.calls import Call, Task
from ...protocol.plan import Plan

T = TypeVar("T")


class WorkerHung(Error):
    """A worker has not answered, and for `progress_timeout` no other has made progress."""


class HangWatch:
    """The time of the workers' last progress. `on_waiting` holds off the supervisor's own `progress_timeout`."""

    def __init__(self, plans: Sequence[Plan], on_waiting: Callable[[], None]) -> None:
        self._plans = plans
        self._on_waiting = on_waiting
        self._loop = asyncio.get_running_loop()
        self._last_progress = 0.0

    def progressed(self) -> None:
        self._last_progress = self._loop.time()

    async def limit(self, answer: Awaitable[T], calls: Sequence[Call]) -> T:
        """Await a worker's answer to the calls. Raises WorkerHung only for those of a tolerant workflow."""
        self.progressed()
        timeout = next((self._plans[call.workflow].progress_timeout for call in calls if self._is_spared(call)), None)
        task = asyncio.ensure_future(answer)
        try:
            while not (await asyncio.wait([task], timeout=timeout and self._next_look(timeout)))[0]:
                self._on_waiting()
                if timeout and self._loop.time() >= self._last_progress + timeout:
                    raise WorkerHung(f"the worker made no progress within progress_timeout ({timeout:g} s)")
        finally:
            task.cancel()
        self.progressed()
        return task.result()

    def _is_spared(self, call: Call) -> bool:
        """One `LOAD` serves all sites, so none of them is to blame for it."""
        return call.task is not Task.LOAD and self._plans[call.workflow].tolerates_faults_of(call.site)

    def _next_look(self, timeout: float) -> float:
        return min(timeout / 4, self._last_progress + timeout - self._loop.time() + 1e-3)
