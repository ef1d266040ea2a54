"""Each argument that can change a result is honoured or refused, and `check` notes where NVFlare is erratic."""

import json
import uuid

import numpy as np
import pytest

import ccwf
from ccwf.job.files.bundle import make_bundle
from ccwf.job.load import load_job
from ccwf.job.orders import job_of
from tests.job.folder import Folder

SCRIPT = {"execution_mode": "in_process", "task_script_path": "train.py", "params_transfer_type": "DIFF"}
SWARM = {"name": "SwarmServerController", "args": {"num_rounds": 2}}
CYCLIC = {"name": "CyclicServerController", "args": {"num_rounds": 1, "participating_clients": ["site-2", "site-1"]}}
EVALUATION = {"name": "CrossSiteEvalServerController", "args": {"evaluatees": "@none"}}


def of(name, **arguments):
    return {"name": name, "args": arguments}


def but(component, **arguments):
    return of(component["name"], **component["args"] | arguments)


class Written(Folder):
    """A job in NVFlare's layout that has no fault and no note, until a test replaces one of its parts."""

    def write(self, *workflows, trainer=None, swarm=None, meta=(), app="app", **components):
        halves = {
            "swarm_*": of("SwarmClientController", **{"min_responses_required": 2} if swarm is None else swarm),
            "cyclic_*": of("CyclicClientController"),
            "cse_*": of("CrossSiteEvalClientController"),
            "*": trainer or of("ClientAPIExecutor", **SCRIPT),
        }
        usual = {
            "persistor": of("NPFileModelPersistor"),
            "shareable_generator": of("SimpleModelShareableGenerator"),
            "aggregator": of("InTimeAccumulateWeightedAggregator"),
        }
        listed = [{"id": id, **component} for id, component in (usual | components).items()]
        executors = [{"tasks": [tasks], "executor": executor} for tasks, executor in halves.items()]
        self.add("meta.json", {"deploy_map": {"app": ["@ALL"]}, **dict(meta)})
        self.add(f"{app}/config/config_fed_client.json", {"executors": executors, "components": listed})
        self.add(f"{app}/config/config_fed_server.json", {"workflows": workflows or [SWARM], "components": listed})
        self.add(f"{app}/custom/train.py", "import nvflare.client as flare\nflare.is_train()")
        self.add(f"{app}/custom/net.py", "class Net: ...")
        return self

    def add(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return path

    def controller(self):
        return self.load().workflows[0].controller

    def program(self):
        return self.load().executor.programs["@ALL"]


@pytest.fixture
def job(tmp_path):
    return Written(tmp_path / "job")


def torch_persistor(path="net.Net", model_arguments=(), **arguments):
    return of("PTFileModelPersistor", model={"path": path, "args": dict(model_arguments)}, **arguments)


def test_the_usual_job_has_no_note(job):
    assert job.write(SWARM, EVALUATION).load().notes == ()


def test_a_cyclic_job_trains_in_the_listed_order_and_is_validated_only_at_the_end(job, tmp_path):
    job.write(CYCLIC, but(EVALUATION, eval_task_timeout=0.001))
    code = """import nvflare.client as flare
tasks = 0
while flare.is_running():
    weights = flare.receive().params["numpy_key"]
    tasks += 1
    digit = int(flare.get_site_name()[-1])
    flare.send(flare.FLModel(params={"numpy_key": weights * 10 + digit}, metrics={"tasks": tasks}))
"""
    job.add("app/custom/train.py", code)
    result = ccwf.simulate(job.path, workspace=tmp_path / "run")
    np.testing.assert_array_equal(result.model("last")["numpy_key"][0], [121, 221, 321])
    assert result.workflows[1]["evaluations"]["site-1"]["last"]["metrics"] == {"tasks": 2}


def test_a_launch_for_each_task_gets_excluded_tensors_again_only_after_a_difference(job, tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"shared": torch.zeros(1), "own": torch.zeros(1)}, tmp_path / "start.pt")
    code = """import nvflare.client as flare
tasks = 0
while flare.is_running():
    params = flare.receive().params
    tasks += 1
    flare.send(flare.FLModel(params=params, metrics={"received": len(params), "tasks": tasks}))
"""
    launched = of("ClientAPIExecutor", execution_mode="external_process", command="python custom/train.py")
    for transfer in ("FULL", "DIFF"):
        job.write(
            app=transfer,
            meta={"deploy_map": {"FULL": ["server", "a"], "DIFF": ["b"]}},
            trainer=but(launched, params_transfer_type=transfer, launch_once=False, shutdown_timeout=300),
            aggregator=of("InTimeAccumulateWeightedAggregator", exclude_vars="own"),
            persistor=of("PTFileModelPersistor", source_ckpt_file_full_name=str(tmp_path / "start.pt")),
        )
        job.add(f"{transfer}/custom/train.py", code)
    assert job.load().executor.programs["a"].trainers[0].make("FULL").shutdown_timeout == 300
    result = ccwf.simulate(job.path, workspace=tmp_path / "run")
    seen = {site: score["metrics"] for site, score in result.workflows[0]["rounds"][1]["contributors"].items()}
    assert seen == {"a": {"received": 1, "tasks": 1}, "b": {"received": 2, "tasks": 1}}
    assert [warning["site"] for warning in result.warnings if "params_transfer_type" in warning["message"]] == ["b"]


