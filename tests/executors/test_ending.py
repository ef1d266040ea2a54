"""What a script does after `send`, and after its loop."""

import pytest

from ccwf.controllers import Swarm
from ccwf.executors import FunctionExecutor
from tests.executors.conftest import only_command, only_script
from tests.executors.job_process import JobProcess
from tests.support.federation import run_job

LOOP = "while flare.is_running():\n    flare.send(flare.FLModel(params={'w': flare.receive().params['w'] + 1}))\n"


@only_script
def test_a_value_logged_after_send_belongs_to_the_round_just_answered(site):
    code = """
        host = flare.init()._link
        while flare.is_running():
            flare.log("before", 0)
            model = flare.receive()
            flare.send(flare.FLModel(params={"w": model.params["w"] + 1}))
            with host._changed:  # so slow that the next task is due
                host._changed.wait_for(lambda: host._task or host._over)
            flare.log("after", model.current_round)
        flare.log("end", 5)
    """
    process = JobProcess(site, code)
    process.train(0)
    process.train(1)
    process.finish()
    assert process.logged == [("before", 0, 0), ("after", 0, 0), ("before", 1, 0), ("after", 1, 1), ("end", 1, 5)]


def test_an_exception_after_the_loop_is_a_warning_that_quotes_no_data(site):
    process = JobProcess(site, LOOP + "float('Jane Doe')")
    process.train(0)
    process.finish()
    [warning] = process.warnings
    assert warning.endswith(
        "train.py failed after its last task, so it may have left work undone: ValueError (train.py:4)"
    )


def test_a_script_that_outlasts_its_time_is_stopped_with_a_warning(site):
    process = JobProcess(site, LOOP + "import threading\nthreading.Event().wait()", shutdown_timeout=0.05)
    process.train(0)
    process.finish()
    [warning] = process.warnings
    assert "train.py was still running 0.05 s after its last task, and was stopped" in warning


@only_command
def test_a_command_that_does_not_end_after_its_one_task_makes_way_for_the_next(site):
    process = JobProcess(site, LOOP + "import signal\nsignal.pause()", launch_once=False, shutdown_timeout=0.05)
    assert [process.train(round) for round in range(2)] == [{"w": 1}, {"w": 1}]
    [warning] = process.warnings
    assert "still running 0.05 s after its task" in warning


@only_command
def test_processes_that_a_command_leaves_behind_are_stopped_with_a_warning(site):
    process = JobProcess(site, "import subprocess\nsubprocess.Popen(['sleep', '600'])\n" + LOOP)
    process.train(0)
    process.finish()
    [warning] = process.warnings
    assert "ended before some processes that it had started" in warning


@only_script
def test_a_thread_that_a_script_leaves_running_is_stopped_with_a_warning(site, monkeypatch):
    monkeypatch.setattr("ccwf.execution.scripts.thread_host.THREAD_PATIENCE", 0.01)
    code = "import threading\nthreading.Thread(target=lambda: threading.Event().wait()).start()\n"
    process = JobProcess(site, code + LOOP)
    process.train(0)
    process.finish()
    [warning] = process.warnings
    assert "ended before some threads that it had started" in warning


@pytest.fixture
def with_an_end(monkeypatch):
    """The functions of a job on the fake clock stand in for a script, which logs a value after its loop."""
    monkeypatch.setattr(FunctionExecutor, "_runs_scripts", True)
    monkeypatch.setattr(FunctionExecutor, "_finish", lambda self, ctx: ctx.log("end", 1))


def test_each_site_finishes_after_its_own_last_workflow_however_long_that_takes(with_an_end):
    async def story(federation):
        await federation.until(lambda: federation.ledger.workflow == 1 and federation.ledger.final)
        federation.task_seconds["a"] = 100

    outcome = run_job(Swarm(), Swarm(participating_clients=["a", "b"], progress_timeout=5), story=story)
    assert outcome.error is None
    ends = sorted((entry["site"], entry["workflow"]) for entry in outcome.logged)
    assert ends == [("a", "swarm1"), ("b", "swarm1"), ("c", "swarm")]


def test_a_stragglers_task_does_not_hold_up_the_end_and_is_not_stopped_without_a_word(with_an_end):
    swarm = Swarm(min_responses_required=2, wait_time_after_min_resps_received=1)
    outcome = run_job(swarm, task_seconds={"c": 50_000})
    assert outcome.error is None
    assert sorted(entry["site"] for entry in outcome.logged) == ["a", "b"]
    assert [warning["site"] for warning in outcome.warnings if "was stopped in a task" in warning["message"]] == ["c"]
