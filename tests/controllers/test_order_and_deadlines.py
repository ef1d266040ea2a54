"""The arguments by which a workflow orders its sites, scores its rounds and closes them as NVFlare's does."""

import asyncio
from dataclasses import replace

import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from tests.controllers.test_training import scoring, visits
from tests.support.federation import add_rank, run_job


def turns(**arguments):
    return "".join(site for _, site in visits(Cyclic(participating_clients=["c", "b", "a"], **arguments)))


def test_sites_take_turns_in_the_jobs_order_or_as_listed():
    assert turns(num_rounds=2) == "abcabc"
    assert turns(num_rounds=2, site_order="listed") == "cbacba"
    assert turns(site_order="listed", starting_client="b") == "bac"


def test_a_random_order_begins_as_listed():
    order = turns(num_rounds=6, site_order="listed", cyclic_order="random")
    assert order.startswith("cba")
    assert order != "cba" * 6


@pytest.mark.parametrize("site_order", ["job", "listed"])
def test_a_random_order_can_keep_a_site_from_training_twice_in_a_row(site_order):
    order = turns(num_rounds=20, site_order=site_order, cyclic_order="random_no_repeat")
    rounds = [order[start : start + 3] for start in range(0, 60, 3)]
    assert all(sorted(sites) == ["a", "b", "c"] for sites in rounds)
    assert len(set(rounds)) > 3
    assert not any(site * 2 in order for site in "abc")


@pytest.mark.parametrize("count", [1, 2])
def test_a_cycle_may_visit_a_sample_of_the_sites(count):
    order = turns(num_rounds=12, sites_per_round=count)
    assert (len(order), set(order)) == (12 * count, set("abc"))
    assert all(len(set(order[start : start + count])) == count for start in range(0, len(order), count))


@pytest.mark.parametrize("arguments", [{"sites_per_round": 2}, {"cyclic_order": "random_no_repeat"}])
def test_a_drawn_cycle_ends_with_the_same_model_after_a_crash(arguments):
    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"] * 4 + ctx.sites.index(ctx.site) + 1}, examples=1)

    async def crash(federation):
        await federation.committed(0)
        federation.crash("b")
        await asyncio.sleep(1)
        federation.start("b")

    calm, crashed = (run_job(Cyclic(num_rounds=3, **arguments), train=train, story=story) for story in (None, crash))
    assert (crashed.error, crashed.model()["w"].tobytes()) == (None, calm.model()["w"].tobytes())


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])
def test_rounds_that_are_not_evaluated_are_ranked_by_the_next_rounds_training(workflow):
    def train(weights, ctx):
        return replace(add_rank(weights, ctx), metrics={"accuracy": [0, 9, 1][ctx.round]}, scores_input=True)

    training = workflow(num_rounds=3, key_metric="accuracy", evaluate_rounds=False)
    outcome = run_job(training, CrossSiteEval(), train=train, evaluate=scoring(1, 2, 3))
    ranked, evaluated = outcome.workflows
    assert (outcome.error, ranked["best"]["round"]) == (None, 0)
    assert set(evaluated["evaluations"]["a"]) == {"a", "b", "c", "last", "best"}


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])
@pytest.mark.parametrize(("mode", "stop_at", "rounds"), [("max", 5, 2), ("max", 5.5, 4), ("min", 1, 3)])
def test_training_stops_at_the_first_round_that_is_good_enough(workflow, mode, stop_at, rounds):
    def evaluate(weights, ctx):
        return ccwf.Result(metrics={"score": [3, 5, 1, 4][ctx.round]}, examples=3)

    training = workflow(num_rounds=4, key_metric="score", key_metric_mode=mode, stop_at=stop_at)
    outcome = run_job(training, evaluate=evaluate)
    assert (outcome.error, len(outcome.rounds)) == (None, rounds)


def test_a_deadline_may_close_a_round_with_too_few_updates():
    swarm = Swarm(num_rounds=2, min_responses_required=3, learn_task_timeout=5, require_responses=False)
    outcome = run_job(swarm, task_seconds={"c": 99})
    assert (outcome.error, [list(entry["contributors"]) for entry in outcome.rounds]) == (None, [["a", "b"]] * 2)
    assert [warning["site"] for warning in outcome.warnings if "too few" in warning["message"]] == ["c"]


def test_a_job_whose_every_update_is_late_fails_and_names_the_deadline():
    swarm = Swarm(num_rounds=2, learn_task_timeout=5, require_responses=False)
    outcome = run_job(swarm, task_seconds=dict.fromkeys("abc", 20))
    assert "Raise learn_task_timeout" in outcome.error["message"]
