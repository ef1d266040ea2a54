"""NVFlare's server-controlled cycles, evaluations and FedOpt, and the components of trackers."""

import json

import numpy as np
import pytest

import ccwf
from ccwf.controllers.strategies import make_strategy
from tests.integrations.nvflare.test_answers import GATHER, SCRIPT, SWARM, Written, but, of, torch_persistor

INITIAL = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
CYCLE = of("CyclicController", num_rounds=1, order=["site-2", "site-1"])
LOCATED = of("CrossSiteModelEval", model_locator_id="locator")
NUMPY = {"persistor": of("NPModelPersistor"), "locator": of("NPModelLocator")}
TORCH = {"persistor": torch_persistor(), "locator": of("PTFileModelLocator", pt_persistor_id="persistor")}
SHARED_MODEL = {"model": {"path": "net.Net"}, "persistor": of("PTFileModelPersistor", model="model")}
FULL = of("ClientAPIExecutor", **SCRIPT | {"params_transfer_type": "FULL"})


@pytest.fixture
def job(tmp_path):
    return Written(tmp_path / "job")


def give_tasks(job, app="app", **executors):
    entries = [{"tasks": [task], "executor": executor} for task, executor in executors.items()]
    job.add(f"{app}/config/config_fed_client.json", {"executors": entries})
    return job


def evaluation(job):
    return job.load().workflows[-1].controller


def generator(**arguments):
    return {"shareable_generator": of("PTFedOptModelShareableGenerator", **arguments)}


def scores(result):
    return json.loads((result.directory / "cross_site_val" / "cross_val_results.json").read_text())


def test_a_cycle_and_its_evaluation_run_in_the_listed_order_and_under_nvflares_names(job, tmp_path):
    job.write(of("InitializeGlobalWeights"), CYCLE, LOCATED, trainer=FULL, **NUMPY)
    code = """import nvflare.client as flare
while flare.is_running():
    weights = flare.receive().params["numpy_key"]
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"first": float(weights[0, 0])}))
    else:
        flare.send(flare.FLModel(params={"numpy_key": weights * 10 + int(flare.get_site_name()[-1])}))
"""
    job.add("app/custom/train.py", code)
    result = ccwf.simulate(job.path, workspace=tmp_path / "run")
    np.testing.assert_array_equal(np.load(result.directory / "sites/site-1/models/server.npy"), INITIAL * 100 + 21)
    row = {"site-2": {"first": 12}, "site-1": {"first": 121}, "SRV_server": {"first": 121}}
    assert scores(result) == {"site-1": row, "site-2": row}


def test_an_optimizer_steps_the_average_and_npvalidator_scores_the_result(job, tmp_path):
    optimizer = {"path": "torch.optim.SGD", "args": {"lr": 2, "momentum": 0.5}}
    schedule = {"path": "torch.optim.lr_scheduler.ExponentialLR", "args": {"gamma": 0.5}}
    parts = NUMPY | generator(optimizer_args=optimizer, lr_scheduler_args=schedule) | {"text": of("NPFormatter")}
    job.write(but(GATHER, num_rounds=3), but(LOCATED, formatter_id="text"), **parts)
    give_tasks(job, train=of("NPTrainer"), submit_model=of("NPValidator"), validate=of("NPValidator"))
    result = ccwf.simulate(job.path, workspace=tmp_path / "run")
    last = INITIAL + 2 * 1 + 1 * 1.5 + 0.5 * 1.75
    np.testing.assert_array_equal(result.model("last")["numpy_key"], last)
    (name, score), *others = scores(result)["site-1"].items()
    assert (name, others) == ("SRV_server", [])
    assert 0 <= score["accuracy"] - last.sum() / last.max() < 1


def test_an_optimizer_that_starts_from_a_checkpoint_steps_no_buffer(job, tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"weight": torch.zeros(1), "average": torch.zeros(1)}, tmp_path / "start.pt")
    persistor = of("PTFileModelPersistor", source_ckpt_file_full_name=str(tmp_path / "start.pt"))
    parts = SHARED_MODEL | {"persistor": persistor} | generator(optimizer_args=of("SGD", lr=3))
    job.write(but(GATHER, num_rounds=1), **parts)
    net = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("average", torch.ones(1))
"""
    job.add("app/custom/net.py", net)
    code = """import nvflare.client as flare
