"""Spreading many sites' calls over a few workers, wherever those are."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import TypeAlias

from ...errors import Error, TaskError, TaskLost
from ...execution.calls import Call, Outcome, SentOutputs, Task
from ...tensors.frozen.split_model import parts_of
from ...tensors.packed import Source
from .hung_workers import HangWatch, WorkerHung
from .spill import Spill
from .worker import TURN_BYTES, Batch, TaskResult

MAX_BATCH = 256
MAX_TRIES = 3
CLOSE_PATIENCE = 15.0  # seconds that a worker has after the job, to close its executors
Slot: TypeAlias = Callable[[Batch], Awaitable[list[TaskResult]]]
"""Has one `PoolWorker` run a batch, or raises `WorkerDied`."""
OpenSlot: TypeAlias = Callable[[], AbstractAsyncContextManager[Slot]]
"""Starts a worker, and stops it at the end of the block."""


class WorkerDied(Error):
    """A worker's process or node has gone, before it had answered."""


@dataclass(slots=True)
class _Waiting:
    """A call that has no outcome yet, and the deaths of the workers that have tried it."""

    call: Call
    outcome: asyncio.Future[Outcome]
    deaths: int = 0
    last_death: float = 0

    @property
    def goes_alone(self) -> bool:
        """After a death, so that a second shows who caused it. With a deadline, so that no slow call makes it late."""
        return bool(self.deaths) or self.call.has_deadline


def _sending_outputs_once(slot: Slot) -> Slot:
    sent = SentOutputs()

    async def run(batch: Batch) -> list[TaskResult]:
        results = await slot(Batch(sent.leave_out(batch.calls), batch.lost_variables))
        sent.note(batch.calls)
        return results

    return run


class Dispatcher:
    """The queue of all sites' calls, which it hands to the workers in batches.

    Any worker takes a call, unless one keeps a copy of the job for the call's site. A call depends on its arguments
    alone, so one whose worker has died is simply run again. A worker that hangs is stopped.

    `on_death` gets the site whose call the worker was running, if that is known, and what happened.
    """

    def __init__(
        self,
        spill: Spill,
        hangs: HangWatch,
        on_done: Callable[[str, TaskResult], None],
        on_death: Callable[[str | None, str], None],
    ) -> None:
        self._spill = spill
        self._hangs = hangs
        self._on_done = on_done
        self._on_death = on_death
        self._queue: deque[_Waiting] = deque()
        self._homes: dict[str, deque[_Waiting]] = {}  # for a site, the queue of the worker that keeps its copy
        self._with_variables: set[str] = set()  # the sites whose copies hold what a new one would not
        self._work = asyncio.Event()
        self._loaded: asyncio.Future[Outcome] | None = None

    async def run(self, call: Call) -> Outcome:
        if call.task is not Task.LOAD:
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
                await self._use_until_dead(_sending_outputs_once(slot), own, workers)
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
            if batch[0].last_death > opened and not await self._answers(slot, batch[0].call):
                self._requeue(batch)
                return
            size = await self._run_batch(slot, batch, own)

    async def _answers(self, slot: Slot, call: Call) -> bool:
        """Whether the worker is fit to be given the call."""
        try:
            await self._hangs.limit(slot(Batch([])), [call])
        except (WorkerDied, WorkerHung) as death:
            self._on_death(None, f"{death} while it was idle")
            return False
        return True

    def _take(self, queue: deque[_Waiting], count: int) -> list[_Waiting]:
        """Take up to `count` calls, whose outcomes will all come back together."""
        batch: list[_Waiting] = []
        models: set[Source] = set()
        size = 0
        while len(batch) < count:
            call = queue[0].call
            given = parts_of(call.model) if call.model else call.value.bulk if call.value else ()
            new = {*given, *call.state.models} - models
            more = sum(model.layout.nbytes for model in new)
            if batch and (batch[0].goes_alone or queue[0].goes_alone or (more and size + more > TURN_BYTES)):
                break
            batch.append(queue.popleft())
            models |= new
            size += more
        return batch

    async def _run_batch(self, slot: Slot, batch: list[_Waiting], own: deque[_Waiting]) -> int:
        """Returns the size for the worker's next batch, or 0 if the worker has died."""
        calls = [waiting.call for waiting in batch]
        lost = {call.site for call in calls if call.site in self._with_variables and call.site not in self._homes}
        try:
            results = await self._hangs.limit(slot(Batch(calls, frozenset(lost))), calls)
        except (WorkerDied, WorkerHung) as death:
            self._retry(batch, death)
            return 0
        for waiting, done in zip(batch, results, strict=False):
            if done.kept:
                self._homes[waiting.call.site] = own
            if done.own_variables:
                self._with_variables.add(waiting.call.site)
            self._on_done(waiting.call.site, done)
            with suppress(asyncio.InvalidStateError):  # nobody waits for it any more
                try:
                    waiting.outcome.set_result(await self._spilled(waiting.call.site, done.outcome))
                except Error as error:
                    waiting.outcome.set_exception(error)
        self._requeue(batch[len(results) :])
        return min(2 * len(results), MAX_BATCH)

    async def _spilled(self, site: str, outcome: Outcome) -> Outcome:
        if outcome.error is not None:
            raise TaskError(site, outcome.error, by_disk=outcome.by_disk)
        if outcome.value is not None and outcome.value.models:
            models = [await self._spill.keep(await model.load()) for model in outcome.value.models]
            return outcome._replace(value=outcome.value._replace(models=tuple(models)))
        if outcome.model is None:
            return outcome
        return outcome._replace(model=await self._spill.keep(await outcome.model.load()))

    def _retry(self, batch: list[_Waiting], death: WorkerDied | WorkerHung) -> None:
        """Run the calls again, except one that has used up its tries or that has hung alone."""
        reason = str(death)
        hung_alone = isinstance(death, WorkerHung) and len(batch) == 1
        for waiting in batch:
            waiting.deaths += 1
            waiting.last_death = time.monotonic()
            if (hung_alone or waiting.deaths >= MAX_TRIES) and not waiting.outcome.done():
                why = reason if hung_alone else f"{reason} in each of {MAX_TRIES} tries at this task"
                waiting.outcome.set_exception(TaskLost(waiting.call.site, why))
        again = [waiting for waiting in batch if not waiting.outcome.done()]
        self._requeue(again)
        if len(batch) > 1:
            self._on_death(None, f"{reason}; its {len(batch)} tasks are run again")
        else:
            self._on_death(batch[0].call.site, f"{reason}; its task is run again" if again else reason)

    def _requeue(self, calls: Sequence[_Waiting]) -> None:
        for waiting in reversed(calls):
            self._homes.get(waiting.call.site, self._queue).appendleft(waiting)
        if calls:
            self._work.set()
