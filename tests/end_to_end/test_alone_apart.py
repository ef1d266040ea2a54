"""What only real processes show of `alone`: the variables of modules and scripts, and what `check` refuses."""

import pytest
from safetensors.numpy import load_file

import ccwf
from ccwf.errors import NotAuthorized
from ccwf.job.load import load_job
from ccwf.job.orders import make_order
from ccwf.protocol.policy import SiteRules, check_order
from ccwf.simulation.loopback import SUBMITTER
from ccwf.site.approval.terms import fixed_overrides
from tests.end_to_end.harness import ROOT

TASK = """
import numpy as np
import ccwf

steps = []

def model(ctx):
    return {"w": np.zeros(1)}

def train(weights, ctx):
    steps.append(1)
    with (ctx.workdir / "steps").open("a") as file:
        file.write("x")
    assert len((ctx.workdir / "steps").read_text()) == len(steps)
    return ccwf.Result(weights={"w": weights["w"] + len(steps)}, examples=1)

def evaluate(weights, ctx):
    return ccwf.Result(examples=1, metrics={"w": weights["w"][0]})
"""
SCRIPT = """
import ccwf.client as flare

flare.init()
steps = 0
while flare.is_running():
    w = flare.receive().params["w"]
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"w": float(w[0])}))
    else:
        steps += 1
        flare.send(flare.FLModel(params={"w": w + steps}))
"""
FUNCTIONS = "{module: task}"
SWARM = "{use: swarm, num_rounds: 2}"
ALONE = "{use: alone, num_rounds: 3}"


def job(folder, workflows, executor=FUNCTIONS, more=""):
    folder.mkdir(exist_ok=True)
    (folder / "task.py").write_text(TASK)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "job.yaml").write_text(f"model: task:model\nexecutor: {executor}\nworkflows: [{workflows}]\n{more}")
    return folder


@pytest.mark.parametrize(
    ("backend", "executor"),
    [("processes", FUNCTIONS), ("pool", FUNCTIONS), ("processes", "{script: train.py, tasks: [train, evaluate]}")],
)
def test_no_variable_passes_between_training_together_and_alone(tmp_path, backend, executor):
    folder = job(tmp_path / "job", f"{SWARM}, {ALONE}, {{use: cross_site_eval}}", executor)
    result = ccwf.simulate(folder, workspace=tmp_path / "run", backend=backend)
    assert result.error is None
    for site, row in result.workflows[-1]["evaluations"].items():
        assert (row["last"]["metrics"]["w"], row[f"{site} alone"]["metrics"]["w"]) == (1 + 2, 1 + 2 + 3)
        assert load_file(tmp_path / "run" / "sites" / site / "models" / "alone.safetensors")["w"] == 6


def test_only_workflows_that_can_run_on_one_site_may(tmp_path):
    assert load_job(job(tmp_path, ALONE, more="sites: [pooled]")).sites == ("pooled",)
    with pytest.raises(ccwf.ConfigError, match="needs at least 2 sites"):
        load_job(job(tmp_path, f"{ALONE}, {SWARM}", more="sites: [pooled]"))


@pytest.mark.parametrize("example", ["digits", "heart-disease"])
def test_a_secure_job_refuses_it_and_names_the_override_that_skips_it(example):
    folder = ROOT / "jobs" / example
    with pytest.raises(ccwf.ConfigError, match=r"alone cannot be secure: .* --set alone\.skip=True"):
        load_job(folder, {"job.secure": "true"})
    spec = load_job(folder, {"job.secure": "true", "alone.skip": "true"})
    assert [workflow.name for workflow in spec.workflows] == ["swarm", "cross_site_eval"]


def test_a_job_cannot_skip_its_only_workflow(tmp_path):
    with pytest.raises(ccwf.ConfigError, match="every workflow is skipped"):
        load_job(job(tmp_path, "{use: alone, skip: true}"))


def test_an_approval_of_a_job_that_skips_it_does_not_cover_one_that_runs_it(tmp_path):
    overrides = {"alone.skip": "false", "alone.num_rounds": "2"}
    spec = load_job(job(tmp_path, f"{SWARM}, {{use: alone, skip: true}}"), overrides)
    order = make_order(spec, "0" * 64, overrides, ("a", "b"), SUBMITTER)
    assert fixed_overrides(order) == {"alone.skip": "false"}
    with pytest.raises(NotAuthorized, match=r"lets no override turn 'alone\.skip' off"):
        check_order(SiteRules(code=(order.bundle,)), order, [SUBMITTER])
