"""`weights.local` in real simulations: each backend, scripts, first models in files, and what a result gives."""

import shutil

import numpy as np
import pytest

import ccwf
from ccwf.report.terminal.summary import summary
from ccwf.storage.receipts import model_path
from ccwf.tensors.model_files import read_model
from tests.end_to_end.harness import Fifo, started
from tests.sandbox import needs
from tests.support import personal
from tests.support.personal import assert_scores_as_recorded
from tests.support.personal_job import TRAINING, personal_job

SITES = ["a", "b"]
WAITING = """
import os, threading, personal
from personal import evaluate

def train(weights, ctx):
    if ctx.round == 3 and os.path.exists(ctx.params["entered"]):
        with open(ctx.params["entered"], "w") as fifo:
            fifo.write(".")
        threading.Event().wait()
    return personal.train(weights, ctx)
"""
SCRIPT = """
import ccwf, ccwf.client as flare, personal
from ccwf.workflow.context import derive_seed

site = flare.get_site_name()
while flare.is_running():
    model = flare.receive()
    round = model.current_round
    ctx = ccwf.Context(site=site, sites=("a", "b"), round=round, seed=derive_seed(0, "swarm", round, site))
    if flare.is_train():
        result = personal.train(model.params, ctx)
        trained = {name: value.copy() for name, value in result.weights.items()}
        flare.send(flare.FLModel(params=list(trained.values()), meta={"NUM_STEPS_CURRENT_ROUND": result.examples}))
    elif flare.is_evaluate():
        flare.send(flare.FLModel(metrics=personal.evaluate(model.params, ctx).metrics))
    else:
        flare.send(flare.FLModel(params=trained))
"""


def simulate(home, job=None, **options):
    return ccwf.simulate(job or personal_job(home), sites=SITES, workspace=home / "run", **options)


def model_of(result):
    return lambda site, which: result.model(which, site=site)


def bytes_of(result):
    models = [result.model(which, site=site) for site in SITES for which in ("last", "best")]
    return [[(name, value.tobytes()) for name, value in model.items()] for model in models]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    result = simulate(tmp_path_factory.mktemp("local"), backend="pool")
    assert (result.error, result.warnings) == (None, [])
    return result


def test_a_result_gives_each_sites_whole_model_and_never_passes_off_a_part_as_one(result):
    assert_scores_as_recorded(result, model_of(result), SITES)
    on_disk = read_model(result.directory / "sites/b/models/best.safetensors")
    assert personal.fingerprint(on_disk) == personal.fingerprint(result.model("best", site="b"))
    assert list(result.model("best", shared_only=True)) == ["first", "last"]
    assert "sites/*/models/best.safetensors" in summary(result)
    with pytest.raises(ccwf.Error, match=r"weights.local keeps 'own.\*' at each site. Pass site='a' .* shared_only"):
        result.model("best")
    with pytest.raises(ccwf.Error, match="is at a, b, and not at 'c'"):
        result.model(site="c")


def test_a_whole_model_that_was_changed_is_not_returned(result, tmp_path):
    copy = shutil.copytree(result.directory, tmp_path / "copy", ignore=shutil.ignore_patterns("*.html"))
    shutil.copy(copy / "sites/a/models/last.safetensors", copy / "sites/b/models/last.safetensors")
    with pytest.raises(ccwf.Error, match="is not this job's last model"):
        ccwf.JobResult.load(copy).model(site="b")


@needs.bubblewrap
def test_processes_in_the_sandbox_give_the_pools_bytes(result, tmp_path):
    (policy := tmp_path / "settings.yaml").write_text("sandbox: true")
    assert bytes_of(simulate(tmp_path, policy=policy)) == bytes_of(result)


def test_a_script_gives_the_same_bytes_and_submits_only_the_shared_tensors(result, tmp_path):
    executor = {"script": "fit.py", "args": "{size}", "tasks": ["train", "evaluate", "submit_model"]}
    job = personal_job(tmp_path, [TRAINING, {"use": "cross_site_eval"}], executor=executor)
    (job / "fit.py").write_text(SCRIPT)
    scripted = simulate(tmp_path, job)
    assert (scripted.error, scripted.warnings) == (None, [])
    assert bytes_of(scripted) == bytes_of(result)
    rows = scripted.workflows[1]["evaluations"]
    assert abs(rows["a"]["b"]["metrics"]["fingerprint"] - rows["b"]["b"]["metrics"]["fingerprint"]) > 1


def test_a_job_that_runs_or_was_killed_has_whole_models_and_resumes_to_the_same_bytes(result, tmp_path):
    with Fifo(tmp_path / "entered") as entered:
        job = personal_job(tmp_path, params={"entered": entered.path}, executor={"module": "waiting"})
        (job / "waiting.py").write_text(WAITING)
        workspace = tmp_path / "run"
        with started("simulate", job, "--sites", ",".join(SITES), "-w", workspace) as command:
            while "round 2 " not in (line := command.stdout.readline()):
                assert line
            entered.wait()
            running = ccwf.JobResult.load(workspace)
            assert (running.status, running.models["last"]["round"]) == ("RUNNING", 2)
            assert_scores_as_recorded(running, model_of(running), SITES)
            assert not list(workspace.glob("sites/*/models"))
    (tmp_path / "entered").unlink()
    killed = ccwf.JobResult.load(workspace)
    assert_scores_as_recorded(
        killed, lambda site, which: read_model(model_path(workspace / "sites" / site, which)), SITES
    )
    assert bytes_of(simulate(tmp_path, job, resume=True, backend="pool")) == bytes_of(result)


def test_a_first_model_under_the_data_gives_each_site_its_own_first_values_and_is_needed_at_all(tmp_path):
    workflow = {"use": "swarm", "num_rounds": 1, "starting_client": "a", "train_clients": ["a"]}
    job = personal_job(tmp_path, [workflow], model="{data}/init.npz")
    data = {site: tmp_path / site for site in SITES}
    for folder in data.values():
        folder.mkdir()
    np.savez(data["a"] / "init.npz", **personal.initial_model(ccwf.Context()))
    error = simulate(tmp_path, job, data=tmp_path / "{site}", backend="pool").error
    assert error["site"] == "b"
    assert "this site has no model file {data}/init.npz. Every site needs one" in error["message"]
    np.savez(data["b"] / "init.npz", first=np.zeros(4), **{"own.scale": np.full(4, 7.0)}, last=np.full(4, -9.0))
    model = simulate(tmp_path, job, data=tmp_path / "{site}", backend="pool").model(site="b")
    assert model["own.scale"].tolist() == [7] * 4
    assert model["last"].min() > 1
