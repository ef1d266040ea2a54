import asyncio

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from tests.support.federation import add_rank, run_job

TEN = [f"s{number}" for number in range(10)]


def evaluate(weights, ctx):
    return ccwf.Result(metrics={"m": (0.1, 0.9, 0.2, 0.3, 1)[ctx.round], "w": weights["w"][0]})


def test_it_computes_the_same_bytes_as_a_swarm():
    def train(weights, ctx):
        noise = np.random.default_rng([ctx.round, ctx.sites.index(ctx.site)]).random(3)
        return add_rank({"w": weights["w"] * noise}, ctx)

    assert run_job(FedAvg(num_rounds=3), train=train).models == run_job(Swarm(num_rounds=3), train=train).models


def test_trainers_are_sampled_anew_each_round_by_the_seed_and_scorers_once():
    def samples(job_seed, **arguments):
        controller = FedAvg(num_rounds=4, fraction_evaluate=0.2, **arguments)
        rounds = run_job(controller, sites=TEN, evaluate=evaluate, job_seed=job_seed).rounds
        assert len({tuple(entry["scores"]) for entry in rounds}) == 1
        assert [(len(e["contributors"]), len(e["scores"]), e["aggregator"]) for e in rounds] == [(3, 2, "server")] * 4
        return [tuple(entry["contributors"]) for entry in rounds]

    drawn = samples(1, fraction_train=0.3)
    assert len(set(drawn)) > 1
    assert drawn == samples(1, sites_per_round=3) != samples(2, fraction_train=0.3)


def test_best_and_patience_work_as_in_the_other_workflows():
    outcome = run_job(FedAvg(num_rounds=5, key_metric="m", patience=2), evaluate=evaluate)
    assert (len(outcome.rounds), outcome.workflows[0]["best"]["round"]) == (4, 1)
    assert outcome.model("best")["w"][0] == pytest.approx(2 * 14 / 6)


def test_it_takes_the_model_from_a_peer_workflow_and_hands_it_to_the_next():
    outcome = run_job(Cyclic(), FedAvg(), Cyclic(), CrossSiteEval(), evaluate=evaluate)
    assert outcome.model()["w"][0] == pytest.approx(6 + 14 / 6 + 6)


def test_a_site_whose_policy_forbids_it_refuses_the_job():
    outcome = run_job(Swarm(), FedAvg(), server_aggregation=False)
    assert (outcome.status, outcome.rounds) == ("FINISHED:CAN_NOT_SCHEDULE", [])
    assert "server_aggregation" in outcome.error["message"]


def test_an_error_at_a_site_fails_the_job_in_its_name_without_waiting_for_the_others():
    def train(weights, ctx):
        return 1 / 0 if ctx.site == "b" else add_rank(weights, ctx)

    async def timed(federation):
        await federation.until(lambda: federation.over)
        assert asyncio.get_running_loop().time() < 10

    error = run_job(FedAvg(), train=train, task_seconds={"c": 1000}, story=timed).error
    assert (error["site"], error["round"]) == ("b", 0)
    assert error["message"].startswith("ZeroDivisionError")
    assert error["message"].count(".py:") == 1


def test_a_tolerant_job_goes_on_without_a_lost_site_from_the_servers_checkpoint():
    async def lose(federation):
        await federation.committed(0)
        assert federation.ledger.checkpoint.holders == ("server",)
        federation.crash("a")

    outcome = run_job(FedAvg(num_rounds=3, min_clients=2), story=lose, task_seconds=dict.fromkeys("abc", 1))
    assert [list(entry["absent"]) for entry in outcome.rounds] == [[], ["a"], ["a"]]
    assert outcome.model()["w"][0] == pytest.approx(14 / 6 + 2 * 13 / 5)


def test_the_scorers_stay_the_same_when_another_site_is_lost():
    def rounds(story=None):
        controller = FedAvg(num_rounds=3, min_clients=2, fraction_evaluate=0.3, key_metric="w")
        seconds = dict.fromkeys(TEN, 1)
        outcome = run_job(controller, sites=TEN, evaluate=evaluate, story=story, task_seconds=seconds)
        return [list(entry["scores"]) for entry in outcome.rounds], outcome.workflows[0]["best"]["round"]

    async def lose(federation):
        await federation.committed(0)
        federation.crash(next(site for site in TEN if site not in undisturbed[0][0]))

    undisturbed = rounds()
    assert rounds(lose) == undisturbed


def test_the_time_that_a_site_waits_for_a_slower_one_is_recorded():
    rounds = run_job(FedAvg(num_rounds=2, fraction_evaluate=0), task_seconds={"a": 1, "b": 1, "c": 30}).rounds
    assert [round(entry["seconds"]["wait"]) for entry in rounds[1]["contributors"].values()] == [29, 29, 0]