def test_a_started_job_keeps_text_that_nvflare_would_garble(job):
    job.write().add("meta.conf", 'name = 10s\ndeploy_map {app = ["@ALL"]}')
    (job.path / "meta.json").unlink()
    assert "as a length of time" in job.fault()
    assert load_job(job.path, started=True).name == "10s"


def test_a_job_of_the_first_release_goes_on_in_its_order_and_with_its_scoring(job):
    spec = job.write(CYCLIC, EVALUATION, selector=of("IntimeModelSelector")).load()
    resumed = job_of(spec, str(uuid.uuid4()), ("site-1", "site-2"), attempt=1)
    cyclic = resumed.workflows[0].controller
    assert resumed.plans[0].participants == ("site-1", "site-2")
    assert (cyclic.evaluate_rounds, cyclic.weigh_scores_by_examples) == (True, True)


def test_text_cannot_override_a_number(job):
    path = job.write(but(SWARM, num_rounds="{rounds}")).path / "app/config/config_fed_server.json"
    path.write_text(json.dumps({"rounds": 2} | json.loads(path.read_text())))
    assert any("it replaces a number" in fault for fault in job.faults("rounds=0,5"))


def test_a_selector_weighs_all_sites_alike_unless_it_says_otherwise(job):
    plain = job.write(selector=of("IntimeModelSelector")).controller()
    assert (plain.weigh_scores_by_examples, plain.score_weights) == (False, None)
    selector = of("SimpleIntimeModelSelector", weigh_by_local_iter=True, aggregation_weights={"site-1": 3})
    weighted = job.write(selector=selector).controller()
    assert (weighted.weigh_scores_by_examples, weighted.score_weights) == (True, {"site-1": 3})


def test_one_override_makes_a_usual_swarm_secure(job):
    job.write(swarm={"min_responses_required": 3, "learn_task_timeout": 600}, selector=of("IntimeModelSelector"))
    spec = job.load("job.secure=true", sites=3)
    assert spec.workflows[0].controller.weigh_scores_by_examples
    assert sum("NVFlare weighs all sites the same" in note for note in spec.notes) == 1
    assert not job.load("job.secure=false", sites=3).workflows[0].controller.weigh_scores_by_examples
    job.write(swarm={}, selector=of("IntimeModelSelector", weigh_by_local_iter=False))
    assert "two means" in job.fault("job.secure=true", sites=3)


