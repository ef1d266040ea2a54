"""TensorBoard's and MLflow's own readers find a job's values at their steps, once each."""

import json
import math
import os
import socket

import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import ccwf
from ccwf.cli import main
from tests.end_to_end.harness import COMPLETED, write_job
from tests.integrations.nvflare.conftest import Copy

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

TASK = """
import ccwf, toy
from pathlib import Path

def train(weights, ctx):
    broken = Path(ctx.params["broken"]).exists() and (ctx.site, ctx.round) == ("site-2", 1)
    for batch in range(2):
        ctx.log("loss", -1 if broken else 10 * ctx.round + batch, step=100 * ctx.round + batch)
    if broken:
        raise ValueError("the first attempt")
    for number, name in enumerate(ctx.params["odd"] if ctx.round == 0 else []):
        ctx.log(name, number)
    return toy.train(weights, ctx)

def evaluate(weights, ctx):
    return ccwf.Result(examples=1, metrics={"m": ctx.round + ctx.sites.index(ctx.site), "none": float("nan")})
"""
ODD = ["../../up", "a//b", "<b>é 'x'\\n", "acc@1", "acc#1", "x" * 200, ""]
LOSS = [(0, 0), (1, 1), (100, 10), (101, 11), (200, 20), (201, 21)]
SCRIPT = """
import nvflare.client as flare
from nvflare.client.tracking import MLflowWriter, SummaryWriter

flare.init()
while flare.is_running():
    model = flare.receive()
    if flare.is_train():
        SummaryWriter().add_scalar("a", model.current_round, global_step=7 + 10 * model.current_round)
        MLflowWriter().log_metrics({"b": model.current_round}, step=3 + 100 * model.current_round)
    flare.send(flare.FLModel(params=model.params, metrics={"m": 1}))
"""


def in_tensorboard(directory):
    reader = EventMultiplexer(size_guidance={"scalars": 0}).AddRunsFromDirectory(str(directory)).Reload()
    return {
        name.partition("/")[2] or None: {
            tag: [(event.step, event.value) for event in reader.Scalars(name, tag)] for tag in tags["scalars"]
        }
        for name, tags in reader.Runs().items()
    }


def in_mlflow(uri):
    from mlflow.tracking import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("toy").experiment_id])
    (parent,) = [each for each in runs if "ccwf_site" not in each.data.tags]
    assert [each.data.tags["mlflow.parentRunId"] for each in runs if each is not parent] == [parent.info.run_id] * 2
    values = {
        each.data.tags.get("ccwf_site"): {
            key: sorted((metric.step, metric.value) for metric in client.get_metric_history(each.info.run_id, key))
            for key in each.data.metrics
        }
        for each in runs
    }
    return values, parent


def run(*arguments):
    """A command in this process, which has imported MLflow already."""
    answer = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (answer.exit_code, "warning" in answer.stderr) == (0, False), answer.output


def check(found):
    assert found.keys() == {None, "site-1", "site-2"}
    assert found[None]["swarm/score/m"] == [(0, 0.5), (1, 1.5), (2, 2.5)]
    for index, site in enumerate(["site-1", "site-2"]):
        assert found[site]["swarm/logged/loss"] == LOSS
        assert found[site]["swarm/score/m"] == [(round, round + index) for round in range(3)]
        assert [math.isnan(value) for _, value in found[site]["swarm/score/none"]] == [True] * 3
        odd = [values for name, values in found[site].items() if "/logged/" in name and not name.endswith("/loss")]
        assert sorted(odd) == [[(0, number)] for number in range(len(ODD))]


