"""job.yaml's `weights.local`, in the in-memory engine."""

import asyncio
import random
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.trust.sealing import ProcessPair
from ccwf.workflow.context import derive_seed
from tests.support import personal
from tests.support.federation import SITES, run_job
from tests.support.network import Network
from tests.support.personal import BEST_ROUND, LOCAL, ROUNDS, assert_scores_as_recorded, fingerprint

KINDS = pytest.mark.parametrize("kind", [Swarm, Cyclic, FedAvg])


def run(*workflows, **options):
    code = {"model": personal.initial_model, "train": personal.train, "evaluate": personal.evaluate, "local": LOCAL}
    return run_job(*workflows, **code | options)


def training(kind=Swarm, **arguments):
    return kind(num_rounds=ROUNDS, key_metric="goal", **arguments)


def files_of(outcome):
    return lambda site, which: outcome.files[site][which]


def bytes_of(outcome):
    return {
        (site, which, name): value.tobytes()
        for site, files in outcome.files.items()
        for which, weights in files.items()
        for name, value in weights.items()
    }


@contextmanager
def recording():
    """All that any participant sends, before it is sealed."""
    sent = bytearray()
    seal = ProcessPair.seal
    control = Network.control

    def record_sealed(pair, lane, label, plain, *arguments, **keywords):
        sent.extend(bytes(label) + bytes(plain))
        return seal(pair, lane, label, plain, *arguments, **keywords)

    def record_control(network, sender, receiver, callback, site, data):
        sent.extend(data)
        control(network, sender, receiver, callback, site, data)

    with patch.object(ProcessPair, "seal", record_sealed), patch.object(Network, "control", record_control):
        yield sent


@KINDS
def test_each_sites_files_are_the_whole_models_that_it_scored_and_later_workflows_score_the_same(kind):
    outcome = run(training(kind), CrossSiteEval())
    assert outcome.error is None
    assert outcome.warnings == []
    assert_scores_as_recorded(outcome, files_of(outcome), SITES)
    for site in SITES:
        files = outcome.files[site]
        assert list(files["best"]) == ["first", "own.scale", "last"]
        assert list(files["best.shared"]) == ["first", "last"]
        row = outcome.workflows[1]["evaluations"][site]
        for which in ("last", "best"):
            assert row[which]["metrics"]["fingerprint"] == fingerprint(files[which])


def test_the_models_are_those_of_a_plain_loop():
    outcome = run(Swarm(num_rounds=3))
    models = {site: personal.initial_model(ccwf.Context()) for site in SITES}
    for round in range(3):
        for site, weights in models.items():
            seed = derive_seed(0, "swarm", round, site)
            personal.train(weights, ccwf.Context(site=site, sites=SITES, round=round, seed=seed))
        for name in ("first", "last"):
            mean = np.average([weights[name] for weights in models.values()], axis=0, weights=[1, 2, 3])
            for weights in models.values():
                weights[name] = mean.copy()
    for site, weights in models.items():
        for name, value in weights.items():
            np.testing.assert_allclose(outcome.files[site]["last"][name], value, rtol=1e-12)


class OpenClient(ccwf.ClientSideController):
    async def run(self):
        """Send everything that a workflow can get hold of, as plain arrays."""
        update = await self.train(await self.starting_model(), 0)
        models = [await self.starting_model(), await self.best_model(), await self.own_model(), update.model]
        await self.send(self.sites, "all", [await model.weights() for model in models])
        await self.gather("all", self.sites)


class Open(ccwf.ServerSideController):
    client = OpenClient
    task_name_prefix: str = "open"

    def needs(self):
        return {"train", "model", "own_model"}


@pytest.mark.parametrize("local", [LOCAL, []], ids=["local", "shared"])
@pytest.mark.parametrize(("kind", "size"), [(Swarm, 4), (Swarm, 9000), (Cyclic, 4), (FedAvg, 4)])
def test_no_value_of_a_local_tensor_is_ever_sent_and_without_local_all_are(kind, size, local):
    values = {personal.initial_model(ccwf.Context(params={"size": size}))["own.scale"][:2].tobytes()}

    def train(weights, ctx):
        result = personal.train(weights, ctx)
        values.add(weights["own.scale"][:2].tobytes())
        return result

    with recording() as sent:
        outcome = run(training(kind), CrossSiteEval(), Open(), train=train, local=local, params={"size": size})
    assert outcome.error is None
    found = sum(value in sent for value in values)
    # An aggregator's own update of a round does not travel.
    assert found == 0 if local else found >= len(values) - ROUNDS > ROUNDS
    assert (b"own.scale" in sent) == (not local)
    assert outcome.files["a"]["last"]["first"].tobytes() in sent