while flare.is_running():
    flare.send(flare.FLModel(params={name: value + 1 for name, value in flare.receive().params.items()}))
"""
    job.add("app/custom/train.py", code)
    last = ccwf.simulate(job.path, workspace=tmp_path / "run").model("last")
    assert (last["weight"], last["average"]) == (3, 1)


@pytest.mark.parametrize(
    ("workflow", "expected"),
    [
        (of("CyclicController"), (5, "fixed", "job", None)),
        (of("CyclicController", order="RANDOM"), (5, "random", "job", None)),
        (of("CyclicController", order="RANDOM_WITHOUT_SAME_IN_A_ROW"), (5, "random_no_repeat", "job", None)),
        (CYCLE, (1, "fixed", "listed", None)),
        (of("Cyclic"), (5, "fixed", "job", 2)),
        (of("Cyclic", num_clients=3, num_rounds=2), (2, "fixed", "job", 3)),
    ],
)
def test_a_cycle_has_nvflares_defaults(job, workflow, expected):
    cyclic = job.write(workflow).controller()
    assert (cyclic.num_rounds, cyclic.cyclic_order, cyclic.site_order, cyclic.sites_per_round) == expected
    assert job.program().trainers[0].tasks == {"train": "train"}


@pytest.mark.parametrize(
    ("workflow", "evaluatees", "global_model_client", "layout"),
    [
        (LOCATED, None, None, "located"),
        (of("CrossSiteModelEval"), None, "@none", "located"),
        (but(LOCATED, submit_model_task_name=""), "@none", None, "located"),
        (of("GlobalModelEval", model_locator_id="locator"), "@none", None, "located"),
        (of("CrossSiteEval"), None, None, "listed"),
        (of("CrossSiteEval", server_models=["best_FL_global_model.pt"]), None, None, "listed"),
        (of("CrossSiteEval", server_models=[]), None, "@none", "listed"),
        (of("EvalController", persistor_id="persistor", timeout=0), "@none", None, "listed"),
    ],
)
@pytest.mark.parametrize("before", [[], [GATHER]], ids=["alone", "after training"])
def test_an_evaluation_scores_the_models_that_it_names(job, before, workflow, evaluatees, global_model_client, layout):
    spec = job.write(*before, workflow, **TORCH).load()
    found = spec.workflows[-1].controller
    assert (found.evaluatees, found.global_model_client) == (evaluatees, global_model_client)
    assert spec.layout.rpartition("/")[2] == layout
    assert bool(job.program().persistor) == bool(before or not global_model_client)


def test_a_site_that_does_not_submit_its_model_keeps_it(job):
    job.write(GATHER, LOCATED, meta={"deploy_map": {"app": ["server", "a", "b"], "shy": ["c"]}}, **NUMPY)
    give_tasks(job, "shy", train=of("NPTrainer"), validate=of("NPValidator"))
    assert evaluation(job).evaluatees == ["a", "b"]
    job.add("meta.json", {"deploy_map": {"app": ["@ALL"], "shy": ["c"]}})
    assert "cannot tell which sites @ALL stands for" in job.fault()


def test_a_job_that_only_evaluates_starts_from_the_locators_file(job):
    job.write(LOCATED, locator=of("NPModelLocator", model_dir="/data", model_name={"mine": "a.npy"}))
    assert job.program().persistor.checkpoint == "/data/a.npy"


@pytest.mark.parametrize(
    ("condition", "mode", "stop_at"),
    [("val/ACC >= 80", "max", 80), ("val/ACC < 1e-1", "min", np.nextafter(0.1, 0))],
)
def test_a_stop_condition_takes_the_selectors_place(job, condition, mode, stop_at):
    workflow = of("FedAvg", stop_cond=condition, patience=3, aggregation_weights={"a": 2})
    found = job.write(workflow, selector=of("IntimeModelSelector")).controller()
    assert (found.key_metric, found._direction(), found.stop_at, found.patience) == ("val/ACC", mode, stop_at, 3)
    assert (found.weigh_scores_by_examples, found.score_weights) == (True, {"a": 2})
    assert job.write(but(workflow, stop_cond=None)).controller().patience is None


def test_the_fedopt_controller_has_nvflares_default_optimizer_and_schedule(job):
    strategy = make_strategy(job.write(of("FedOpt", source_model="model"), **SHARED_MODEL).controller().strategy)
    assert (strategy.optimizer.lr, strategy.optimizer.momentum) == (1, 0.6)
    assert (strategy.schedule.T_max, strategy.schedule.eta_min) == (3, 0.9)


@pytest.mark.parametrize("name", [{"name": "Adam"}, {"class_path": "torch.optim.adam.Adam", "config_type": "dict"}])
def test_an_optimizer_is_named_in_any_of_nvflares_ways(job, name):
    optimizer = name | {"args": {"lr": 1e-5, "betas": [0.5, 0.6], "foreach": True, "maximize": False}}
    spec = job.write(GATHER, **SHARED_MODEL | generator(optimizer_args=optimizer, device="cuda:0")).load()
    expected = {"use": "fedopt", "optimizer": {"use": "Adam", "lr": 1e-5, "betas": [0.5, 0.6]}}
    assert (spec.workflows[0].controller.strategy, spec.notes) == (expected, ())


@pytest.mark.parametrize(
    ("workflows", "parts", "words"),
    [
        ([GATHER], generator(optimizer_args={"path": "torch.optim.LBFGS"}), "no optimizer 'LBFGS'. It has SGD"),
        ([GATHER], generator(optimizer_args={"path": "mine.SGD"}), "no optimizer 'mine.SGD'"),
        ([GATHER], generator(optimizer_args={"lr": 1}), "must name a class and its arguments"),
        ([GATHER], generator(optimizer_args={"name": "SGD", "args": {"maximize": True}}), "`maximize`"),
        ([GATHER], generator(lr_scheduler_args={"name": "OneCycleLR"}), "no schedule 'OneCycleLR'"),
        ([of("FedAvg", stop_cond="accuracy = 1")], {}, "stop_cond must be a metric, one of"),
        ([CYCLE], generator(), "cannot step an optimizer after each site"),
        ([{"path": "nvflare.app_opt.tf.fedopt_ctl.FedOpt"}], {}, "cannot run the component nvflare.app_opt.tf"),
        ([but(CYCLE, order=["site-1", "site-2", "site-1"])], {}, "names 'site-1' twice"),
        ([but(CYCLE, order="random")], {}, "order must be"),
        ([GATHER, LOCATED], NUMPY | {"locator": of("NPModelLocator", model_name="old.npy")}, "and not 'old.npy'"),
        ([GATHER, of("CrossSiteEval", server_models=["old.pt"])], TORCH, "and not 'old.pt'"),
        ([LOCATED], NUMPY, "Name one file, by its absolute path"),
        ([GATHER, LOCATED], {}, "no component has that id"),
        ([of("InitializeGlobalWeights")], {}, "that trains or evaluates"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_computed_is_refused_by_name(job, workflows, parts, words):
    assert [fault for fault in job.write(*workflows, **parts).faults() if words not in fault] == []


@pytest.mark.parametrize(
    ("workflows", "parts", "words"),
    [
        ([of("InitializeGlobalWeights"), GATHER], {}, "asks no site for weights"),
        ([of("CyclicController")], {}, "in NVFlare as they connected"),
        ([of("Cyclic")], {}, "passes the difference on as if it were the model"),
        ([GATHER, but(LOCATED, validation_timeout=60)], NUMPY, "longer than validation_timeout"),
        ([of("FedOpt", source_model={"path": "net.Net"})], TORCH, "NVFlare steps source_model"),
        ([GATHER], SHARED_MODEL | generator() | {"trainer": FULL}, "NVFlare's needs differences"),
        ([SWARM], SHARED_MODEL | generator(), "each site that aggregates has its own"),
        ([SWARM], {"to": of("MLflowReceiver", tracking_uri="file:///{WORKSPACE}/{JOB_ID}")}, "to mlflow.db in a"),
        ([SWARM], {"to": of("WandBReceiver", wandb_args={"project": "p"}, mode="online")}, "go to result.json"),
        ([SWARM], {"to": of("TBAnalyticsReceiver", tb_folder="/tmp")}, "to tb_events/ in a"),
        ([SWARM], {"to": {"path": "nvflare.metrics.job_metrics_collector.JobMetricsCollector"}}, "sends nothing"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_check_notes_what_goes_another_way(job, workflows, parts, words):
    assert any(words in note for note in job.write(*workflows, **parts).load().notes)