def test_each_value_is_there_once_after_a_failure_a_resume_and_two_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    broken = tmp_path / "broken"
    broken.touch()
    job = write_job(tmp_path, TASK, [{"use": "swarm", "num_rounds": 2}], {"broken": str(broken), "odd": ODD})
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    places = {"tensorboard": "run/tb", "mlflow": uri}
    assert ccwf.simulate(job, workspace="run", **places).error
    values, parent = in_mlflow(uri)
    assert parent.info.status == "FAILED"
    assert (100, -1) in values["site-2"]["swarm/logged/loss"]
    assert (100, -1) in in_tensorboard("run/tb")["site-2"]["swarm/logged/loss"]

    broken.unlink()
    flags = ["--tensorboard", "run/tb", "--mlflow", "sqlite:///mlflow.db"]
    run("simulate", job, "-w", "run", "--resume", "--set", "swarm.num_rounds=3", *flags)
    files = sorted((tmp_path / "run/tb").rglob("*"))
    for again in (lambda: None, lambda: run("report", "run", *flags)):
        again()
        values, parent = in_mlflow(uri)
        check(values)
        check(in_tensorboard("run/tb"))
    assert sorted((tmp_path / "run/tb").rglob("*")) == files
    assert (parent.info.status, parent.data.params["swarm.num_rounds"]) == ("FINISHED", "2")
    assert parent.data.tags["ccwf_changed.swarm.num_rounds"] == "3"

    result = ccwf.JobResult.load("run")
    assert result.status == COMPLETED
    for _ in range(2):
        ccwf.track(result, tensorboard="later")
    check(in_tensorboard("later"))

    (cut,) = (tmp_path / "later").glob("*/site-1/*")  # as by a writer that was killed
    cut.write_bytes(cut.read_bytes()[:-70])
    ccwf.track(result, tensorboard="later")
    check(in_tensorboard("later"))

    (tmp_path / "edited").mkdir()
    document = json.loads((tmp_path / "run/result.json").read_text().replace('"site-1"', '"../.."'))
    (tmp_path / "edited/result.json").write_text(json.dumps(document | {"name": "../a/b"}))
    ccwf.track(ccwf.JobResult.load("edited"), tensorboard="odd")
    assert in_tensorboard("odd").keys() == {None, "%2E.%2F..", "site-2"}


def test_nvflares_receivers_write_to_the_workspace_and_not_where_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Copy("toy-2.9", tmp_path)
    (job.path / "app/custom").mkdir()
    (job.path / "app/custom/train.py").write_text(SCRIPT)
    trainer = '"InProcessClientAPIExecutor", "args": {"task_script_path": "train.py"}'
    job.change("config_fed_client.json", '"NPTrainer", "args": {"delta": "{delta}"}', trainer)
    receivers = [
        {"id": "tb", "name": "TBAnalyticsReceiver", "args": {"tb_folder": str(tmp_path / "elsewhere")}},
        {"id": "ml", "name": "MLflowReceiver", "args": {"tracking_uri": f"sqlite:///{tmp_path}/elsewhere.db"}},
    ]
    job.change("config_fed_server.json", '"components": []', f'"components": {json.dumps(receivers)}')
    run("simulate", job.path, "-w", "run")
    for found in (in_tensorboard("run/tb_events"), in_mlflow(f"sqlite:///{tmp_path}/run/mlflow.db")[0]):
        assert found["site-2"]["swarm/logged/a"] == [(7, 0), (17, 1)]
        assert found["site-2"]["swarm/logged/b"] == [(3, 0), (103, 1)]
    assert {path.name for path in tmp_path.iterdir()} == {"toy-2.9", "run"}


def test_a_place_that_is_of_no_use_is_refused_before_the_job_starts(tmp_path):
    job = write_job(tmp_path)
    with socket.socket() as closed:  # bound, and so nobody else's, but not listening
        closed.bind(("127.0.0.1", 0))
        for options, words in [
            ({"mlflow": f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}"}, "Connection refused"),
            ({"mlflow": "nonsense://me:secret@x"}, "cannot use MLflow at nonsense://x"),
            ({"mlflow": "mlruns"}, "takes a URI"),
            ({"mlflow": f"sqlite:///{tmp_path}/missing/x.db"}, "cannot write the database"),
            ({"tensorboard": job / "job.yaml/tb"}, "is not a folder"),
            ({"tensorboard": ""}, "takes a folder"),
        ]:
            with pytest.raises(ccwf.ConfigError, match=words) as caught:
                ccwf.simulate(job, workspace=tmp_path / "run", **options)
            assert "secret" not in str(caught.value)
    assert not (tmp_path / "run").exists()
