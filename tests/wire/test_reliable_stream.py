import asyncio
import random

import pytest

from ccwf.wire.reliable_stream import ReliableStream, Segment
from tests.support.clock import on_fake_clock


@pytest.mark.parametrize("seed", range(10))
@on_fake_clock
async def test_items_arrive_once_and_in_order_despite_loss_repeats_and_overtaking(seed):
    rng, loop, arrived = random.Random(seed), asyncio.get_running_loop(), ([], [])

    def link(to):
        def transmit(segment):
            for _ in range(rng.choices([0, 1, 2], [1, 8, 1])[0]):
                loop.call_later(rng.choices([0.01, 0.5], [9, 1])[0], ends[to].receive, segment)

        return transmit

    ends = [ReliableStream(link(1), arrived[0].append), ReliableStream(link(0), arrived[1].append)]
    for number in range(300):
        ends[number % 3 == 0].send(number)
    await asyncio.sleep(3600)
    assert arrived == (list(range(0, 300, 3)), [number for number in range(300) if number % 3])
    assert ends[0].backlog == ends[1].backlog == 0


@on_fake_clock
async def test_a_peer_that_is_only_busy_is_sent_nothing_twice():
    queued, arrived, reachable = [], [], []
    sender = ReliableStream(queued.append, None, reachable.append)
    receiver = ReliableStream(sender.receive, arrived.append)
    sender.send("model")
    await asyncio.sleep(0.9)
    assert reachable == [False], "sooner than the shortest end_workflow_timeout"
    await asyncio.sleep(3600)
    for segment in queued:
        receiver.receive(segment)
    assert [segment.kind for segment in queued].count("data") == 1
    assert (arrived, reachable) == (["model"], [False, True])


@on_fake_clock
async def test_late_echoes_of_earlier_probes_do_not_pass_for_a_peer_that_hears_what_came_since():
    reachable = []
    sender = ReliableStream(lambda segment: None, None, reachable.append)
    sender.send("end")
    for _ in range(9):
        await asyncio.sleep(0.1)
        sender.receive(Segment("echo", 0, 0, 0))
    assert reachable == [False]
