"""`simulate(debug=True)`, and what a breakpoint does without it."""

import asyncio
import io
import os
import random
import signal
import sys
import time
from pathlib import Path
from types import ModuleType

import pytest

import ccwf
from ccwf.protocol.events import RoundFinished, Status
from ccwf.simulation.debug.loop import DebugLoop
from tests.end_to_end.harness import COMPLETED, place_of, write_job

REMEMBERING = """
import asyncio, random, sys, toy
random.seed(5)
calls = []

def train(weights, ctx):
    calls.append(random.random())
    asyncio.run(asyncio.sleep(0))
    print("in", sys._getframe().f_code.co_filename)
    return toy.train({"w": weights["w"] + sum(calls)}, ctx)
"""
STOPPING = """
import toy

def train(weights, ctx):
    if ctx.round == 1:
        {stop}
    return toy.train(weights, ctx)
"""
WORKFLOW = """
import ccwf

class Client(ccwf.ClientSideController):
    async def run(self):
        breakpoint()
        await self.starting_model()

class Own(ccwf.ServerSideController):
    client = Client
"""
TOLERANT = [{"use": "swarm", "num_rounds": 3, "min_clients": 2}]


@pytest.fixture
def typed(monkeypatch):
    """Set what the person at the debugger types."""
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    return lambda *lines: monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))


def surroundings():
    hooks = (sys.breakpointhook, signal.getsignal(signal.SIGINT), list(sys.meta_path))
    return Path.cwd(), dict(os.environ), list(sys.path), sys.modules.get("task"), random.getstate(), hooks


def test_a_debugged_job_gives_the_same_bytes_and_leaves_a_notebook_as_it_was(tmp_path, monkeypatch, capsys):
    job = write_job(tmp_path, REMEMBERING, [{"use": "swarm", "num_rounds": 2}])
    ordinary = ccwf.simulate(job, workspace=tmp_path / "ordinary")
    monkeypatch.setitem(sys.modules, "task", ModuleType("task"))
    before = surroundings()
    rounds = []

    def on_event(event):
        if isinstance(event, RoundFinished):
            rounds.append((event.round, Path.cwd()))

    async def cell():
        result = ccwf.simulate(job, workspace=tmp_path / "debugged", debug=True, on_event=on_event)
        await asyncio.sleep(0)
        return result

    result = asyncio.run(cell())
    assert result.status == COMPLETED
    assert result.model()["w"].tobytes() == ordinary.model()["w"].tobytes()
    assert capsys.readouterr().out.splitlines() == [f"in {job / 'task.py'}"] * 4  # where an IDE has its breakpoints
    assert rounds == [(0, Path.cwd()), (1, Path.cwd())]
    assert surroundings() == before


@pytest.fixture
def interruptible():
    """A shell starts its background commands with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("stop", ["breakpoint()", "import signal; signal.raise_signal(signal.SIGINT)"])
def test_quitting_ends_a_tolerant_job_at_once_and_it_can_be_resumed(tmp_path, typed, capsys, stop):
    job = write_job(tmp_path, STOPPING.format(stop=stop), TOLERANT, sites=3)
    typed("p ctx.round + 41", "q")
    with pytest.raises(KeyboardInterrupt):
        ccwf.simulate(job, workspace=tmp_path / "run", debug=True)
    result = ccwf.JobResult.load(tmp_path / "run")
    assert (result.status, len(result.workflows[0]["rounds"]), result.events) == (Status.ABORTED, 1, [])
    if stop == "breakpoint()":
        printed = capsys.readouterr().out
        assert (printed.count("task.py("), printed.count("(Pdb) 42")) == (1, 1)
        typed("c", "c", "c")
        assert ccwf.simulate(job, workspace=tmp_path / "run", debug=True, resume=True).status == COMPLETED


def test_a_breakpoint_in_a_workflow_stops_there(tmp_path, typed, capsys):
    job = write_job(tmp_path, "", [{"use": "own:Own"}])
    (job / "own.py").write_text(WORKFLOW)
    typed("p self.site", "where", "q")
    with pytest.raises(KeyboardInterrupt):
        ccwf.simulate(job, workspace=tmp_path / "run", debug=True)
    printed = capsys.readouterr().out
    assert (printed.count(f"{job / 'own.py'}("), printed.count("(Pdb) 'site-")) == (2, 1)
    assert "run_until_complete" not in printed  # nor any other frame of the engine


def test_no_time_passes_while_code_holds_the_loop(monkeypatch):
    a_day_later = time.monotonic() + 86400

    async def held():
        async with asyncio.timeout(60):
            await asyncio.to_thread(monkeypatch.setattr, time, "monotonic", lambda: a_day_later)
            for _ in range(3):
                await asyncio.sleep(0)
        return asyncio.get_running_loop().time()

    with asyncio.Runner(loop_factory=DebugLoop) as runner:
        assert runner.run(held()) < 60


def test_an_error_names_its_line_and_a_failing_on_event_aborts_the_job(tmp_path):
    job = write_job(tmp_path, STOPPING.format(stop="1 / 0"), [{"use": "swarm", "num_rounds": 3}])
    result = ccwf.simulate(job, workspace=tmp_path / "run", debug=True)
    assert result.error["message"].endswith(f"division by zero ({place_of('1 / 0', job / 'task.py')})")
    with pytest.raises(KeyError):
        ccwf.simulate(job, workspace=tmp_path / "run", debug=True, on_event=lambda event: {}[0])
    assert ccwf.JobResult.load(tmp_path / "run").error["message"].endswith("on_event raised KeyError")


@pytest.mark.parametrize(("stop", "backend"), [("breakpoint()", "processes"), ("import pdb; pdb.set_trace()", "pool")])
def test_without_debug_a_breakpoint_is_an_error_that_names_it(tmp_path, typed, stop, backend):
    job = write_job(tmp_path, STOPPING.format(stop=stop), [{"use": "swarm", "num_rounds": 2}])
    message = ccwf.simulate(job, workspace=tmp_path / "run", backend=backend).error["message"]
    assert "ccwf simulate --debug" in message
    assert "(task.py:" in message


@pytest.mark.parametrize(
    ("executor", "options", "words"),
    [
        ({"script": "task.py"}, {}, "a script or command needs a process for each site, and debug=True"),
        ({"module": "task"}, {"backend": "ray"}, "Leave out backend='ray'"),
        ({"module": "task"}, {"relay": True}, "debug=True passes models in memory"),
    ],
)
def test_what_cannot_be_debugged_is_refused(tmp_path, executor, options, words):
    job = write_job(tmp_path, "import ccwf.client", executor=executor)
    with pytest.raises(ccwf.ConfigError, match=words):
        ccwf.simulate(job, workspace=tmp_path / "run", debug=True, **options)
    assert not (tmp_path / "run").exists()
