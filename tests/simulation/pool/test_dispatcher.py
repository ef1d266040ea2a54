"""How the pool hands out calls, with workers that exist only here."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

import ccwf
from ccwf.errors import TaskLost
from ccwf.execution.calls import Call, Outcome, Task
from ccwf.protocol.plan import Workflow, make_plan
from ccwf.simulation.pool.dispatcher import MAX_TRIES, Dispatcher, WorkerDied
from ccwf.simulation.pool.hung_workers import HangWatch
from ccwf.simulation.pool.worker import TURN_BYTES, TaskResult
from ccwf.tensors.packed import pack
from tests.support.clock import on_fake_clock

SITES = "abcdefg"
TIMEOUT = 100


def now():
    return asyncio.get_running_loop().time()


class Node:
    """`on_task` sees each task, and may kill, or return its seconds. A worker is dead if its node has been lost."""

    def __init__(self, on_task, min_clients=0):
        self.on_task, self.losses, self.batches, self.deaths = on_task, 0, [], []
        self.waits = []
        workflow = Workflow("wf", "wf", ccwf.ServerSideController(min_clients=min_clients, progress_timeout=TIMEOUT))
        self.hangs = HangWatch([make_plan(0, workflow, SITES, 0)], lambda: self.waits.append(now()))
        self.pool = Dispatcher(None, self.hangs, lambda site, done: None, lambda *death: self.deaths.append(death))

    @asynccontextmanager
    async def open(self):
        async def run(batch):
            self.batches.append(batch)
            await asyncio.sleep(1)
            for task in batch.calls if self.losses == losses else ():
                await asyncio.sleep(self.on_task(task) or 0)
            if self.losses != losses:
                raise WorkerDied("it died")
            return [TaskResult(Outcome()) for _ in batch.calls]

        await asyncio.sleep(10)
        losses = self.losses
        yield run

    async def run(self, calls, workers, **options):
        serving = asyncio.create_task(self.pool.serve([self.open] * workers))
        try:
            return await asyncio.gather(*map(self.pool.run, calls), **options)
        finally:
            serving.cancel()
            await asyncio.wait([serving])


@on_fake_clock
async def test_the_idle_workers_of_a_lost_node_do_not_use_up_a_tasks_tries():
    node = Node(lambda task: setattr(node, "losses", 1))
    await node.run([Call(Task.TRAIN, "a")], workers=MAX_TRIES + 2)
    assert node.deaths == [("a", "it died; its task is run again"), *[(None, "it died while it was idle")] * 4]


@on_fake_clock
async def test_a_task_that_kills_its_workers_is_tried_three_times_and_no_other_site_is_blamed():
    def on_task(task):
        if task.site == "5":
            raise WorkerDied("it died")

    node = Node(on_task)
    with pytest.raises(ccwf.Error, match="in each of 3 tries"):
        await node.run([Call(Task.TRAIN, str(site)) for site in range(7)], workers=1)
    assert node.deaths == [
        (None, "it died; its 4 tasks are run again"),
        ("5", "it died; its task is run again"),
        ("5", "it died"),
    ]


@on_fake_clock
async def test_in_a_tolerant_workflow_only_the_task_that_hangs_is_lost_and_not_those_around_it():
    node = Node(lambda task: 10**6 * (task.site == "e"), min_clients=2)
    outcomes = await node.run([Call(Task.TRAIN, site) for site in SITES], workers=1, return_exceptions=True)
    assert [(type(lost), lost.site) for lost in outcomes if lost != Outcome()] == [(TaskLost, "e")]
    hung = "the worker made no progress within progress_timeout (100 s)"
    assert node.deaths == [(None, f"{hung}; its 4 tasks are run again"), ("e", hung)]
    assert max(np.diff(node.waits)) < TIMEOUT


@on_fake_clock
async def test_a_slow_task_makes_no_other_with_a_deadline_late():
    node = Node(lambda task: 50 * (task.site == "e"))
    done = {}
    node.pool._on_done = lambda site, result: done.update({site: now()})
    await node.run([Call(Task.TRAIN, site, has_deadline=True) for site in SITES], workers=2)
    assert [site for site in SITES if done[site] - done["a"] > 10] == ["e"]


@on_fake_clock
async def test_a_long_task_is_left_alone_in_a_strict_workflow_or_while_it_logs():
    strict = Node(lambda task: 3 * TIMEOUT)
    await strict.run([Call(Task.TRAIN, "a")], workers=1)
    assert (strict.deaths, strict.waits) == ([], [])
    logging = Node(lambda task: 3 * TIMEOUT, min_clients=2)
    for step in range(1, 4):
        asyncio.get_running_loop().call_later(0.9 * step * TIMEOUT, logging.hangs.progressed)
    await logging.run([Call(Task.TRAIN, "a")], workers=1)
    assert logging.deaths == []


@on_fake_clock
async def test_a_batch_holds_one_model_of_any_size_or_several_within_the_limit():
    def model(share):
        return pack({"w": np.zeros(int(TURN_BYTES * share), np.uint8)})

    node, models = Node(lambda task: None), [model(1.1)] * 3 + [model(0.4) for _ in range(4)]
    await node.run([Call(Task.EVALUATE, "a", model=model) for model in models], workers=1)
    sizes = [(len(batch.calls), len({call.model for call in batch.calls})) for batch in node.batches]
    assert sizes == [(1, 1), (2, 1), (2, 2), (2, 2)]
