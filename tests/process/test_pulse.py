"""How a daemon tells a frozen job process from one that is only busy."""

import asyncio
import signal
import subprocess

from ccwf.process import pipe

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
