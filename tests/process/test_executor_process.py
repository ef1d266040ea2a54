"""The job's functions run in a process of their own, which shares no GIL, key or socket with the job process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest

import ccwf
from ccwf.process.pipe import ChildPipe, Setup
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, Fifo, read_log, started, write_job

HOLDS_THE_GIL = """
    def train(weights, ctx):
        holding, release, averaged = (os.open(ctx.params[name], os.O_RDWR) for name in ctx.params["fifos"])
        if ctx.site == "site-1" and ctx.round == 0:
            with_the_gil = ctypes.PyDLL(None)
            with_the_gil.write(holding, b"..", 2)
            with_the_gil.read(release, ctypes.create_string_buffer(1), 1)
        elif ctx.round == 0:
            os.read(holding, 1)
        elif ctx.site != "site-1":
            os.write(averaged, b".")
        return toy.train(weights, ctx)
"""
WAITS = """
    def train(weights, ctx):
        (ctx.workdir / "pids").write_text(f"{os.getpid()} {os.getppid()}")
        os.write(os.open(ctx.params["ready"], os.O_WRONLY), b".")
        os.read(os.open(ctx.params["release"], os.O_RDONLY), 1)
        return toy.train(weights, ctx)
"""
ACTS_AS_A_PROGRAM = """
    import atexit, multiprocessing

    signals = []
    signal.signal(signal.SIGUSR1, lambda *_: signals.append(1))

    def double(number):
        return 2 * number

    def train(weights, ctx):
        atexit.register(print, "the exit handler ran")
        signal.raise_signal(signal.SIGUSR1)
        for method in ("fork", "spawn"):  # as a data loader starts its workers
            with multiprocessing.get_context(method).Pool(1) as workers:
                print(method, workers.map(double, [1, 2]))
        if os.fork() == 0:
            return toy.train(weights, ctx)  # which must not count as the site's update
        os.wait()
        os.write(2, f"signals: {len(signals)}\\n".encode())
        return toy.train(weights, ctx)
