"""Spreading many sites' calls over a few workers, wherever those are."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import TypeAlias

from ..errors import Error, SiteError
from ..tensors.packed import Packed
from ..trust.encoding import decode, encode
from ..workflow.code import Call, Outcome
from ..workflow.values import NO_STATE
from .bench import TURN_BYTES, Batch, Blob, Done, Snapshot, Task
from .spill import Spill

MAX_BATCH = 256
MAX_TRIES = 3
Slot: TypeAlias = Callable[[bytes], Awaitable[bytes]]
"""Has one worker's `Bench` run a batch, or raises `WorkerDied`."""
OpenSlot: TypeAlias = Callable[[], AbstractAsyncContextManager[Slot]]
log = logging.getLogger("ccwf.engine")


class WorkerDied(Error):
    pass


@dataclass(slots=True)
class _Waiting:
    call: Call
    outcome: asyncio.Future[Outcome]
    deaths: int = 0


class Pool:
    """A call depends on its arguments alone, so one whose worker has died is simply run again."""

    def __init__(
        self, spill: Spill, on_done: Callable[[str, Done], None], on_death: Callable[[str, str], None]
    ) -> None:
        self._spill, self._on_done, self._on_death = spill, on_done, on_death
        self._queue: deque[_Waiting] = deque()
        self._work = asyncio.Event()
        self._loaded: asyncio.Future[Outcome] | None = None

    async def run(self, call: Call) -> Outcome:
        if call.task != "load":
            return await self._enqueue(call)
        self._loaded = self._loaded or self._enqueue(call)  # the code is the same for every site
        return await asyncio.shield(self._loaded)

    async def serve(self, slots: Sequence[OpenSlot]) -> None:
        async with asyncio.TaskGroup() as group:
            for slot in slots:
                group.create_task(self._keep_busy(slot, len(slots)))

    def _enqueue(self, call: Call) -> asyncio.Future[Outcome]:
        self._queue.append(waiting := _Waiting(call, asyncio.get_running_loop().create_future()))
        self._work.set()
        return waiting.outcome

    async def _keep_busy(self, open_slot: OpenSlot, workers: int) -> None:
        while True:
            async with open_slot() as slot:
                size = 1
                while size:
                    while not self._queue:
                        self._work.clear()
                        await self._work.wait()
                    size = await self._run_batch(slot, self._take(min(size, -(-len(self._queue) // workers))))

    def _take(self, count: int) -> list[_Waiting]:
        """One that has seen a worker die runs alone, so that it is known whose doing a second death is."""
        batch, models = [self._queue.popleft()], set[Packed | None]()
        while len(batch) < count and not batch[0].deaths and not self._queue[0].deaths:
            models |= {batch[-1].call.model, *batch[-1].call.state.models}
            new = self._queue[0].call.model not in models or self._queue[0].call.state.models
            if new and sum(model.layout.nbytes for model in models if model) > TURN_BYTES:
                break
            batch.append(self._queue.popleft())
        return batch

    async def _run_batch(self, slot: Slot, batch: list[_Waiting]) -> int:
        """The size for the worker's next batch, or 0 if it has died."""
        try:
            results: list[Done] = decode(await slot(_encode([waiting.call for waiting in batch])), list[Done])
        except WorkerDied as death:
            self._retry(batch, str(death))
            return 0
        for waiting, done in zip(batch, results, strict=False):
            self._on_done(waiting.call.site, done)
            with suppress(asyncio.InvalidStateError):  # nobody waits for it any more
                try:
                    waiting.outcome.set_result(await self._outcome(waiting.call.site, done))
                except Error as error:
                    waiting.outcome.set_exception(error)
        self._requeue(batch[len(results) :])
        return min(2 * len(results), MAX_BATCH)

    async def _outcome(self, site: str, done: Done) -> Outcome:
        if done.error is not None:
            raise SiteError(site, done.error)
        model = await self._spill.keep(done.model) if done.model else None
        return Outcome(model, done.score, done.state.state() if done.state else NO_STATE, done.offered)

    def _retry(self, batch: list[_Waiting], reason: str) -> None:
        self._on_death(batch[0].call.site, reason)
        for waiting in batch:
            waiting.deaths += 1
            if waiting.deaths >= MAX_TRIES and not waiting.outcome.done():
                waiting.outcome.set_exception(Error(f"{reason} in each of {MAX_TRIES} tries at this task"))
        self._requeue([waiting for waiting in batch if not waiting.outcome.done()])

    def _requeue(self, calls: Sequence[_Waiting]) -> None:
        self._queue.extendleft(reversed(calls))
        if calls:
            self._work.set()


def _encode(calls: Sequence[Call]) -> bytes:
    models = {model: index for index, model in enumerate(dict.fromkeys(call.model for call in calls if call.model))}
    tasks = [
        Task(
            call.task,
            call.site,
            call.workflow,
            call.round,
            models[call.model] if call.model else None,
            Snapshot.of(call.state),
        )
        for call in calls
    ]
    return encode(Batch(list(map(Blob.of, models)), tasks))
