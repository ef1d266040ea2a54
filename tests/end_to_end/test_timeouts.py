"""Slow code against the real clock. The timeouts have floors of seconds, so the two jobs wait side by side."""

import pytest

import ccwf
from tests.end_to_end.harness import COMPLETED, started, write_job
from tests.support.processes import under_load

SLOW = """
    def initial_model(ctx):
        began = time.monotonic()
        ctypes.PyDLL(None).sleep(4)  # PyDLL keeps the GIL
        ctx.log("building", time.monotonic() - began)
        return toy.initial_model(ctx)

    def train(weights, ctx):
        if ctx.site == "site-2":
            began = time.monotonic()
            ctypes.PyDLL(None).sleep(11)
            ctx.log("training", time.monotonic() - began)
        return toy.train(weights, ctx)
"""
HANGING = """
    def train(weights, ctx):
        if ctx.site != "site-1":
            Path("hung").touch()
            signal.pause()
        return toy.train(weights, ctx)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    slow, hanging = tmp_path_factory.mktemp("slow"), tmp_path_factory.mktemp("hanging")
    write_job(slow, SLOW, [{"use": "swarm", "max_status_report_interval": 10, "start_task_timeout": 3.9}])
    write_job(hanging, HANGING, [{"use": "swarm", "progress_timeout": 5}], sites=3)
    with (
        started("simulate", "job", "-w", "run", cwd=slow) as first,
        started("simulate", "job", "-w", "run", cwd=hanging) as second,
    ):
        second.finish()
        first.finish()
        yield {"slow": (first, slow / "run"), "hanging": (second, hanging / "run")}


def completed_after(run, what):
    command, workspace = run
    result = ccwf.JobResult.load(workspace)
    assert (result.status, result.error, result.events, command.returncode) == (COMPLETED, None, [], 0)
    return next(entry["value"] for entry in result.logged if entry["name"] == what)


def test_a_step_that_holds_the_gil_beyond_the_report_interval_is_no_death(runs):
    assert completed_after(runs["slow"], "training") > 10


def test_building_the_model_may_outlast_start_task_timeout(runs):
    assert completed_after(runs["slow"], "building") > 3.9


def test_code_that_hangs_fails_the_job_and_its_sites_are_named(runs):
    command, workspace = runs["hanging"]
    result = ccwf.JobResult.load(workspace)
    assert (result.status, result.error["round"], command.returncode) == ("FINISHED:ABNORMAL", 0, 1)
    assert "progress_timeout (5 s); waited for site-2 (training), site-3 (training)" in result.error["message"]
    assert "site-1" not in result.error["message"]
    hung = min(path.stat().st_mtime for path in workspace.rglob("hung"))
    assert 4 < (workspace / "result.json").stat().st_mtime - hung < under_load(15)
    assert command.survivors(within=5) == []
