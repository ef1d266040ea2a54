"""Both ends of the socket between the engine and an executor, with a thread in place of the executor's process."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager

import numpy as np
import psutil
import pytest

from ccwf.execution.calls import Call, Outcome, Task
from ccwf.execution.connection import CallConnection
from ccwf.execution.model_stream import in_shared_memory
from ccwf.execution.server import CallServer
from ccwf.protocol.messages import LogLine
from ccwf.tensors.buffers import LARGE
from ccwf.wire.framing import frame
from tests.execution.test_model_stream import model_of


@asynccontextmanager
async def connected(work, on_note=None, files=None):
    """`work` gets the server and a call."""
    ours, theirs = socket.socketpair()
    server = CallServer(theirs.detach())
    connection = CallConnection(ours, Outcome, on_note, files)
    serving = asyncio.create_task(asyncio.to_thread(server.serve, Call, lambda call: work(server, call)))
    with ours, server._socket:
        try:
            yield connection
        finally:
            await connection.drain()
            await serving


def call(round=0, model=None):
    return Call(Task.TRAIN, "a", round=round, model=model)


@pytest.mark.parametrize("model", [model_of(10), model_of(LARGE)], ids=["small", "large"])
@pytest.mark.parametrize("place", [lambda model: model, in_shared_memory], ids=["private", "shared"])
def test_a_model_goes_there_and_back_and_leaves_no_descriptor_open(model, place):
    async def main():
        given = place(model)
        async with connected(lambda server, call: Outcome(call.model)) as connection:
            await connection.request(call())
            before = psutil.Process().num_fds()
            for _ in range(3):
                outcome = await connection.request(call(model=given))
                assert np.array_equal(outcome.model.data, model.data)
            await connection.request(call())
            assert psutil.Process().num_fds() <= before

    asyncio.run(main())


def test_notes_arrive_while_the_call_runs():
    noted = threading.Event()

    def work(server, call):
        server.tell(LogLine(20, "half-way", {}))
        return Outcome(error=None if noted.wait(60) else "the note was held back")

    async def main():
        async with connected(work, lambda note: note.event == "half-way" and noted.set()) as connection:
            assert (await connection.request(call())).error is None

    asyncio.run(main())


def test_the_reply_to_a_cancelled_request_is_not_given_to_the_next():
    begun, release, rounds = threading.Event(), threading.Event(), []

    def work(server, call):
        rounds.append(call.round)
        begun.set()
        release.wait(60)
        return Outcome(error=f"round {call.round}")

    async def main():
        async with connected(work) as connection:
            sent, waiting, last = (asyncio.create_task(connection.request(call(round))) for round in range(3))
            await asyncio.to_thread(begun.wait)
            sent.cancel()
            waiting.cancel()
            await asyncio.wait([sent, waiting])
            assert connection.busy
            release.set()
            assert (await last).error == "round 2"
            assert not connection.busy

    asyncio.run(main())
    assert rounds == [0, 2]


@pytest.mark.parametrize(
    "last_bytes", [b"", frame(bytes(100))[:50], frame(b"\xc1")], ids=["nothing", "half a message", "rubbish"]
)
def test_every_request_ends_when_the_other_end_does(last_bytes):
    async def main():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            connection = CallConnection(ours, Outcome, print)
            requests = [asyncio.create_task(connection.request(call())) for _ in range(2)]
            await asyncio.to_thread(theirs.recv, 1)
            theirs.sendall(last_bytes)
            theirs.close()
            for request in (*requests, connection.request(call())):
                with pytest.raises(EOFError):
                    await request

    asyncio.run(main())