@pytest.mark.parametrize(("negate", "direction"), [(None, "min"), (True, "min"), (False, "max")])
def test_a_loss_is_minimised_unless_the_selector_says_not_to(job, negate, direction):
    job.write(selector=of("IntimeModelSelector", key_metric="val_loss", negate_key_metric=negate))
    assert job.controller()._direction() == direction


def test_no_deadline_fails_a_job_that_nvflare_would_finish(job):
    assert job.write(swarm={"learn_task_timeout": 5}).controller().require_responses is False
    assert job.write(of("FedAvg")).controller().progress_timeout > 365 * 86400


def test_the_environment_file_names_a_checkpoint_unless_the_persistor_does(job):
    torch = pytest.importorskip("torch")

    def start():
        return job.program().persistor.initial_model(job.path, "app", 0, str).values()["w"].item()

    job.write(persistor=torch_persistor())
    job.add("app/config/environment.json", {"APP_CKPT": "models/first.pt", "APP_CKPT_DIR": "models"})
    assert "environment.json:2: the job folder has no model file 'app/models/first.pt'" in job.fault()
    torch.save({"w": torch.tensor(1.0)}, job.add("app/models/first.pt", ""))
    torch.save({"w": torch.tensor(2.0)}, job.add("app/custom/second.pt", ""))
    assert start() == 1
    job.write(persistor=torch_persistor(source_ckpt_file_full_name="{JOB_CUSTOM_DIR}/second.pt"))
    assert start() == 2


def test_the_environment_file_cannot_be_left_out_of_the_bundle(job):
    job.write().add("app/config/environment.json", {})
    job.add(".ccwfignore", "environment.json")
    with pytest.raises(ccwf.ConfigError, match=r"app/config/environment\.json"):
        make_bundle(job.path)


def test_fedavgs_own_model_wins_over_its_persistors(job):
    job.write(of("FedAvg", model={"path": "net.Net", "args": {"n": 2}}), persistor=torch_persistor())
    assert job.program().persistor.model == {"path": "net.Net", "args": {"n": 2}}


def test_only_a_direct_argument_of_a_model_is_built_as_a_class(job):
    arguments = {"inner": {"path": "net.Inner"}, "files": [{"path": "data.csv"}]}
    job.write(persistor=torch_persistor(model_arguments=arguments))
    job.add("app/custom/net.py", "class Inner(dict): ...\nclass Net(dict): ...")
    pytest.importorskip("torch")
    assert job.program().persistor.initial_model(job.path, "other", 0, str) == arguments | {"inner": {}}


def test_a_second_training_workflow_goes_on_only_where_nvflares_does(job):
    assert "starts this workflow from the initial model again" in job.write(SWARM, CYCLIC).fault()
    assert len(load_job(job.path, started=True).workflows) == 2
    assert len(job.write(SWARM, CYCLIC, persistor=of("NPModelPersistor")).load().workflows) == 2