"""


def test_a_step_that_holds_the_gil_at_the_aggregator_delays_nobodys_averaging(tmp_path):
    workflow = {"use": "swarm", "num_rounds": 3, "aggr_clients": ["site-1"], "starting_client": "site-2"}
    workflow |= {"min_responses_required": 2, "wait_time_after_min_resps_received": 0}
    with Fifo(tmp_path / "a") as holding, Fifo(tmp_path / "b") as release, Fifo(tmp_path / "c") as averaged:
        fifos = {"holding": holding.path, "release": release.path, "averaged": averaged.path}
        job = write_job(tmp_path, HOLDS_THE_GIL, [workflow], fifos | {"fifos": list(fifos), "size": toy.BIG}, sites=3)
        with started("simulate", job, "-w", tmp_path / "run") as command:
            averaged.wait(4)  # both other sites have been given the averages of rounds 0 and 1
            release.notify()
            command.finish()
    result = ccwf.JobResult.load(tmp_path / "run")
    assert result.status == COMPLETED
    for round in result.workflows[0]["rounds"][:2]:
        assert (round["aggregator"], sorted(round["contributors"])) == ("site-1", ["site-2", "site-3"])


def found_in_memory(pid, secrets):
    found = set()
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, access, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            if access.startswith("rw"):
                with suppress(OSError):  # the range is gone by now
                    content = os.pread(memory.fileno(), end - start, start)
                    found |= {secret for secret in secrets if secret in content}
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("start", ["by a fork server", "forked by its job process", "anew"])
def test_the_executors_process_holds_no_key_and_no_network_socket(tmp_path, monkeypatch, start):
    credentials, send = {}, ChildPipe.send

    def note_keys(pipe, message):
        if isinstance(message, Setup):
            credentials[message.credential.site] = message.credential
        send(pipe, message)

    monkeypatch.setattr(ChildPipe, "send", note_keys)
    if start != "by a fork server":  # as in a deployment
        monkeypatch.setattr("ccwf.simulation.simulate.open_fork_server", lambda *_: nullcontext())
    if start == "anew":  # as on macOS
        monkeypatch.setattr("ccwf.process.launch.CAN_FORK", False)
    with Fifo(tmp_path / "ready") as ready, Fifo(tmp_path / "release") as release, ThreadPoolExecutor() as thread:
        job = write_job(tmp_path, WAITS, params={"ready": ready.path, "release": release.path})
        running = thread.submit(ccwf.simulate, job, workspace=tmp_path / "run")
        try:
            ready.wait(2)
            pids = (tmp_path / "run/sites/site-1/work/pids").read_text().split()
            executor, job_process = (psutil.Process(int(pid)) for pid in pids)
            assert (executor.cmdline() == job_process.cmdline()) == (start != "anew")
            credential = credentials["site-1"]
            keys = {credential.seed, credential.curve.secret}
            assert found_in_memory(job_process.pid, keys) == keys
            assert found_in_memory(executor.pid, keys) == set()
            assert job_process.net_connections("inet")
            assert executor.net_connections("inet") == []
            opened = [str(path.readlink()) for path in Path(f"/proc/{executor.pid}/fd").iterdir()]
            assert sum(target.startswith("socket:") for target in opened) == 1  # the one to its job process
        finally:
            release.notify()
            release.notify()
        assert running.result().status == COMPLETED


def test_functions_may_do_what_a_program_does(tmp_path):
    result = ccwf.simulate(write_job(tmp_path, ACTS_AS_A_PROGRAM), workspace=tmp_path / "run")
    assert (result.status, result.warnings) == (COMPLETED, [])
    printed = [entry["event"] for entry in read_log(result.directory, "site-2") if entry.get("source") == "output"]
    assert printed == ["fork [2, 4]", "spawn [2, 4]", "signals: 1", "the exit handler ran"]


@pytest.mark.parametrize(
    ("fault", "cause", "printed"),
    [
        ("ctypes.string_at(0)", "was killed by SIGSEGV", "in train"),
        ("print('giving up'); os._exit(3)", "exited with code 3", "giving up"),
    ],
    ids=["crash", "exit"],
)
def test_its_death_fails_the_job_even_if_a_fork_still_holds_its_socket(tmp_path, fault, cause, printed):
    code = f"""
        def train(weights, ctx):
            if ctx.site == "site-2":
                if os.fork() == 0:
                    signal.pause()
                {fault}
            return toy.train(weights, ctx)
    """
    result = ccwf.simulate(write_job(tmp_path, code), workspace=tmp_path / "run")
    assert (result.error["site"], result.error["round"]) == ("site-2", 0)
    assert f"the executor's process {cause}" in result.error["message"]
    assert any(printed in entry["event"] for entry in read_log(result.directory, "site-2"))


@pytest.mark.parametrize("backend", ["processes", "pool"])
def test_an_answer_that_cannot_be_read_is_not_taken_for_an_exit(tmp_path, backend):
    code = """
        def train(weights, ctx):
            ccwf.execution.server.encode_with_models = lambda message, **_: Encoded([frame(b"\\xc1")], [])
            return toy.train(weights, ctx)

        import ccwf.execution.server
        from ccwf.execution.model_stream import Encoded
        from ccwf.wire.framing import frame
    """
    result = ccwf.simulate(write_job(tmp_path, code), workspace=tmp_path / "run", backend=backend)
    assert "what cannot be read (malformed message" in result.error["message"]


def test_a_workflows_module_has_variables_of_its_own_and_ends_as_in_any_program(tmp_path):
    workflow = """
import ccwf

seen = []

class Client(ccwf.ClientSideController):
    async def run(self):
        global notes
        seen.append("workflow")
        score = await self.evaluate(await self.starting_model(), 0)
        notes = open("../work/notes", "w")  # which is never closed
        print(seen, score.metrics, file=notes)

class Flow(ccwf.ServerSideController):
    client = Client

    def needs(self):
        return {"model", "evaluate"}
"""
    code = """
        import flow

        def evaluate(weights, ctx):
            flow.seen.append("function")
            return ccwf.Result(examples=1, metrics={"seen": len(flow.seen)})
    """
    job = write_job(tmp_path, code, [{"use": "flow:Flow"}])
    (job / "flow.py").write_text(workflow)
    result = ccwf.simulate(job, workspace=tmp_path / "run")
    assert (result.directory / "sites/site-1/work/notes").read_text() == "['workflow'] {'seen': 1.0}\n"
