"""Cross-site evaluation of code that answers `submit_model` with a model of its own."""

from dataclasses import replace

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Swarm
from ccwf.executors import FunctionExecutor
from tests.support.federation import run_job


@pytest.fixture(autouse=True)
def submitting(monkeypatch):
    execute = FunctionExecutor.execute

    def answer(self, task, weights, ctx):
        if task == "submit_model":
            return ccwf.Result(weights={"w": np.full(3, 7.0)})
        return execute(self, task, weights, ctx)

    monkeypatch.setattr(FunctionExecutor, "load", lambda self, ctx: {"train", "evaluate", "submit_model"})
    monkeypatch.setattr(FunctionExecutor, "execute", answer)


def first_weight(weights, ctx):
    return ccwf.Result(metrics={"w": weights["w"][0]})


def test_a_site_that_only_aggregated_is_absent_and_is_not_asked_for_a_model():
    swarm = Swarm(train_clients=["a", "b"], aggr_clients=["c"])
    entry = run_job(swarm, CrossSiteEval(), evaluate=first_weight).workflows[1]
    assert entry["absent"] == {"c": "c has trained no model in this job"}
    assert [entry["evaluations"]["c"][site]["metrics"]["w"] for site in "ab"] == [7, 7]


def test_in_a_job_that_trains_nothing_every_site_is_asked():
    entry = run_job(CrossSiteEval(), evaluate=first_weight).workflows[0]
    assert list(entry["evaluations"]["a"]) == ["a", "b", "c", "last"]


def test_a_site_that_trained_under_the_first_release_is_asked_though_nothing_marks_that():
    async def upgrade(federation):
        await federation.until(lambda: federation.ledger.workflow == 1)
        federation.crash(*federation.job.sites, "server")
        for mark in federation.directory.glob("*/recovery/own-*"):
            mark.unlink()
        federation.job = replace(federation.job, from_first_release=True)
        federation.start(*federation.job.sites, "server")

    entry = run_job(Swarm(), CrossSiteEval(), evaluate=first_weight, story=upgrade).workflows[1]
    assert list(entry["evaluations"]["a"]) == ["a", "b", "c", "last"]
