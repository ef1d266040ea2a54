"""Spreading many sites' calls over a few workers, wherever those are."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import TypeAlias

from ...codec import decode, encode
from ...errors import Error, SiteError
from ...execution.user_code import Call, Outcome
from ...tensors.packed import Packed
from ...workflow.value_codec import NO_STATE
from .spill import Spill
from .worker import TURN_BYTES, Batch, Blob, Snapshot, Task, TaskResult

MAX_BATCH = 256
MAX_TRIES = 3
CLOSE_PATIENCE = 15.0  # seconds that a worker has after the job, to close its executors
Slot: TypeAlias = Callable[[bytes], Awaitable[bytes]]
"""Has one worker's `Bench` run a batch, or raises `WorkerDied`."""
OpenSlot: TypeAlias = Callable[[], AbstractAsyncContextManager[Slot]]


class WorkerDied(Error):
    pass


@dataclass(slots=True)
class _Waiting:
    call: Call
    outcome: asyncio.Future[Outcome]
    deaths: int = 0
    last_death: float = 0


class Dispatcher:
    """A call depends on its arguments alone, so one whose worker has died is simply run again.

    Any worker takes a call, unless one keeps a copy of the job for the call's site.

    `on_death` gets the site whose call the worker was running, if that is known, and what happened.
    """

    def __init__(
        self, spill: Spill, on_done: Callable[[str, TaskResult], None], on_death: Callable[[str | None, str], None]
    ) -> None:
        self._spill, self._on_done, self._on_death = spill, on_done, on_death
        self._queue: deque[_Waiting] = deque()
        self._homes: dict[str, deque[_Waiting]] = {}  # for a site, the queue of the worker that keeps its copy
        self._with_variables: set[str] = set()  # the sites whose copies hold what a new one would not
        self._work = asyncio.Event()
        self._loaded: asyncio.Future[Outcome] | None = None

    async def run(self, call: Call) -> Outcome:
        if call.task != "load":
            return await self._enqueue(call)
        self._loaded = self._loaded or self._enqueue(call)  # the code is the same for every site
        await asyncio.wait([self._loaded])  # a site that is cancelled must not cancel it for the others
        return self._loaded.result()

    async def serve(self, slots: Sequence[OpenSlot]) -> None:
        async with asyncio.TaskGroup() as group:
            for slot in slots:
                group.create_task(self._keep_busy(slot, len(slots)))

    def _enqueue(self, call: Call) -> asyncio.Future[Outcome]:
        waiting = _Waiting(call, asyncio.get_running_loop().create_future())
        self._homes.get(call.site, self._queue).append(waiting)
        self._work.set()
        return waiting.outcome

    async def _keep_busy(self, open_slot: OpenSlot, workers: int) -> None:
        while True:
            own: deque[_Waiting] = deque()
            async with open_slot() as slot:
                await self._use_until_dead(slot, own, workers)
            self._homes = {site: queue for site, queue in self._homes.items() if queue is not own}
            self._requeue(own)

    async def _use_until_dead(self, slot: Slot, own: deque[_Waiting], workers: int) -> None:
        size = 1
        opened = time.monotonic()
        while size:
            while not own and not self._queue:
                self._work.clear()
                await self._work.wait()
            share = len(own) or math.ceil(len(self._queue) / workers)
            batch = self._take(own or self._queue, min(size, share))
            # A node takes its idle workers with it, and that must not use up a call's tries.
            if batch[0].last_death > opened and not await self._answers(slot):
                self._requeue(batch)
                return
            size = await self._run_batch(slot, batch, own)

    async def _answers(self, slot: Slot) -> bool:
        try:
            await slot(_encode([], set()))
        except WorkerDied as death:
            self._on_death(None, f"{death} while it was idle")
            return False
        return True

    def _take(self, queue: deque[_Waiting], count: int) -> list[_Waiting]:
        """One that has seen a worker die runs alone, so that it is known whose doing a second death is."""
        batch, models, size = list[_Waiting](), set[Packed | None](), 0
        while len(batch) < count:
            call = queue[0].call
            new = {call.model, *call.state.models} - models
            more = sum(model.layout.nbytes for model in new if model)
            if batch and (batch[0].deaths or queue[0].deaths or (more and size + more > TURN_BYTES)):
                break
            batch.append(queue.popleft())
            models |= new
            size += more
        return batch

    async def _run_batch(self, slot: Slot, batch: list[_Waiting], own: deque[_Waiting]) -> int:
        """The size for the worker's next batch, or 0 if it has died."""
        calls = [waiting.call for waiting in batch]
        lost = {call.site for call in calls if call.site in self._with_variables and call.site not in self._homes}
        try:
            results: list[TaskResult] = decode(await slot(_encode(calls, lost)), list[TaskResult])
        except WorkerDied as death:
            self._retry(batch, str(death))
            return 0
        for waiting, done in zip(batch, results, strict=False):
            if done.kept:
                self._homes[waiting.call.site] = own
            if done.own_variables:
                self._with_variables.add(waiting.call.site)
            self._on_done(waiting.call.site, done)
            with suppress(asyncio.InvalidStateError):  # nobody waits for it any more
                try:
                    waiting.outcome.set_result(await self._outcome(waiting.call.site, done))
                except Error as error:
                    waiting.outcome.set_exception(error)
        self._requeue(batch[len(results) :])
        return min(2 * len(results), MAX_BATCH)

    async def _outcome(self, site: str, done: TaskResult) -> Outcome:
        if done.error is not None:
            raise SiteError(site, done.error)
        model = await self._spill.keep(done.model) if done.model else None
        return Outcome(model, done.score, done.state.state() if done.state else NO_STATE, done.offered)

    def _retry(self, batch: list[_Waiting], reason: str) -> None:
        for waiting in batch:
            waiting.deaths, waiting.last_death = waiting.deaths + 1, time.monotonic()
            if waiting.deaths >= MAX_TRIES and not waiting.outcome.done():
                waiting.outcome.set_exception(Error(f"{reason} in each of {MAX_TRIES} tries at this task"))
        self._requeue(again := [waiting for waiting in batch if not waiting.outcome.done()])
        if len(batch) > 1:
            self._on_death(None, f"{reason}; its {len(batch)} tasks are run again")
        else:
            self._on_death(batch[0].call.site, f"{reason}; its task is run again" if again else reason)

    def _requeue(self, calls: Sequence[_Waiting]) -> None:
        for waiting in reversed(calls):
            self._homes.get(waiting.call.site, self._queue).appendleft(waiting)
        if calls:
            self._work.set()


def _encode(calls: Sequence[Call], lost: set[str]) -> bytes:
    models = {model: index for index, model in enumerate(dict.fromkeys(call.model for call in calls if call.model))}
    tasks = [
        Task(
            call.task,
            call.site,
            call.workflow,
            call.round,
            models[call.model] if call.model else None,
            Snapshot.of(call.state),
            call.turn,
            call.site in lost,
        )
        for call in calls
    ]
    return encode(Batch(list(map(Blob.of, models)), tasks))