def test_only_the_apps_that_aggregate_must_agree(job):
    meta = {"deploy_map": {"app": ["server", "a"], "other": ["b"]}}
    job.write(app="other", swarm={}).write(meta=meta)
    assert "min_responses_required must be the same in all apps, and is given only at" in job.fault()
    assert job.write(but(SWARM, aggr_clients=["a"]), meta=meta).controller().min_responses_required == 2


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"selector": of("IntimeModelSelector", validation_metric_name="dice")}, "cannot be 'dice'. Send the score"),
        ({"selector": of("IntimeModelSelector", negate_key_metric="false")}, "takes any text for true"),
        ({"one": of("IntimeModelSelector"), "two": of("IntimeModelSelector")}, "only one model selector"),
        ({"persistor": of("NPModelPersistor", model_dir="/data")}, "would start from '/data/server.npy'"),
        ({"persistor": of("NPModelPersistor", model_name="{SITE_NAME}.npy")}, "does not fill in {SITE_NAME}"),
        ({"persistor": torch_persistor("nett.Net")}, "has no nett.py, and no such module is installed"),
        ({"persistor": torch_persistor(model_arguments={"head": {"path": "net.Head"}})}, "does not define 'Head'"),
        ({"persistor": torch_persistor(source_ckpt_file_full_name="{JOB_CUSTOM_DIR}/a.pt")}, "no model file"),
        ({"trainer": of("ClientAPIExecutor", **SCRIPT, train_task_name="fit")}, "is_train() is never true"),
        ({"trainer": of("ClientAPIExecutor", **SCRIPT, launch_once=False)}, "only with the execution_mode external"),
        ({"trainer": of("InProcessClientAPIExecutor", task_script_path="{JOB_CUSTOM_DIR}/a.py")}, "no file 'a.py'"),
        ({"meta": {"scope": "private"}}, "a scope chooses privacy filters"),
        ({"workflow": of("FedAvg", ignore_result_error=True)}, "ignore_result_error cannot be true"),
        ({"workflow": of("FedAvg", persistor_id="")}, "needs a persistor_id"),
        ({"workflow": of("ScatterAndGather")}, "needs a persistor_id"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_would_give_another_answer_or_cannot_start_is_refused(job, parts, words):
    parts = dict(parts)
    faults = job.write(parts.pop("workflow", SWARM), **parts).faults()  # both files have the components
    assert [fault for fault in faults if words not in fault] == []
    if "no file 'a.py'" not in words:  # release 0.1.0 could start all the others, and they can no longer be edited
        assert any(words in note for note in load_job(job.path, started=True).notes)


@pytest.mark.parametrize("file", ["train.py", "net.py"])
def test_the_imports_of_a_launched_script_and_of_the_model_are_checked(job, file):
    launched = of("ClientAPIExecutor", execution_mode="external_process", command="python {JOB_CUSTOM_DIR}/train.py")
    job.write(trainer=launched, persistor=torch_persistor())
    job.add(f"app/custom/{file}", "class Net: ...\nimport nvflare.client.ipc_agent")
    assert f"app/custom/{file}:2: nvflare.client.ipc_agent is not available" in job.fault()


GATHER = of("ScatterAndGather", persistor_id="persistor")


@pytest.mark.parametrize(
    ("workflows", "parts", "words"),
    [
        ([SWARM], {"swarm": {}}, "NVFlare drops those that come 10 s after the first"),
        ([SWARM], {"aggregator": of("InTimeAccumulateWeightedAggregator", aggregation_weights={"a": 2})}, "with 1"),
        ([SWARM], {"aggregator": of("InTimeAccumulateWeightedAggregator", expected_data_kind="WEIGHTS")}, "rejects"),
        ([SWARM], {"selector": of("IntimeModelSelector", key_metric="loss")}, "NVFlare takes the highest"),
        ([SWARM], {"persistor": torch_persistor("segmentation_models_pytorch.Unet")}, "the starting site needs"),
        ([SWARM], {"persistor": torch_persistor(source_ckpt_file_full_name="/data/a.pt")}, "cannot be checked here"),
        ([SWARM], {"meta": {"deploy_map": {"app": ["server", "a", "b"]}, "min_clients": 1}}, "needs every site"),
        ([SWARM], {"trainer": of("ClientAPIExecutor", **SCRIPT, task_script_args='{JOB_ID} {"a":1}')}, "fills in none"),
        ([but(CYCLIC, participating_clients=None)], {}, "in NVFlare as they connected"),
        ([but(GATHER, min_clients=2)], {}, "With more than 2 sites"),
        ([but(GATHER, train_timeout=60)], {}, "after train_timeout"),
        ([SWARM, but(EVALUATION, eval_task_timeout=60)], {}, "ccwf waits for every score"),
        ([SWARM, but(EVALUATION, evaluatees=None)], {}, "a global one under the site's name"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_check_notes_where_nvflares_answer_may_differ(job, workflows, parts, words):
    (note,) = job.write(*workflows, **parts).load().notes
    assert words in note
