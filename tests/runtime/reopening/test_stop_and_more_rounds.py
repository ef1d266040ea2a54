"""A job that is stopped and resumed, or given more rounds, against one that runs through."""

import asyncio
import functools
from collections import Counter

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.codec import encode
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.errors import JobStateError
from tests.support.federation import SITES, run_job
from tests.support.same_model import tensor_digest

RANKED = {"key_metric": "goal", "key_metric_mode": "max"}
KINDS = {
    "one aggregator": (Swarm, {"shards": 1}),
    "shards and momentum": (Swarm, {"shards": "all", "strategy": "fedadam"}),
    "bits": (Swarm, {"bits": 8}),
    "secure": (Swarm, {"strategy": "fedavgm"}),
    "cyclic": (Cyclic, {"cyclic_order": "random"}),
    "fedavg": (FedAvg, {"strategy": "fedavgm"}),
}
ROUNDS = dict.fromkeys(KINDS, 4) | {"one aggregator": 20}  # the break comes halfway
BEST_ROUNDS = {"one aggregator": 13, "bits": 1, "cyclic": 2, "secure": 2}  # for the others it is the first


def first_model(ctx):
    return {"shared": np.ones(4, np.float32), "own.scale": np.ones(4, np.float32)}


def train(weights, ctx):
    """The model depends on the site's local tensors, and on every earlier training and scoring there."""
    step = np.random.default_rng(ctx.seed).random(4, np.float32)
    ctx.state["momentum"] = ctx.state.get("momentum", 0) / 2 + step + ctx.state.get("scored", 0) / 8
    weights["own.scale"] += ctx.state["momentum"] / 4
    weights["shared"] = weights["shared"] / 2 + weights["own.scale"]
    return ccwf.Result(weights=weights, examples=ctx.sites.index(ctx.site) + 1)


def evaluate(weights, ctx):
    ctx.state["scored"] = ctx.state.get("scored", 0) + 1
    goal = -abs(ctx.round - ctx.params.get("best_round", 3))
    total = float(sum(value.sum() for value in weights.values()))
    return ccwf.Result(examples=1, metrics={"goal": goal, "total": total + ctx.state["scored"]})


def run(*workflows, **options):
    return run_job(*workflows, **{"model": first_model, "train": train, "evaluate": evaluate} | options)


def run_kind(kind, rounds, story=None):
    training, arguments = KINDS[kind]
    workflows = training(num_rounds=rounds, **RANKED, **arguments), CrossSiteEval()
    params = {"best_round": BEST_ROUNDS.get(kind, 0)}
    return run(*workflows, local=["own.*"], secure=kind == "secure", params=params, story=story)


def substance(outcome):
    """Every site's model files, and all figures of the result."""
    assert outcome.error is None, outcome.error
    models = ((site, name, model) for site in SITES for name, model in outcome.files[site].items())
    files = {(site, name): tensor_digest(model) for site, name, model in models if "before-workflow" not in name}
    history = [
        entry | {"rounds": [(each["round"], each["metrics"]) for each in entry.get("rounds", [])]}
        for entry in outcome.workflows
    ]
    return files, history, {name: model and model["round"] for name, model in outcome.models.items()}, outcome.warnings


@functools.cache
def ran_through(kind):
    return substance(run_kind(kind, ROUNDS[kind]))


async def ended(federation):
    await federation.until(lambda: federation.over)
    return federation.outcome()


async def stop_in(federation, round):
    """Ask for the stop while that round trains."""
    federation.task_seconds["b"] = 1
    await federation.committed(round - 1)
    federation.stop_job()


