"""The models of simulations that are running, have failed or were killed."""

import hashlib
import json

import pytest

import ccwf
from tests.deployment.hands import Held
from tests.end_to_end.harness import started
from tests.support.failing import FIRST_IS_BEST, assert_is_model_of_round, failing_job

SITES = ["north", "south"]


@pytest.mark.parametrize(("backend", "use"), [("processes", "swarm"), ("pool", "fedavg")])
def test_a_failed_run_has_its_latest_models_at_its_result_sites(tmp_path, backend, use):
    job = failing_job(tmp_path, {"use": use, "num_rounds": 4, "result_clients": ["south"], **FIRST_IS_BEST})
    result = ccwf.simulate(job, sites=SITES, workspace=tmp_path / "run", backend=backend)
    assert_is_model_of_round(result.model("last"), 1, SITES)
    assert_is_model_of_round(result.model("best"), 0, SITES)
    [path] = (tmp_path / "run").glob("sites/*/models/last.safetensors")
    expected = {"sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "sites": ["south"], "round": 1}
    assert json.loads((tmp_path / "run/result.json").read_text())["models"]["last"] == expected


def test_a_workflow_that_fails_loses_no_model_of_the_one_before(tmp_path):
    first = {"use": "swarm", "num_rounds": 2, **FIRST_IS_BEST}
    job = failing_job(tmp_path, first, {"use": "fedavg", "start_round": 2, "num_rounds": 4}, fails_in=3)
    result = ccwf.simulate(job, sites=SITES, workspace=tmp_path / "run", backend="pool")
    assert_is_model_of_round(result.model("last"), 2, SITES)
    assert_is_model_of_round(result.model("best"), 0, SITES)
    assert (tmp_path / "run/sites/south/models/last.before-workflow-2.safetensors").exists()


@pytest.mark.parametrize("backend", ["processes", "pool"])
def test_a_run_gives_its_latest_model_while_it_runs_and_after_it_was_killed(tmp_path, backend):
    workspace = tmp_path / "run"
    with Held(tmp_path / "held", rounds=4, held_round=2) as held:
        with started("simulate", held.folder, "-w", workspace, "--backend", backend) as command:
            next(line for line in command.stdout if "round 1" in line)
            running = ccwf.JobResult.load(workspace)
            assert (running.status, running.models["last"]["round"]) == ("RUNNING", 1)
            assert_is_model_of_round(running.model(), 1, SITES)
            assert not (workspace / "result.json").exists()
            command.kill()
            command.wait()
        killed = ccwf.JobResult.load(workspace)
        assert (killed.status, killed.error["message"]) == ("FINISHED:ABNORMAL", "the simulation was killed")
        assert_is_model_of_round(killed.model(), 1, SITES)
        held.release()
        resumed = ccwf.simulate(held.folder, workspace=workspace, backend=backend, resume=True)
    assert_is_model_of_round(resumed.model(), 3, SITES)


def test_a_result_that_is_missing_or_damaged_is_rebuilt_from_the_store(tmp_path):
    job = failing_job(tmp_path, {"use": "swarm", "num_rounds": 2, **FIRST_IS_BEST})
    path = ccwf.simulate(job, sites=SITES, workspace=tmp_path / "run", backend="pool").directory / "result.json"
    whole = path.read_bytes()
    path.unlink()
    assert_is_model_of_round(ccwf.JobResult.load(path.parent).model("best"), 0, SITES)
    assert path.read_bytes() == whole
    path.write_bytes(whole[:500])
    assert_is_model_of_round(ccwf.JobResult.load(path.parent).model("last"), 1, SITES)
    assert path.read_bytes() == whole
    assert path.with_name("result.damaged.json").read_bytes() == whole[:500]
    path.write_text(json.dumps(json.loads(whole) | {"format": 99}))
    with pytest.raises(ccwf.Error, match="format 99"):
        ccwf.JobResult.load(path.parent)
    path.unlink()
    store = path.with_name("server") / "jobs.db"
    store.write_bytes(store.read_bytes()[:4096].ljust(store.stat().st_size, b"\xff"))
    with pytest.raises(ccwf.Error, match=r"cannot be rebuilt.*malformed"):
        ccwf.JobResult.load(path.parent)
