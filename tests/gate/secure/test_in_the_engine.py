"""A secure job in the engine: what it refuses before a masked byte leaves, and what the record says of the rest."""

from types import SimpleNamespace

import numpy as np
import pytest

import ccwf
from ccwf.controllers.swarm import Swarm
from ccwf.execution.disclosure import Disclosure
from ccwf.gate.own_figures import WARNINGS_STAY
from ccwf.process.main import _load
from ccwf.protocol.policy import SecureRule, SiteRules
from ccwf.runtime.sums.pads import Pads
from ccwf.sandbox.settings import ExecutorSettings
from ccwf.trust.sealing import ProcessPair
from tests.gate.secure import planted
from tests.support.federation import SITES, add_rank, run_job

PLANTED = {"model": planted.initial_model, "train": planted.train, "evaluate": planted.evaluate}


def kinds_sent(outcome):
    return {entry.kind for entries in outcome.sent.values() for entry in entries}


def workflow(run):
    client = type("Client", (ccwf.ClientSideController,), {"run": run})
    return type("Own", (ccwf.ServerSideController,), {"client": client})()


@pytest.mark.parametrize("masks", [True, False])
def test_the_search_sees_through_the_encodings_of_sums_once_the_masks_are_taken_out(monkeypatch, masks):
    opened = bytearray()
    open_frame = ProcessPair.open

    def record(pair, frame, body, into):
        open_frame(pair, frame, body, into)
        opened.extend(into)

    monkeypatch.setattr(ProcessPair, "open", record)
    if not masks:
        monkeypatch.setattr(Pads, "mask", lambda *arguments: None)
    assert run_job(Swarm(), secure=True, params={"repeats": 4}, **PLANTED).error is None
    assert planted.kinds_found(bytes(opened), "b") == (set() if masks else {"update", "examples", "metric"})


def test_the_record_calls_what_is_masked_so_and_lists_no_figure():
    outcome = run_job(Swarm(shards="all"), secure=True, params={"repeats": 1600}, records=True, **PLANTED)
    assert {"masked update", "masked input"} <= {entry.kind for entry in outcome.sent["b"]}
    assert not kinds_sent(outcome) & {"update", "score", "logged values"}
    assert not any(entry.scores for entries in outcome.sent.values() for entry in entries)
    assert all("total" in entry.about for entry in outcome.sent["a"] if entry.kind == "sum")
    assert {(warning["site"], warning["message"]) for warning in outcome.warnings} == {
        (s, WARNINGS_STAY) for s in SITES
    }


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda self, update: self.send("a", "topic", update), "holds an update"),
        (lambda self, update: self.send("a", "topic", {"n": update.score}), "holds a score"),
        (lambda self, update: self.send("a", "topic", [update.model]), "holds a model that this site has trained"),
        (lambda self, update: self.commit(0, update.model, ccwf.Round()), "holds a model that this site has trained"),
        (lambda self, update: self.commit(0, None, ccwf.Round(), state={"u": update}), "holds an update"),
        (lambda self, update: self.aggregate({self.site: update}), "cannot call aggregate"),
        (lambda self, update: self.own_model(), "cannot call own_model"),
    ],
)
def test_a_workflow_cannot_hand_on_what_training_returned(mistake, words):
    async def run(self):
        await mistake(self, await self.train({"w": np.zeros(3, np.float32)}, 0))

    outcome = run_job(workflow(run), secure=True, records=True)
    assert words in outcome.error["message"]
    assert not kinds_sent(outcome) & {"update", "model", "score", "checkpoint", "round record"}


def test_a_workflow_cannot_send_the_trained_weights_but_can_sum_them():
    totals = []

    async def run(self):
        weights = await (await self.train({"w": np.zeros(3, np.float32)}, 0)).model.weights()
        totals.append(await self.sum("weights", weights))
        await self.send("a", "totals", totals[-1])
        await self.send("a", "mistake", weights["w"])

    assert "holds weights that this site has trained" in run_job(workflow(run), secure=True).error["message"]
    assert totals[0]["w"].tolist() == [6, 6, 6]


def test_what_a_workflow_of_the_jobs_own_warns_of_stays():
    async def run(self):
        self.warn("only 7 rows")

    assert {warning["message"] for warning in run_job(workflow(run), secure=True).warnings} == {WARNINGS_STAY}


def test_too_few_contributors_for_one_sites_rule_stop_the_job_before_it_trains():
    rule = {"d": {"secure": SecureRule(colluders=2)}}
    outcome = run_job(Swarm(train_clients=list("abc")), sites="abcd", secure=True, records=True, rules_at=rule)
    assert "requires at least 4 contributors, and the job has 3" in outcome.error["message"]
    assert kinds_sent(outcome) <= {"status", "error", "message"}  # which is the empty reply to `configure`


def test_an_update_that_min_examples_keeps_back_fails_the_job_without_a_number():
    outcome = run_job(Swarm(), secure=True, train=add_rank, records=True, rules_at={"b": {"min_examples": 17}})
    assert outcome.error["message"].endswith("was refused: its policy keeps it back, and its log says why")
    assert not {entry.kind for entry in outcome.sent["b"]} & {"masked update", "masked input"}


@pytest.mark.parametrize(
    ("sites", "overrides", "order_says", "words"),
    [
        ("ab", {}, True, "a secure job needs at least 3 sites"),
        ("abc", {"swarm.site_weights": "{a: 0.001}"}, True, "a secure job cannot have site_weights"),
        ("abc", {"swarm.min_clients": "2"}, True, "a secure job cannot have min_clients"),
        ("abc", {"swarm.strategy": "median"}, True, "a secure job cannot have the strategy median"),
        ("abc", {"job.secure": "false"}, True, "do not agree on whether it is secure"),
        ("abc", {}, False, "do not agree on whether it is secure"),
    ],
)
def test_a_job_process_refuses_an_order_that_submit_would_not_sign(tmp_path, sites, overrides, order_says, words):
    """It does so as it loads the job, before it has opened a connection."""
    (code := tmp_path / "code").mkdir()
    (code / "task.py").write_text("def model(ctx): ...\ndef train(weights, ctx): ...\n")
    (code / "job.yaml").write_text(
        "secure: true\nmodel: task:model\nexecutor: {module: task}\nworkflows: [{use: swarm}]"
    )
    setup = SimpleNamespace(
        directory=tmp_path,
        site=SimpleNamespace(approved=False, rules=SiteRules()),
        executor=ExecutorSettings(),
        overrides=overrides,
        sites=tuple(sites),
        secure=order_says,
    )
    assert words in _load(setup, Disclosure()).reason