def rounds_of(outcome, workflow=0):
    return [entry["round"] for entry in outcome.workflows[workflow]["rounds"]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_that_is_stopped_halfway_and_resumed_has_the_bytes_of_one_that_ran_through(kind):
    half = ROUNDS[kind] // 2

    async def story(federation):
        await stop_in(federation, half - 1)
        stopped = await ended(federation)
        assert (stopped.error, rounds_of(stopped), stopped.models["last"]["round"]) == (None, [*range(half)], half - 1)
        assert [entry["name"] for entry in stopped.workflows][1:] == ["cross_site_eval"]
        federation.resume()

    assert substance(run_kind(kind, ROUNDS[kind], story)) == ran_through(kind)


@pytest.mark.parametrize("kind", ["shards and momentum", "fedavg"])
def test_a_completed_job_that_is_given_more_rounds_has_the_bytes_of_one_that_ran_through(kind):
    async def story(federation):
        assert (await ended(federation)).error is None
        federation.resume({f"{federation.job.workflows[0].name}.num_rounds": 4})

    assert substance(run_kind(kind, 2, story)) == ran_through(kind)


def test_a_stop_trains_no_round_that_is_thrown_away():
    trained = Counter()

    def counting(weights, ctx):
        trained[ctx.round] += 1
        return train(weights, ctx)

    outcome = run(Swarm(num_rounds=9), train=counting, evaluate=None, story=lambda federation: stop_in(federation, 2))
    assert (rounds_of(outcome), trained) == ([0, 1, 2], {0: 3, 1: 3, 2: 3})
    assert [(event["kind"], event["round"]) for event in outcome.events][1:] == [("stopped", 2)]


def test_a_stop_before_the_start_waits_for_the_first_training_and_ends_only_that():
    async def story(federation):
        federation.stop_job()

    outcome = run(CrossSiteEval(evaluatees="@none"), Swarm(num_rounds=3), Cyclic(num_rounds=2), story=story)
    assert (outcome.error, rounds_of(outcome, 1), rounds_of(outcome, 2)) == (None, [0], [0, 1])


@pytest.mark.parametrize("crashed", [("server",), ("a",), ("server", *SITES)])
def test_a_stop_outlasts_a_restart(crashed):
    async def story(federation):
        await stop_in(federation, 1)
        federation.crash(*crashed)
        federation.start(*crashed)

    outcome = run(Swarm(num_rounds=9), story=story)
    assert (outcome.error, rounds_of(outcome)) == (None, [0, 1])


def test_a_stop_in_the_evaluation_changes_nothing_and_leaves_nothing_to_resume():
    async def story(federation):
        await federation.until(lambda: federation.ledger.workflow == 1)
        federation.stop_job()
        await ended(federation)
        with pytest.raises(JobStateError, match=r"has completed.*raise swarm.num_rounds"):
            federation.resume()

    outcome = run(Swarm(num_rounds=2), CrossSiteEval(), story=story)
    assert (outcome.error, list(outcome.workflows[1]["evaluations"])) == (None, list(SITES))


def failing_once_in(workflow):
    failures = [ValueError("once")]

    def failing(weights, ctx):
        score = evaluate(weights, ctx)
        if ctx.workflow == workflow and failures:
            raise failures.pop()
        return score

    return failing


def test_a_job_that_fails_after_a_stop_is_first_resumed_to_its_end_and_only_then_trains_on():
    async def story(federation):
        await stop_in(federation, 1)
        assert (await ended(federation)).error["workflow"] == "cross_site_eval"
        federation.resume()
        completed = await ended(federation)
        assert (completed.error, rounds_of(completed)) == (None, [0, 1])
        federation.resume()

    outcome = run(Swarm(num_rounds=4), CrossSiteEval(), evaluate=failing_once_in("cross_site_eval"), story=story)
    assert substance(outcome) == substance(run(Swarm(num_rounds=4), CrossSiteEval()))


@pytest.mark.parametrize("secure", [False, True])
def test_more_rounds_for_the_first_of_two_trainings_run_the_second_anew_even_if_it_had_failed(secure):
    def workflows(rounds):
        return Swarm(num_rounds=rounds), Swarm(num_rounds=2, **RANKED)

    async def story(federation):
        assert (await ended(federation)).error["workflow"] == "swarm1"
        federation.resume({"swarm.num_rounds": 2})
        assert (await ended(federation)).error is None
        federation.resume({"swarm.num_rounds": 3})

    outcome = run(*workflows(1), evaluate=failing_once_in("swarm1"), secure=secure, story=story)
    assert substance(outcome) == substance(run(*workflows(3), secure=secure))


def test_more_rounds_for_a_later_workflow_leave_an_earlier_stop_in_force():
    async def story(federation):
        federation.stop_job()
        await ended(federation)
        federation.resume({"cyclic.num_rounds": 2})

    outcome = run(Swarm(num_rounds=3), Cyclic(num_rounds=1), story=story)
    assert (outcome.error, rounds_of(outcome), rounds_of(outcome, 1)) == (None, [0], [0, 1])


@pytest.mark.parametrize("later", [CrossSiteEval, functools.partial(Cyclic, num_rounds=1)])
def test_a_reopened_job_that_fails_before_its_first_commit_keeps_its_scores_and_its_models(later):
    def failing(weights, ctx):
        assert ctx.round == 0
        return train(weights, ctx)

    async def story(federation):
        completed = await ended(federation)
        federation.resume({"swarm.num_rounds": 2})
        failed = await ended(federation)
        assert (failed.error["round"], failed.workflows, failed.models) == (1, completed.workflows, completed.models)
        assert not federation.ledger.unwritten()  # or a download would need checkpoints, and replace the sites' files

    run(Swarm(num_rounds=1, **RANKED), later(), train=failing, story=story)


def test_a_workflow_that_ended_under_the_first_release_is_not_reopened():
    async def story(federation):
        await ended(federation)
        federation.stored = stored = encode(structs.replace(federation.ledger, ends={}))
        with pytest.raises(JobStateError, match=r"ended under ccwf 0\.1\.0.*--from"):
            federation.resume({"swarm.num_rounds": 2})
        assert federation.stored == stored

    run(Swarm(num_rounds=1), story=story)


def test_without_evaluate_the_round_before_the_break_can_still_become_best():
    def scoring(weights, ctx):
        result = train(weights, ctx)
        return ccwf.Result(weights=result.weights, metrics={"goal": -abs(ctx.round - 3)}, scores_input=True)

    async def story(federation):
        assert (await ended(federation)).models["best"]["round"] == 1
        federation.resume({"swarm.num_rounds": 5})

    outcome = run(Swarm(num_rounds=3, **RANKED), train=scoring, evaluate=None, story=story)
    assert outcome.models["best"]["round"] == 2
    assert substance(outcome) == substance(run(Swarm(num_rounds=5, **RANKED), train=scoring, evaluate=None))


def test_a_job_that_patience_has_ended_goes_on_only_with_more_patience_and_keeps_its_count():
    async def story(federation):
        assert rounds_of(await ended(federation)) == [0, 1, 2]
        with pytest.raises(JobStateError, match=r"ended by itself after round 2.*raise swarm.patience too"):
            federation.resume({"swarm.num_rounds": 30})
        federation.resume({"swarm.patience": 4})

    outcome = run(Swarm(num_rounds=9, patience=2, **RANKED), params={"best_round": 0}, story=story)
    assert (rounds_of(outcome), outcome.models["best"]["round"]) == ([0, 1, 2, 3, 4], 0)


def test_patience_that_the_last_round_has_spent_ends_the_job_after_one_more():
    async def story(federation):
        await ended(federation)
        federation.resume({"swarm.num_rounds": 9})

    outcome = run(Swarm(num_rounds=3, patience=2, **RANKED), params={"best_round": 0}, story=story)
    assert rounds_of(outcome) == [0, 1, 2, 3]


def test_a_failed_job_can_be_ended_with_the_rounds_that_it_has_and_no_fewer():
    def diverging(weights, ctx):
        assert ctx.round < 2
        return train(weights, ctx)

    async def story(federation):
        assert (await ended(federation)).error["round"] == 2
        with pytest.raises(JobStateError, match="must be at least 2, since it has committed 2"):
            federation.resume({"swarm.num_rounds": 1})
        federation.resume({"swarm.num_rounds": 2})

    outcome = run(Swarm(num_rounds=9), CrossSiteEval(), train=diverging, story=story)
    assert substance(outcome) == substance(run(Swarm(num_rounds=2), CrossSiteEval()))


def test_with_min_clients_a_resume_goes_on_without_a_lost_site():
    async def story(federation):
        await federation.committed(0)
        federation.crash("c")
        assert (await ended(federation)).error["site"] == "c"
        federation.resume({"swarm.min_clients": 2})

    outcome = run(Swarm(num_rounds=4), story=story)
    assert (outcome.error, list(outcome.rounds[-1]["contributors"])) == (None, ["a", "b"])


class RelayClient(ccwf.ClientSideController):
    """It sums ahead of its loop and in each round, and makes no final commit."""

    async def run(self):
        sites = (await self.sum("sites", {"n": 1}))["n"]
        model = await self.starting_model(shared=True)
        for round in self.rounds:
            update = (await self.train(model, round)).model
            weights = await update.weights()
            total = await self.sum("model", {"shared": weights["shared"]})
            model = weights | {"shared": (total["shared"] / sites).astype(np.float32), "own.scale": np.ones(4, "f4")}
            if self.site == self.sites[0]:
                await self.commit(round, model)
                await self.send(self.sites, ("done", round), None)
            await self.receive(("done", round), self.sites[0])


class Relay(ccwf.ServerSideController):
    client = RelayClient


def test_a_workflow_of_the_jobs_own_is_stopped_reopened_and_recovered_like_a_built_in_one():
    async def story(federation):
        await stop_in(federation, 1)
        assert rounds_of(await ended(federation)) == [0, 1]
        federation.resume()
        assert rounds_of(await ended(federation)) == [0, 1, 2]
        federation.resume({"wf.num_rounds": 6})
        await federation.committed(3)
        federation.task_seconds["b"] = 1
        while not list((federation.directory / "a/recovery/outbox").glob("input-0-4-*")):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)  # by now round 4 has released its first slot, which a recovery asks for under "sites"
        federation.crash("b")
        federation.start("b")

    assert substance(run(Relay(num_rounds=3), story=story)) == substance(run(Relay(num_rounds=6)))


def test_the_warning_that_there_is_no_best_model_goes_once_more_rounds_bring_one():
    def scoring(weights, ctx):
        return ccwf.Result(weights=weights, metrics={"goal": 1}, scores_input=True)

    async def story(federation):
        assert "there is no best model" in str((await ended(federation)).warnings)
        federation.resume({"swarm.num_rounds": 2})

    outcome = run(Swarm(num_rounds=1, **RANKED), train=scoring, evaluate=None, story=story)
    assert outcome.models["best"]["round"] == 0
    assert "there is no best model" not in str(outcome.warnings)
