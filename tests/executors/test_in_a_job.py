from importlib.util import find_spec

import pytest

import ccwf
from tests.end_to_end.harness import COMPLETED, ROOT, read_log, run, write_job
from tests.end_to_end.test_examples import pooled_accuracy, scores_of_last

MODEL = """
    def initial_model(ctx):
        return {"w": np.zeros(1)}
"""
SCRIPT = """\
import os, sys
import nvflare.client as flare

while flare.is_running():
    w = flare.receive().params["w"]
    metrics = {"nearness": -abs(w[0] - 4)}
    w += 4 / int(sys.argv[1])
    flare.send(flare.FLModel(params={"w": w}, metrics=metrics))
    w[:] = -1
print("after the loop", flush=True)
os._exit(0)
"""
both = pytest.mark.parametrize(
    "executor", [{"script": "train.py", "args": "{parts}"}, {"command": "python train.py {parts}"}], ids=min
)


def simulate(tmp_path, executor, parts):
    workflow = {"use": "swarm", "num_rounds": 4, "key_metric": "nearness"}
    job = write_job(tmp_path, MODEL, [workflow], {"parts": 1}, executor=executor)
    (job / "train.py").write_text(SCRIPT)
    return ccwf.simulate(job, workspace=tmp_path / "run", overrides={"parts": parts})


@both
def test_a_script_trains_with_overrides_and_its_metrics_pick_the_best(tmp_path, executor):
    result = simulate(tmp_path, executor, 2)
    assert (result.status, result.error) == (COMPLETED, None)
    assert (result.model("last")["w"][0], result.model("best")["w"][0]) == (8, 4)
    assert "after the loop" in [line["event"] for line in read_log(tmp_path / "run", "site-2")]


POOLING = """\
import ccwf
import ccwf.client as flare

number = int(flare.get_site_name()[-1])
while flare.is_running():
    model = flare.receive()
    flare.log("cases", ccwf.Sum(2), step=7 * number)
    metrics = {"auc": ccwf.AUC([0, 1], [number, number + 0.5]), "dice": [ccwf.Mean(number, 3 * number - 2)]}
    flare.send(flare.FLModel(params={"w": model.params["w"] + 1}, metrics=metrics))
"""


def test_a_commands_metrics_pool_and_its_steps_are_kept(tmp_path):
    workflow = {"use": "swarm", "num_rounds": 2, "key_metric": "auc"}
    job = write_job(tmp_path, MODEL, [workflow], executor={"command": "python train.py"})
    (job / "train.py").write_text(POOLING)
    result = ccwf.simulate(job, workspace=tmp_path / "run")
    assert result.workflows[0]["rounds"][0]["metrics"] == {"auc": 0.75, "dice/0": 1.8}
    logged = {(row["site"], row["value"], row["step"]) for row in result.metrics() if row["kind"] == "logged"}
    assert logged == {("site-1", 2, 7), ("site-2", 2, 14)}


@both
def test_its_exception_reaches_the_submitter(tmp_path, executor):
    result = simulate(tmp_path, executor, 0)
    assert result.status == "FINISHED:EXECUTION_EXCEPTION"
    assert result.error["message"] == "ZeroDivisionError: division by zero (train.py:7)"


CRASHING = """\
import os, signal, sys
from pathlib import Path
import ccwf.client as flare

crashed = Path(sys.argv[1], "crashed")
step = 1
while flare.is_running():
    model = flare.receive()
    if (flare.get_site_name(), model.current_round) == ("site-2", 3) and not crashed.exists():
        crashed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    weight = {"site-1": 0.25, "site-2": 0.75}[flare.get_site_name()]
    flare.send(flare.FLModel(params={"w": model.params["w"] + weight}, meta={"NUM_STEPS_CURRENT_ROUND": weight}))
flare.log("final", 1)
"""


def simulate_crashing(tmp_path, workflow, **options):
    if not (job := tmp_path / "job").exists():
        executor = {"script": "train.py", "args": "{workdir}"}
        write_job(tmp_path, MODEL, [{"use": "swarm"} | workflow], executor=executor)
        (job / "train.py").write_text(CRASHING)
    return ccwf.simulate(job, workspace=tmp_path / "run", **options)


@pytest.mark.parametrize("stateless", [False, True])
def test_a_resume_warns_of_a_script_that_starts_again_unless_the_job_is_stateless(tmp_path, stateless):
    overrides = {"job.stateless": stateless}
    assert "SIGKILL" in simulate_crashing(tmp_path, {"num_rounds": 4}, overrides=overrides).error["message"]
    result = simulate_crashing(tmp_path, {}, overrides=overrides, resume=True)
    assert result.status == COMPLETED
    warned = {warning["site"] for warning in result.warnings if "train.py has to start again" in warning["message"]}
    assert warned == (set() if stateless else {"site-1", "site-2"})


def test_fractional_steps_weigh_exactly_and_a_value_logged_after_the_loop_is_kept(tmp_path):
    result = simulate_crashing(tmp_path, {"num_rounds": 1})
    assert result.model()["w"][0] == 0.25 * 0.25 + 0.75 * 0.75
    assert sorted((entry["site"], entry["round"]) for entry in result.logged) == [("site-1", 0), ("site-2", 0)]
    assert result.warnings == []


@pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
def test_the_cnn_example_reaches_96_percent(tmp_path):
    run(
        "simulate", ROOT / "jobs" / "pytorch-cnn", "--set", "job.sites=2", "--set", "swarm.num_rounds=4", "-w", tmp_path
    )
    scores = scores_of_last(tmp_path, has_alone=False)
    assert len(scores) == 2
    assert pooled_accuracy(scores) >= 0.96