@KINDS
def test_faults_at_any_moment_leave_the_same_bytes_at_every_site(kind):
    calm = run(training(kind), CrossSiteEval())
    for seed in range(3):

        async def story(federation, rng=random.Random(seed)):  # noqa: B008
            for mark in sorted(rng.sample(range(len(calm.trace)), 3)):
                await federation.after_messages(mark)
                if not federation.over:
                    victims = rng.sample([*SITES, "server"], rng.choice([1, 1, 4]))
                    federation.crash(*victims)
                    await asyncio.sleep(rng.choice([0, 1]))
                    federation.start(*victims)

        outcome = run(training(kind), CrossSiteEval(), story=story, seed=seed)
        assert (outcome.error, outcome.warnings) == (None, [])
        assert bytes_of(outcome) == bytes_of(calm)
        assert outcome.workflows[1] == calm.workflows[1]


def test_a_site_keeps_only_the_states_that_a_result_may_need():
    kept = []

    async def story(federation):
        await federation.until(lambda: federation.over)
        kept.extend(sorted(path.name for path in federation.directory.glob("a/recovery/state-*")))

    run(Swarm(num_rounds=9, key_metric="goal"), story=story)
    assert kept == [f"state-v1-r{BEST_ROUND}", "state-v1-r8"]


def test_a_site_that_has_lost_them_stops_a_strict_job_and_a_resume_says_what_it_went_on_with():
    errors = []

    async def story(federation):
        await federation.committed(2)
        federation.crash("b")
        for path in federation.directory.glob("b/recovery/state-*"):
            path.unlink()
        federation.start("b")
        await federation.until(lambda: federation.over)
        errors.append(federation.events[-1].failure.message)
        federation.resume()

    outcome = run(Swarm(num_rounds=8, key_metric="goal"), story=story)
    assert "ctx.state (with its local tensors) of round" in errors[0]
    assert outcome.error is None
    assert {warning["site"] for warning in outcome.warnings} == {"b"}
    assert f"it has no local tensors from round {BEST_ROUND}" in outcome.warnings[-1]["message"]


def test_a_site_that_was_away_for_the_best_round_has_the_values_from_before_it_left():
    async def story(federation):
        await federation.committed(0)
        federation.crash("c")
        await federation.committed(3)
        federation.start("c")

    trained = {}

    def train(weights, ctx):
        result = personal.train(weights, ctx)
        trained[ctx.site, ctx.round] = weights["own.scale"].tolist()
        return result

    def evaluate(weights, ctx):
        return ccwf.Result(metrics={"goal": int(ctx.round == 2)})

    outcome = run(Swarm(num_rounds=60, key_metric="goal", min_clients=2), train=train, evaluate=evaluate, story=story)
    assert "c" in outcome.rounds[2]["absent"]
    took_part = [entry["round"] for entry in outcome.rounds if "c" in entry["contributors"]]
    assert outcome.files["c"]["best"]["own.scale"].tolist() == trained["c", max(r for r in took_part if r < 2)]
    assert outcome.files["c"]["last"]["own.scale"].tolist() == trained["c", 59]


def test_best_has_the_right_ones_where_training_scores_the_model_that_it_was_given():
    def train(weights, ctx):
        metrics = {"goal": int(ctx.round == BEST_ROUND + 1), "fingerprint": fingerprint(weights)}
        return ccwf.Result(weights=personal.train(weights, ctx).weights, metrics=metrics, scores_input=True)

    outcome = run(training(), train=train, evaluate=None)
    for site, score in outcome.rounds[BEST_ROUND]["scores"].items():
        assert fingerprint(outcome.files[site]["best"]) == score["metrics"]["fingerprint"]
    assert len(outcome.rounds[BEST_ROUND]["scores"]) == len(SITES)


def test_a_site_that_never_trains_has_its_own_first_values():
    def model(ctx):
        return personal.initial_model(ctx) | {"own.scale": np.full(4 + len(ctx.site), 5.0)}

    sites = ("a", "bb", "ccc")
    outcome = run(Swarm(num_rounds=2, train_clients=["a", "bb"]), sites=sites, model=model, evaluate=None)
    assert outcome.warnings == []
    assert outcome.files["ccc"]["last"]["own.scale"].tolist() == [5] * 7
    assert outcome.files["bb"]["last"]["own.scale"].shape == (6,)  # so a head may have each site's own classes


def test_a_list_keeps_its_order_and_a_difference_is_added_to_the_sites_own_values():
    def train(weights, ctx):
        assert [value.shape for value in weights.values()] == [(1,), (2,), (3,)]
        rank = ctx.sites.index(ctx.site)
        return ccwf.Result(weights=[np.full(size, rank) for size in (1, 2, 3)], difference=True)

    def model(ctx):
        return [np.zeros(size) for size in (1, 2, 3)]

    outcome = run(Swarm(num_rounds=2), model=model, train=train, evaluate=None, local=["1"])
    assert [value.tolist() for value in outcome.files["c"]["last"].values()] == [[2], [4, 4], [2, 2, 2]]


@pytest.mark.parametrize("sent", ["first", "own.scale"])
def test_an_update_may_leave_out_either_kind(sent):
    def train(weights, ctx):
        return ccwf.Result(weights={sent: weights[sent] + 1})

    outcome = run(Swarm(num_rounds=2), train=train)
    assert outcome.error is None
    for name, first in personal.initial_model(ccwf.Context()).items():
        np.testing.assert_allclose(outcome.files["b"]["last"][name], first + 2 * (name == sent))


