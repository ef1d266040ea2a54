"""How a daemon tells a frozen or blocked job process from one that is only busy."""

import asyncio
import signal
import socket
import subprocess
from functools import partial

from ccwf.codec import decode
from ccwf.process import daemon_pipe, pipe
from ccwf.protocol.messages import Blocked
from ccwf.wire.framing import fill_from, read_frame

SPINNING = ["sh", "-c", "while :; do :; done"]  # like a process that holds the GIL, it sends no pulse


def test_a_process_is_frozen_while_it_has_neither_a_pulse_nor_processor_time(monkeypatch):
    async def stop_and_continue(process):
        changes = asyncio.Queue()
        pulse = asyncio.Event()
        process.send_signal(signal.SIGSTOP)
        watching = asyncio.create_task(pipe.watch_pulse(process.pid, pulse, changes.put_nowait))
        assert await changes.get() is True
        pulse.set()
        assert await changes.get() is False
        assert await changes.get() is True
        process.send_signal(signal.SIGCONT)
        assert await changes.get() is False
        watching.cancel()

    monkeypatch.setattr(pipe, "FROZEN_AFTER", 0.1)
    with subprocess.Popen(SPINNING) as process:
        try:
            asyncio.run(stop_and_continue(process))
        finally:
            process.kill()


def test_a_process_says_when_its_loop_is_blocked_and_when_it_runs_again(monkeypatch):
    def hear():
        return decode(read_frame(partial(fill_from, daemon)), Blocked)

    async def block_until_it_is_told():
        child.watch_loop()
        assert hear() == Blocked(True)
        assert await asyncio.to_thread(hear) == Blocked(False)

    monkeypatch.setattr(daemon_pipe, "route_logs", lambda send: None)
    monkeypatch.setattr(daemon_pipe, "PULSE_INTERVAL", 0.01)
    monkeypatch.setattr(daemon_pipe, "BLOCKED_AFTER", 0.05)
    daemon, theirs = socket.socketpair()
    child = daemon_pipe.DaemonPipe(theirs.detach())
    with daemon, child.socket:
        asyncio.run(block_until_it_is_told())
