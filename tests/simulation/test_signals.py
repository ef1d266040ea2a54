"""Signals, output and the caller's process: none of them waits on another, or is left changed."""

import asyncio
import io
import logging
import os
import resource
import signal
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

import ccwf
from ccwf.cli import queued_output
from ccwf.simulation.simulate import _run_in_thread
from tests.end_to_end.harness import COMPLETED, PATIENCE, Fifo, started, write_job

TELLING = """
    import atexit

    def train(weights, ctx):
        if ctx.params["hang"]:
            Path(ctx.params["fifo"]).write_text(".")
            signal.pause()
        atexit.register(Path(ctx.params["fifo"]).write_text, ".")
        return toy.train(weights, ctx)
"""


@contextmanager
def full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while os.write(writer, b"." * 512):
            pass
    os.set_blocking(writer, True)
    with os.fdopen(reader), os.fdopen(writer, "w") as pipe:
        yield pipe


def test_an_interrupt_that_another_thread_takes_reaches_the_work():
    reasons = []

    async def work(interrupted):
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        reasons.append(interrupted.result(timeout=10))

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            _run_in_thread(work)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert reasons == ["it was interrupted"]


def test_a_signal_during_the_work_still_reaches_the_handler_of_the_callers_loop():
    async def work(interrupted):
        await asyncio.to_thread(waiting.wait)
        signal.raise_signal(signal.SIGUSR1)

    def note_waiting(number):
        earlier = set_wakeup_fd(number)
        waiting.set()
        return earlier

    async def caller():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
        with mock.patch("signal.set_wakeup_fd", note_waiting):
            _run_in_thread(work)
        await asyncio.wait_for(heard.wait(), 10)

    waiting = threading.Event()
    set_wakeup_fd = signal.set_wakeup_fd
    asyncio.run(caller())


def test_a_suspended_simulation_whose_output_is_unread_is_aborted_by_its_kill(tmp_path):
    with Fifo(tmp_path / "fifo") as fifo, full_pipe() as pipe:
        job = write_job(tmp_path, TELLING, params={"fifo": fifo.path, "hang": True})
        with started("simulate", job, "-v", "-w", tmp_path / "run", stdout=pipe, stderr=pipe) as command:
            fifo.wait()
            for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
                command.send_signal(number)
            assert (command.wait(PATIENCE), command.survivors(within=5)) == (130, [])
    assert ccwf.JobResult.load(tmp_path / "run").status == "FINISHED:ABORTED"


def test_a_job_completes_though_its_output_is_unread_and_is_then_not_called_aborted(tmp_path):
    with Fifo(tmp_path / "fifo") as fifo, full_pipe() as pipe:
        job = write_job(tmp_path, TELLING, params={"fifo": fifo.path, "hang": False})
        with started("simulate", job, "-w", tmp_path / "run", stdout=pipe) as command:
            fifo.wait(2)  # both job processes are ending
            command.terminate()
            assert command.finish().err == f"Interrupted. The job in {tmp_path / 'run'} had completed by then.\n"
    assert ccwf.JobResult.load(tmp_path / "run").status == COMPLETED


def test_output_that_waits_for_its_reader_is_bounded_and_keeps_its_end(monkeypatch):
    class Stuck(io.StringIO):
        def flush(self):
            writing.set()
            reading.wait()

    writing = threading.Event()
    reading = threading.Event()
    monkeypatch.setattr(queued_output, "MAX_WAITING", 2)
    stream = queued_output.QueuedStream(stuck := Stuck())
    for number in range(6):
        stream.write(f"{number}\n")
        writing.wait()
    reading.set()
    assert stream.drain()
    assert stuck.getvalue() == "0\n(3 lines are left out, since nothing read them)\n4\n5\n"


@pytest.mark.parametrize("patience", [0, 60], ids=["its thread has ended", "its thread waits"])
def test_output_after_a_pause_is_written_in_order(monkeypatch, patience):
    monkeypatch.setattr(queued_output, "IDLE_PATIENCE", patience)
    stream = queued_output.QueuedStream(written := io.StringIO())
    for number in range(10):
        stream.write(str(number))
        assert stream.drain(30)
    assert written.getvalue() == "0123456789"


def test_simulate_leaves_the_callers_process_as_it_found_it(tmp_path, monkeypatch, caplog):
    def settings():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        return logger.level, logger.propagate, list(logger.handlers), handlers, limit, dict(os.environ)

    logger = logging.getLogger("ccwf.engine")
    caplog.set_level(logging.ERROR, logger.name)
    monkeypatch.setattr(logger, "handlers", [logging.NullHandler()])
    monkeypatch.setattr("ccwf.simulation.loopback._DESCRIPTORS_PER_SITE", 1000)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limit[1]))
    try:
        before = settings()
        assert ccwf.simulate(write_job(tmp_path), workspace=tmp_path / "run").status == COMPLETED
        assert settings() == before
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