def test_a_refused_update_leaves_them_as_they_were():
    given = {}

    def train(weights, ctx):
        given[ctx.site, ctx.round] = weights["own.scale"].tolist()
        result = personal.train(weights, ctx)
        if (ctx.site, ctx.round) == ("b", 1):
            weights["own.scale"][0] = np.nan
        return result

    outcome = run(Swarm(num_rounds=3, min_clients=2), train=train)
    assert "'own.scale' holds NaN" in outcome.rounds[1]["absent"]["b"]
    assert given["b", 0] != given["b", 1] == given["b", 2]


@pytest.mark.parametrize(
    ("local", "problem"),
    [
        (["own.*", "own.scal"], "pattern 'own.scal', which matches no tensor of the model. Did you mean 'own.scale'?"),
        (["?*"], "pattern '?*', which matches every tensor"),
        (["*st", "own*"], "weights.local has '*st', 'own*', which leave no tensor to be shared"),
    ],
)
def test_a_pattern_that_matches_nothing_or_everything_is_named(local, problem):
    assert problem in run(Swarm(), local=local).error["message"]


def test_a_workflow_cannot_bring_values_of_its_own_for_them():
    class InventingClient(ccwf.ClientSideController):
        async def run(self):
            await self.train(personal.initial_model(ccwf.Context()), 0)

    class Inventing(ccwf.ServerSideController):
        client = InventingClient
        task_name_prefix: str = "inventing"

    assert "the workflow has put 'own.scale' into a model" in run(Inventing()).error["message"]


def test_a_score_does_not_overtake_the_rounds_training_while_that_fetches_its_model():
    class HastyClient(ccwf.ClientSideController):
        async def run(self):
            here = await self.starting_model()
            await self.send(self.sites, "model", {"model": here})
            [far, *_] = [site for site in self.sites if site != self.site]
            remote = (await self.receive("model", far))["model"]
            _, score = await asyncio.gather(self.train(remote, 0), self.evaluate(here, 0))
            await self.send("a", "score", score)
            if self.site == "a":
                await self.commit(0, here, ccwf.Round(scores=await self.gather("score", self.sites)), final=True)
            await asyncio.Event().wait()

    class Hasty(ccwf.ServerSideController):
        client = HastyClient
        task_name_prefix: str = "hasty"

    outcome = run(Hasty(), model=lambda ctx: personal.initial_model(ctx) | {"last": np.zeros(9000)})
    for site in SITES:
        assert fingerprint(outcome.files[site]["last"]) == outcome.rounds[0]["scores"][site]["metrics"]["fingerprint"]


@KINDS
def test_large_frozen_tensors_of_both_kinds_are_in_the_whole_models_after_a_restart(kind):
    frozen = {"base": np.arange(9000.0), "own.base": np.arange(9000.0) + 0.5}

    def train(weights, ctx):
        result = personal.train(weights, ctx)
        return replace(result, weights={name: weights[name] for name in weights.keys() - frozen.keys()})

    async def story(federation):
        await federation.committed(2)
        federation.crash("b")
        federation.start("b")

    def model(ctx):
        return frozen | personal.initial_model(ctx)

    with recording() as sent:
        outcome = run(training(kind), CrossSiteEval(), model=model, train=train, story=story)
    assert outcome.error is None
    assert_scores_as_recorded(outcome, files_of(outcome), SITES)
    assert [value[:4].tobytes() in sent for value in frozen.values()] == [True, False]
    for site, row in outcome.workflows[1]["evaluations"].items():
        assert row["best"]["metrics"]["fingerprint"] == fingerprint(outcome.files[site]["best"])


@pytest.mark.parametrize(
    ("sizes", "warning"),
    [
        ({"base": 9000}, None),
        ({"own.base": 9000}, None),
        ({"head": 20}, "'head', so the job's models keep the first values"),
        ({"head": 9000, "trained": 9001}, "'head', so the job's models keep the first values"),
        ({"base": 9000, "bn.running_var": 4}, "'bn.running_var', so the job's models keep the first values"),
        ({"base": 9000, "own.head": 20}, "'own.head', so the sites' models do not have what training makes"),
    ],
)
def test_left_out_tensors_get_a_warning_unless_they_are_a_frozen_base(sizes, warning):
    def model(ctx):
        return personal.initial_model(ctx) | {name: np.ones(size) for name, size in sizes.items()}

    def train(weights, ctx):
        returned = weights.keys() - (sizes.keys() - {"trained"})
        return ccwf.Result(weights={name: weights[name] + 1 for name in returned}, examples=1)

    outcome = run(Swarm(num_rounds=1), model=model, train=train, evaluate=None)
    assert outcome.error is None
    found = [entry["message"].startswith(f"updates leave out {warning}") for entry in outcome.warnings]
    assert found == ([True] if warning else [])
