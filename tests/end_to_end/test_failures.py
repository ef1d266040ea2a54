import time
from datetime import datetime

import pytest

import ccwf
from tests.end_to_end import toy
from tests.end_to_end.harness import place_of, read_log, started, write_job
from tests.support.processes import under_load

FAILING = """
    def train(weights, ctx):
        if ctx.round == 1 and ctx.site == "site-1":
            signal.pause()  # the job must not wait for a site that is still at work
        if ctx.round == 1:
            subprocess.Popen(["sleep", "600"])
            Path(ctx.params["stamp"]).write_text(repr(time.time()))
            {fault}
        return toy.train(weights, ctx)
"""


def ends_of_workflow(workspace, site):
    entries = [entry for entry in read_log(workspace, site) if entry.get("task") == "end_workflow"]
    return [datetime.fromisoformat(entry["timestamp"]).timestamp() for entry in entries]


def assert_no_models(result):
    assert result.models == {"last": None, "best": None}
    assert list(result.directory.rglob("*.safetensors")) == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ValueError('expected 13 features')", "ValueError: expected 13 features ({place})"),
        ("sys.exit(0)", "sys.exit(0) ({place})"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
    ],
    ids=["raises", "exits", "killed"],
)
def test_a_fault_in_user_code_fails_the_job_at_once_and_leaves_no_process(tmp_path, fault, cause):
    stamp, workspace = tmp_path / "stamp", tmp_path / "run"
    workflow = {"use": "swarm", "num_rounds": 3, "end_workflow_timeout": 60}  # long, so that waiting it out shows
    job = write_job(tmp_path, FAILING.format(fault=fault), [workflow], {"stamp": str(stamp)})
    with started("simulate", job, "-w", workspace) as command:
        command.finish()
        exited = time.time()
        assert command.survivors(within=5) == []

    result = ccwf.JobResult.load(workspace)
    message = result.error["message"]
    assert (result.status, command.returncode) == ("FINISHED:EXECUTION_EXCEPTION", 1)
    assert result.error == {"site": "site-2", "workflow": "swarm", "round": 1, "message": message}
    assert cause.format(place=place_of(fault, job / "task.py")) in message
    assert command.err == f"Job failed in swarm, round 1, at site-2: {message}\n"
    assert "Traceback" not in command.out
    committed = [round["round"] for round in result.workflows[0]["rounds"]]
    assert committed == [0] or ("killed" in message and not committed)  # a kill can come before the checkpoint
    # The job has failed once the other site is told. How soon interpreters exit after that is up to the machine's load.
    (told,) = ends_of_workflow(workspace, "site-1")
    assert 0 < told - float(stamp.read_text()) < under_load(2)
    assert exited - told < 45


def test_a_site_that_cannot_be_configured_fails_the_job_and_the_others_are_told(tmp_path):
    code = """
        if "site-2" in Path(__file__).parts:
            raise RuntimeError("no GPU driver")
    """
    result = ccwf.simulate(write_job(tmp_path, code), sites=3, workspace=tmp_path / "run")
    assert (result.status, result.error["site"]) == ("FINISHED:FAILED_TO_RUN", "site-2")
    assert "RuntimeError: no GPU driver" in result.error["message"]
    for site in ("site-1", "site-3"):
        assert len(ends_of_workflow(result.directory, site)) == 1
        assert not any(entry["event"] == "training" for entry in read_log(result.directory, site))


def test_an_update_with_nan_is_refused_by_site_and_tensor(tmp_path):
    code = """
        def train(weights, ctx):
            result = toy.train(weights, ctx)
            if ctx.site == "site-2":
                result.weights["w"][-1] = np.nan
            return result
    """
    result = ccwf.simulate(write_job(tmp_path, code, params={"size": toy.BIG}), workspace=tmp_path / "run")
    assert (result.status, result.error["site"]) == ("FINISHED:EXECUTION_EXCEPTION", "site-2")
    assert "tensor 'w' holds NaN" in result.error["message"]
    assert result.workflows[0]["rounds"] == []
    assert_no_models(result)
    with pytest.raises(ccwf.Error, match="did not complete"):
        result.model()
