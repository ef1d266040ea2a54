"""However `ccwf simulate` or a job process ends, the job's code and all that it started end with it."""

import os
import signal
from contextlib import contextmanager

import pytest

import ccwf
from tests.end_to_end.harness import Fifo, started, write_job

STUBBORN = """
    def train(weights, ctx):
        ready = os.open(ctx.params["ready"], os.O_WRONLY)
        if ctx.site == "site-1":
            subprocess.Popen([sys.executable, "launcher.py"], stdout=ready)
            os.write(ready, b".")
            signal.pause()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # its children inherit this
        subprocess.Popen(["sleep", "600"])
        if ctx.params["detach"]:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
        with_the_gil = ctypes.PyDLL(None)
        with_the_gil.write(ready, b".", 1)
        with_the_gil.sleep(600)
"""
# As with torchrun, its worker leaves the process group, and it passes SIGTERM on.
LAUNCHER = """\
import os, signal, subprocess
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: worker.terminate())
os.write(1, b".")
worker.wait()
"""


@contextmanager
def stubborn_job(home, detach):
    with Fifo(home / "ready") as ready:
        job = write_job(home, STUBBORN, params={"ready": ready.path, "detach": detach})
        (job / "launcher.py").write_text(LAUNCHER)
        with started("simulate", job, "-w", home / "run") as command:
            ready.wait(3)
            command.note_descendants()
            assert sum(process.name() == "sleep" for process in command.survivors()) == 2 + detach
            yield command


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_an_interrupt_aborts_the_job(tmp_path, number):
    with stubborn_job(tmp_path, detach=True) as command:
        os.killpg(command.pid, number)  # to the whole group, as a terminal sends it
        command.finish()
        assert command.survivors(within=5) == []
    assert command.returncode == 130
    assert command.err.startswith("Interrupted.")
    assert command.err.count("\n") == 1
    assert ccwf.JobResult.load(tmp_path / "run").status == "FINISHED:ABORTED"


def test_kill_9_of_the_command(tmp_path):
    with stubborn_job(tmp_path, detach=False) as command:
        command.kill()
        command.finish()
        assert command.survivors(within=10) == []


@pytest.mark.parametrize("generation", [0, 1], ids=["the executor's process", "the job process"])
def test_kill_9_of_a_process_whose_launcher_has_workers(tmp_path, generation):
    with stubborn_job(tmp_path, detach=True) as command:
        (launcher,) = [process for process in command.survivors() if "launcher.py" in process.cmdline()]
        launcher.suspend()  # so that it cannot be the one to end its worker
        launcher.parents()[generation].kill()
        command.finish()
        assert command.survivors(within=5) == []
    assert command.returncode == 1
