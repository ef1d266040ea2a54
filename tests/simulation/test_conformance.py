"""The same job behaves alike on every backend."""

import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import ccwf
from tests.end_to_end.harness import CCWF, read_log, run, write_job
from tests.simulation import conformance
from tests.support.offline import offline

PLUGIN = """
from importlib import import_module
import ccwf

class Noting(ccwf.Executor):
    noting: str

    def load(self, ctx):
        self._notes = ctx.params["notes"], ctx.site
        self.note("load")
        self._train = import_module(self.noting).train
        return {"train"}

    def execute(self, task, weights, ctx):
        return self._train(weights, ctx)

    def close(self):
        self.note("close")

    def note(self, what):
        with open(self._notes[0], "a") as file:
            print(what, self._notes[1], file=file)
"""
SITES = ["site-1", "site-2", "site-3"]


def install_plugin(directory):
    (directory / "noting-1.dist-info").mkdir(parents=True)
    (directory / "noting-1.dist-info/entry_points.txt").write_text("[ccwf.executors]\nnoting = noting:Noting\n")
    (directory / "noting.py").write_text(PLUGIN)
    return os.environ | {"PYTHONPATH": str(directory)}


@pytest.mark.parametrize(("backend", "plugin"), [("processes", True), ("pool", True), ("pool", False), ("ray", True)])
def test_a_backend_keeps_the_promises_of_all(tmp_path, backend, plugin):
    count = len(conformance.CHECKS)
    workflows = [{"use": "conformance:Conformance", "num_rounds": count}]
    executor = {"noting" if plugin else "module": "task"}
    notes = tmp_path / "notes"
    job = write_job(tmp_path, "", workflows, {"notes": str(notes)}, executor=executor, model="toy:initial_model")
    shutil.copy(conformance.__file__, job)
    shutil.copy(Path(__file__).with_name("conformance_task.py"), job / "task.py")
    workspace = tmp_path / "run"
    command = [CCWF, "simulate", job, "-n", len(SITES), "-w", workspace, "--backend", backend]
    with offline() if backend == "ray" else nullcontext([]) as words:
        program, *arguments = [*words, *command]
        run(*arguments, program=program, env=install_plugin(tmp_path / "plugin"))

    result = ccwf.JobResult.load(workspace)
    assert (len(result.workflows[0]["rounds"]), result.warnings) == (count, [])
    printed = [line["event"].strip() for line in read_log(workspace, "site-1") if line.get("source") == "output"]
    assert printed == list(map(str, range(1500)))
    assert [(workspace / "sites" / site / "code/here.txt").read_text() for site in SITES] == ["0", "1", "2"]
    if plugin:
        assert sorted(notes.read_text().splitlines()) == [f"{what} {s}" for what in ("close", "load") for s in SITES]


SHARING = """
    toy.SEEN = []
    toy.OPAQUE = (number for number in ())

    class Client(ccwf.ClientSideController):
        async def answer(self, task, content):
            toy.SEEN.append(self.site)

    class Sharing(ccwf.ServerSideController):
        client = Client
        aggregates_on_server = True

        async def sub_flow(self, grid):
            await grid.send_and_receive([ccwf.Message(site, "see") for site in grid.sites])
            await grid.commit(0, None, final=True)
"""


def test_a_workflow_whose_sites_would_share_a_variable_on_the_pool_commits_nothing(tmp_path):
    job = write_job(tmp_path, SHARING, [{"use": "task:Sharing"}])
    result = ccwf.simulate(job, workspace=tmp_path / "run", backend="pool")
    assert "changed toy.SEEN, which all sites share" in result.error["message"]
    assert not result.workflows[0].get("rounds")
