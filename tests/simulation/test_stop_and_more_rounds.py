"""Stopping a simulation's training, and resuming it with more rounds."""

import pytest

import ccwf
from tests.cli import inline
from tests.end_to_end.harness import COMPLETED, files_in, write_job

STOPPING = """
    def train(weights, ctx):
        ctx.log("round", ctx.round)
        if ctx.round == 0 and ctx.site == "site-1":
            ccwf.stop_simulation(ctx.params["workspace"])
        time.sleep(0.01)
        return toy.train(weights, ctx)

    def evaluate(weights, ctx):
        ctx.log(ctx.workflow, toy.fingerprint(weights))
        return toy.evaluate(weights, ctx)
"""


def test_a_stopped_run_goes_on_with_new_rounds_its_own_settings_and_one_history(tmp_path):
    workspace = tmp_path / "run"
    workflows = [{"use": "swarm", "num_rounds": 100_000}, {"use": "cross_site_eval"}]
    job = write_job(tmp_path, STOPPING, workflows, {"workspace": ""})
    common = {"workspace": workspace, "backend": "pool"}
    stopped = ccwf.simulate(job, sites=3, overrides={"workspace": str(workspace)}, **common)
    rounds = len(stopped.workflows[0]["rounds"])
    assert (stopped.status, stopped.models["last"]["round"]) == (COMPLETED, rounds - 1)
    assert "no simulation is running" in inline.ccwf("stop", workspace, code=1).stderr

    before = files_in(workspace / "sites")
    for overrides, words in [
        ({"size": 5}, r"overrides\['size'\] was not given, and is now 5"),
        ({"swarm.num_rounds": rounds}, "has completed, and has no rounds left"),
    ]:
        with pytest.raises(ccwf.ConfigError, match=words):
            ccwf.simulate(job, resume=True, overrides=overrides, **common)
    assert files_in(workspace / "sites") == before

    result = ccwf.simulate(job, resume=True, overrides={"swarm.num_rounds": rounds + 2}, **common)
    swarm, evaluation = result.workflows
    assert (result.job_id, len(result.sites), len(swarm["rounds"])) == (stopped.job_id, 3, rounds + 2)
    assert result.provenance["overrides"] == {"workspace": str(workspace), "swarm.num_rounds": rounds + 2}
    fingerprint = swarm["rounds"][-1]["metrics"]["fingerprint"]
    assert evaluation["evaluations"]["site-1"]["last"]["metrics"]["fingerprint"] == fingerprint
    logged = {entry["value"] for entry in result.logged if entry["name"] == "cross_site_eval"}
    assert logged == {score["metrics"]["fingerprint"] for score in evaluation["evaluations"]["site-1"].values()}
    assert ccwf.JobResult.load(workspace).models == result.models != stopped.models
