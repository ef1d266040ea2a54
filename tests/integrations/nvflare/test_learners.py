"""A job's own `ModelLearner`, and the decorators and small names of NVFlare's Client API."""

import json

import numpy as np
import pytest

import ccwf
from ccwf.client import FLModel
from ccwf.integrations.nvflare.learners import loop
from ccwf.integrations.nvflare.provided.model_learner import ModelLearner
from tests.end_to_end.harness import COMPLETED
from tests.integrations.nvflare.test_answers import SCRIPT, SWARM, Written, of

INITIAL = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
LEARNER = """
from pathlib import Path

import numpy as np
from nvflare.apis.fl_constant import FLMetaKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.abstract.model_learner import ModelLearner
from nvflare.app_common.app_constant import AppConstants, ValidateType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils


class Step:
    def __init__(self, size):
        self.size = size


class Adder(ModelLearner):
    def __init__(self, site, step_id):
        super().__init__()
        self.k = int(site[-1])
        self.step_id = step_id

    def initialize(self):
        assert Path(self.app_root, "config", "config_fed_client.json").is_file()
        assert self.fl_ctx.get_identity_name() == self.site_name
        assert self.get_component("absent") is None
        self.file = Path(self.app_root, "own.npy")
        self.writer = self.get_component("sender")
        self.info("ready to add")

    def validate(self, model):
        before = FLModelUtils.get_meta_prop(model, FLMetaKey.VALIDATE_TYPE) == ValidateType.BEFORE_TRAIN_VALIDATE
        return FLModel(metrics={"val_accuracy" if before else "mean": float(model.params["numpy_key"].mean())})

    def train(self, model):
        assert (self.current_round, self.total_rounds) == (self.get_shareable_header(AppConstants.CURRENT_ROUND), 2)
        step = np.full((3, 3), self.k * self.get_component(self.step_id).size * (self.current_round + 1), np.float32)
        np.save(self.file, model.params["numpy_key"] + step)
        return FLModel(ParamsType.DIFF, {"numpy_key": step}, meta={FLMetaKey.NUM_STEPS_CURRENT_ROUND: self.k})

    def get_model(self, model_name):
        return FLModel(params={"numpy_key": np.load(self.file)})

    def finalize(self):
        self.writer.add_scalar("finalized", self.k)
"""
DECORATED = """
import nvflare.client as flare
from nvflare.app_common.utils.fedprox_utils import get_fedprox_mu
from nvflare.client.config import ConfigKey, TransferType

flare.init()
assert flare.get_config()[ConfigKey.TASK_EXCHANGE][ConfigKey.TRANSFER_TYPE] == TransferType.DIFF


@flare.evaluate
def score(model=None):
    return float(model.params["numpy_key"].mean())


@flare.train()
def train(received=None, times=1):
    params = {"numpy_key": received.params["numpy_key"] + times * get_fedprox_mu(received)}
    return flare.FLModel(params=params, meta=received.meta | {"NUM_STEPS_CURRENT_ROUND": 1})


while flare.is_running():
    score()
    train(None, times=2)
"""


class WithLearner(Written):
    def learn(self, *workflows, source=LEARNER, path="mine.adder.Adder", **arguments):
        self.write(
            *workflows,
            trainer=of("ModelLearnerExecutor", **{"learner_id": "learner"} | arguments),
            learner={"path": path, "args": {"site": "{SITE_NAME}", "step_id": "step"}},
            step={"path": "mine.adder.Step", "args": {"size": 3}},
            sender=of("AnalyticsSender"),
            selector=of("IntimeModelSelector"),
        )
        self.add("app/config/config_fed_server.json", {"workflows": workflows or [SWARM]})
        self.add("app/custom/mine/adder.py", source)
        return self


@pytest.fixture
def job(tmp_path):
    return WithLearner(tmp_path / "job")


