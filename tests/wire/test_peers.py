"""Messages and chunks between job processes, with a relay that loses, replays and alters them."""

import asyncio

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.codec import decode, encode
from ccwf.tensors.packed import CHUNK, WINDOW, pack
from ccwf.trust.credentials import make_credential
from ccwf.trust.sealing import Header, Lane
from ccwf.wire.mailbox import Position
from ccwf.wire.peers import Hooks, SealedPeers
from ccwf.wire.puller import Label
from tests.support.clock import on_fake_clock
from tests.support.network import JOB, MemoryLanes, Network, identity

MODEL = pack({"w": np.random.default_rng(0).random(3 * CHUNK // 8 + 5)})  # four chunks


class Trio:
    def __init__(self, private=True):
        self.network, self.forgeries, self.errors = Network(), [], []
        credentials = {site: make_credential(identity(site), JOB, site) for site in "abc"}
        self.cards = {site: credential.card for site, credential in credentials.items()}
        hooks = Hooks(lambda: None, self.forgeries.append, self.errors.append)
        self.a, self.b, self.c = (
            SealedPeers(credentials[s], "abc", MemoryLanes(self.network, s), hooks) for s in "abc"
        )
        self.enter(1, private)

    def enter(self, view, private=True, sites="abc"):
        for site in sites:
            getattr(self, site).enter(view, self.cards, private)

    async def offered(self, model=MODEL):
        self.a.send("b", "topic", b"", [model])
        return (await self.b.mailbox.take("topic", "a")).models[0]

    async def transfer(self):
        async with asyncio.timeout(600):
            assert (await (await self.offered()).load()).data.tobytes() == MODEL.data.tobytes()

    def chunks(self):
        return [frame for frame in self.network.seen if is_chunk(frame)]

    def on_first_chunk(self, change):
        self.network.tamper = lambda frame: change(frame) if self.chunks() == [frame] else [frame]


def label(frame):
    return decode(decode(frame.header, Header).label, Label)


def is_chunk(frame):
    return frame.lane == Lane.RELAY and label(frame).kind == "chunk"


def relabelled(frame, **fields):
    header = structs.replace(decode(frame.header, Header), label=encode(structs.replace(label(frame), **fields)))
    return frame._replace(header=encode(header))


ATTACKS = {
    "altered": lambda frame: frame._replace(body=bytes([frame.body[0] ^ 1]) + frame.body[1:]),
    "cut short": lambda frame: frame._replace(body=frame.body[:-1]),
    "other offset": lambda frame: relabelled(frame, offset=CHUNK),
    "other request": lambda frame: relabelled(frame, offset=CHUNK, request=label(frame).request + 2),
    "other view": lambda frame: relabelled(frame, view=2),
    "other transfer": lambda frame: relabelled(frame, transfer=99),
    "other sender": lambda frame: frame._replace(sender="c"),
    "other lane": lambda frame: frame._replace(lane=Lane.LISTEN),
}


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("attack", ATTACKS)
@on_fake_clock
async def test_a_forged_chunk_is_refused_and_reported_and_the_model_still_arrives(attack, private):
    trio = Trio(private)
    trio.on_first_chunk(lambda frame: [ATTACKS[attack](frame)])
    await trio.transfer()
    assert len(trio.forgeries) == 1
    assert len(trio.chunks()) == 5, "only that chunk is sent again"


@on_fake_clock
async def test_a_redirected_chunk_is_of_no_use_to_the_third_site_and_the_resend_has_a_new_nonce():
    trio = Trio()
    trio.on_first_chunk(lambda frame: [frame._replace(receiver="c")])
    await trio.transfer()
    first, *_, again = trio.chunks()
    assert label(first).offset == label(again).offset
    assert first.body[:64] != again.body[:64]
    assert not [frame for frame in trio.network.seen if frame.sender == "c"]


@on_fake_clock
async def test_replayed_frames_deliver_nothing_twice_and_fill_no_later_transfer():
    trio = Trio()
    await trio.transfer()
    recorded, other = list(trio.network.seen), pack({"w": MODEL.views()["w"] + 1})
    trio.network.tamper = lambda frame: [*recorded, frame, frame]
    assert (await (await trio.offered(other)).load()).data.tobytes() == other.data.tobytes()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(trio.b.mailbox.take("topic", None), 60)


@on_fake_clock
async def test_a_transfer_resumes_after_a_long_cut():
    trio, loop = Trio(), asyncio.get_running_loop()
    trio.network.tamper = lambda frame: [] if len(trio.chunks()) > 2 and loop.time() < 80 else [frame]
    await trio.transfer()
    assert loop.time() < 85
    assert [label(frame).offset // CHUNK for frame in trio.chunks()] == [0, 1, 2, 3, 2, 3]


@on_fake_clock
async def test_no_more_than_a_window_of_chunks_is_asked_for():
    trio = Trio()
    remote = await trio.offered(pack({"w": np.zeros(3 * WINDOW * CHUNK, np.uint8)}))
    trio.network.tamper = lambda frame: [frame] * (frame.sender == "b")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(remote.load(), 60)
    assert len(trio.chunks()) == WINDOW


@on_fake_clock
async def test_the_sender_lets_go_of_a_model_that_was_fetched_or_dropped():
    trio = Trio()
    kept, _ = await trio.offered(), await trio.offered(pack(MODEL.views()))
    assert len(trio.a._transfers._offered) == 2
    del _
    await kept.load()
    await asyncio.sleep(1)
    assert not trio.a._transfers._offered


@on_fake_clock
async def test_older_views_are_dropped_and_newer_ones_wait():
    trio = Trio()
    stale = await trio.offered()
    trio.a.send("b", "t", b"old", [])
    trio.enter(2, sites="a")
    trio.a.send("b", "t", b"new", [])
    await asyncio.sleep(1)
    trio.enter(2, sites="b")
    assert (await trio.b.mailbox.take("t", "a")).body == b"new"
    with pytest.raises(ccwf.Error, match="only commits survive"):
        await stale.load()


@on_fake_clock
async def test_a_message_of_a_private_view_stays_hidden_when_it_is_repeated_in_an_open_one():
    trio = Trio()
    trio.network.tamper = lambda frame: []
    trio.a.send("b", "t", b"private words", [])
    trio.enter(2, private=False)
    trio.network.tamper = lambda frame: [frame]
    trio.a.send("b", "t", b"public words", [])
    await trio.b.mailbox.take("t", "a")
    seen = b"".join(frame.body for frame in trio.network.seen)
    assert (b"public words" in seen, b"private words" in seen) == (True, False)


@on_fake_clock
async def test_a_direct_lane_that_is_dialled_again_does_not_wait_for_chunks_stuck_in_the_dead_one():
    trio, stuck = Trio(), []
    sender, receiver = trio.network.lanes["a"], trio.network.lanes["b"]
    receiver.is_direct, carry = lambda peer: True, sender.send
    sender.send = lambda lane, *frame: stuck.append(frame) if lane == Lane.LISTEN else carry(lane, *frame)
    loading = asyncio.create_task((await trio.offered(pack({"w": np.ones(WINDOW * CHUNK, np.uint8)}))).load())
    await asyncio.sleep(5)
    assert len(stuck) == WINDOW
    sender.send = carry
    sender.on_admitted("b")
    assert (await asyncio.wait_for(loading, 60)).data.all()


@on_fake_clock
async def test_a_message_carries_its_senders_position():
    trio = Trio()
    trio.a.send("b", "t", b"", [], Position(workflow=2, after=7))
    assert (await trio.b.mailbox.take("t", "a")).position == Position(2, 7)
