"""Requests that their asker gives up, between two ends that are joined in memory."""

import asyncio
from contextlib import suppress

import pytest
from msgspec import Struct

from ccwf.errors import Error
from ccwf.wire.rpc import MAX_OPEN, Rpc
from tests.support.clock import on_fake_clock


class Wait(Struct, tag=True):
    seconds: float


class Change(Struct, tag=True):
    seconds: float


class Ends:
    def __init__(self):
        self.is_cut = False
        self.running = 0
        self.finished = []
        self.asker = Rpc(lambda data: self.is_cut or self.server.receive(data))
        self.server = Rpc(self.asker.receive, Wait | Change, self._handle, stoppable=(Wait,))

    async def _handle(self, request):
        self.running += 1
        try:
            await asyncio.sleep(request.seconds)
            self.finished.append(request)
        finally:
            self.running -= 1

    async def give_up(self, request):
        with suppress(TimeoutError):
            await asyncio.wait_for(self.asker.ask(request), 1)


@on_fake_clock
async def test_a_wait_that_is_given_up_frees_its_place_and_leaves_the_others():
    ends = Ends()
    wanted = asyncio.create_task(ends.asker.ask(Wait(1000)))
    for _ in range(2 * MAX_OPEN):
        await ends.give_up(Wait(3600))
    await wanted
    assert (ends.running, ends.finished) == (0, [Wait(1000)])
    assert not (ends.asker._asked or ends.server._handling or ends.server._stoppable)


@on_fake_clock
async def test_waits_that_were_given_up_during_a_cut_are_dropped_on_the_new_connection():
    ends = Ends()
    waits = asyncio.gather(*(ends.give_up(Wait(3600)) for _ in range(MAX_OPEN)))
    await asyncio.sleep(0.5)
    with pytest.raises(Error, match="requests are under way"):
        await ends.asker.ask(Wait(0))
    ends.is_cut = True
    await waits
    ends.is_cut = False
    ends.asker.repeat()
    await ends.asker.ask(Wait(1))
    assert ends.running == 0


@on_fake_clock
async def test_a_request_that_changes_something_is_carried_out_to_its_end():
    ends = Ends()
    await ends.give_up(Change(10))
    await asyncio.sleep(10)
    assert ends.finished == [Change(10)]