def test_a_learner_trains_scores_and_submits_in_a_swarm(job, tmp_path):
    job.learn(SWARM, of("CrossSiteEvalServerController"))
    result = ccwf.simulate(job.path, workspace=tmp_path / "run")
    assert result.status == COMPLETED, result.error
    np.testing.assert_array_equal(result.model("last")["numpy_key"], INITIAL + 5 + 10)
    document = json.loads((result.directory / "result.json").read_text())
    assert document["workflows"][0]["best"] == {"round": 0, "metric": "val_accuracy", "value": 10}
    assert sorted((entry["name"], entry["value"]) for entry in document["logged"]) == [
        ("finalized", 1),
        ("finalized", 2),
    ]
    scores = json.loads((result.directory / "cross_site_val" / "cross_val_results.json").read_text())["site-1"]
    assert (scores["site-1"], scores["site-2"]) == ({"mean": 16}, {"mean": 22})
    assert "INFO ready to add" in (result.directory / "sites" / "site-1" / "log.jsonl").read_text()


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"path": "library.Learner"}, "library.Learner is not a class of a module in app/custom"),
        ({"path": "mine.adder.Ader"}, "does not define 'Ader'. Did you mean 'Adder'?"),
        ({"train_task": "fit"}, "train_task is 'fit' and the workflow sends 'train'"),
        ({"learner_id": "lerner"}, "no component has that id. Did you mean 'learner'?"),
        ({"source": f"from nvflare.apis.shareable import Shareable\n{LEARNER}"}, "nvflare.apis.shareable is not"),
    ],
)
def test_check_names_what_keeps_a_learner_from_running(job, changes, fault):
    assert fault in "\n".join(job.learn(**changes).faults())


def test_a_learner_on_shareables_stays_refused(job):
    assert "cannot run the component LearnerExecutor" in job.write(trainer=of("LearnerExecutor")).fault()


@pytest.mark.parametrize(
    ("returned", "named"),
    [("EXECUTION_EXCEPTION", "EXECUTION_EXCEPTION"), ("no file for J. Doe", "a text"), (None, "NoneType")],
)
def test_what_a_learner_returns_in_place_of_a_model_fails_its_task_without_quoting_it(monkeypatch, returned, named):
    class Failing(ModelLearner):
        def train(self, model):
            return returned

    monkeypatch.setattr(loop.api, "is_submit_model", lambda: False)
    monkeypatch.setattr(loop.api, "is_evaluate", lambda: False)
    with pytest.raises(ccwf.Error, match=f"^Failing.train returned {named}, and not an FLModel$"):
        loop._answer(Failing(), FLModel())


def test_a_decorated_script_gets_its_config_and_fedprox_mu_and_its_bare_score_chooses_the_best(job, tmp_path):
    fedavg = of("FedAvg", num_clients=2, num_rounds=2, fedprox_mu=0.25)
    job.write(fedavg, trainer=of("ClientAPIExecutor", **SCRIPT), selector=of("IntimeModelSelector", key_metric="mean"))
    job.add("app/custom/train.py", DECORATED)
    result = ccwf.simulate(job.path, workspace=tmp_path / "run")
    assert result.status == COMPLETED, result.error
    np.testing.assert_array_equal(result.model("last")["numpy_key"], INITIAL + 1)
    document = json.loads((result.directory / "result.json").read_text())
    assert document["workflows"][0]["best"] == {"round": 0, "metric": "mean", "value": 5.5}
    assert document["warnings"] == []


def test_the_proximal_loss_is_half_of_mu_times_the_squared_distance():
    torch = pytest.importorskip("torch")
    from ccwf.integrations.nvflare.provided.fedprox_loss import PTFedProxLoss

    own, received = (torch.nn.ParameterList([torch.tensor(values)]) for values in ([4.0, 6.0], [1.0, 2.0]))
    loss = PTFedProxLoss(mu=0.5)(own, received)
    loss.backward()
    assert (loss.item(), own[0].grad.tolist()) == (6.25, [1.5, 2])
