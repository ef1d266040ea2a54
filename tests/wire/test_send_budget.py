import asyncio

from ccwf.tensors.packed import CHUNK, WINDOW
from ccwf.wire.send_budget import SendBudget
from tests.support.clock import on_fake_clock


def ask(outflow, route, held, count=WINDOW):
    for number in range(count):
        outflow.put(route, CHUNK, lambda buffer, number=number: held.append((route, number, buffer)))


@on_fake_clock
async def test_sixteen_peers_share_one_window_and_have_a_chunk_each_beyond_it():
    outflow, held = SendBudget(), []
    for route in range(16):
        ask(outflow, route, held)
    assert [route for route, *_ in held] == [0] * WINDOW + list(range(1, 16))


@on_fake_clock
async def test_a_stalled_peer_holds_up_no_other_and_each_gets_its_chunks_in_order():
    outflow, stalled, moving, numbers = SendBudget(), [], [], []
    ask(outflow, "stalled", stalled)
    ask(outflow, "moving", moving)
    while moving:
        numbers.append(moving.pop()[1])
        await asyncio.sleep(1)
    assert numbers == list(range(WINDOW))
