"""The training workflows hold no model for longer than they need it."""

import gc
import itertools
import weakref
from collections import Counter

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Cyclic, Swarm
from ccwf.runtime import aggregation
from ccwf.tensors.average import average
from ccwf.tensors.packed import Packed
from ccwf.wire.peers import INLINE
from tests.support.federation import add_rank, run_job


def large_zeros(ctx):
    """A model that is too large to ride in a message, so that its sender holds it for as long as a receiver does."""
    return {"w": np.zeros(INLINE, np.float32)}


@pytest.fixture
def copies_in_memory(monkeypatch):
    """A function that runs a workflow, and says for each task how many copies of each model all sites then hold.

    A model is known by the value of its weights. Site c's tasks end long after those of the others. The garbage
    collector is off, since a large model must be freed at once, and not when the collector next runs.
    """
    alive = weakref.WeakSet()
    init = Packed.__init__

    def noting(self, *arguments, **keywords):
        init(self, *arguments, **keywords)
        alive.add(self)

    def run(workflow):
        seen = {}

        def count(task, round_number, site):
            weights = [views["w"] for model in alive if "w" in (views := model.views())]
            seen[task, round_number, site] = Counter(round(float(w[0]), 2) for w in weights)

        def train(weights, ctx):
            count("train", ctx.round, ctx.site)
            return add_rank(weights, ctx)

        def evaluate(weights, ctx):
            count("evaluate", ctx.round, ctx.site)
            return ccwf.Result(metrics={"accuracy": 1})

        def counting_average(*arguments):
            count("average", next(rounds), None)
            return average(*arguments)

        rounds = itertools.count()
        monkeypatch.setattr(aggregation, "average", counting_average)
        seconds = {"a": 10, "b": 20, "c": 100}
        assert run_job(workflow, model=large_zeros, train=train, evaluate=evaluate, task_seconds=seconds).error is None
        return seen

    monkeypatch.setattr(Packed, "__init__", noting)
    gc.disable()
    yield run
    gc.enable()


@pytest.mark.parametrize("strategy", ["fedavg", "median"])
def test_a_swarm_frees_each_global_model_before_the_next_is_scored(copies_in_memory, strategy):
    seen = copies_in_memory(Swarm(num_rounds=2, strategy=strategy))
    assert seen["train", 0, "a"] == {0: 3}
    assert seen["evaluate", 0, "a"][0] == 0


def test_a_swarm_frees_the_updates_once_their_round_is_committed(copies_in_memory):
    assert copies_in_memory(Swarm(num_rounds=2))["train", 1, "a"] == {2.33: 3}


@pytest.mark.parametrize("required", [None, 3], ids=["by default", "where all sites must respond"])
def test_a_site_frees_the_global_model_when_its_training_ends(copies_in_memory, required):
    """The aggregator b and the trainer a have long finished round 1, so only c still has that round's first model."""
    seen = copies_in_memory(Swarm(num_rounds=2, min_responses_required=required))
    assert seen["train", 1, "c"][2.33] == 1


def test_an_aggregator_that_kept_the_global_model_to_fall_back_on_frees_it_before_it_averages(copies_in_memory):
    seen = copies_in_memory(Swarm(num_rounds=2, learn_task_timeout=1000))
    assert seen["train", 1, "c"][2.33] == 2
    assert seen["average", 1, None][2.33] == 0


def test_a_cycle_frees_each_model_that_has_been_passed_on(copies_in_memory):
    seen = copies_in_memory(Cyclic(num_rounds=2))
    assert seen["train", 1, "a"] == {6: 1}, "only the first site needs the global model"
    assert seen["evaluate", 1, "a"] == {7: 1, 9: 1, 12: 3}, "7 and 9 are updates, which trainers keep for recovery"
