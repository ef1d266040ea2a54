"""What a curious site, with the server's help, can learn of another's update in the in-memory engine.

Each attack is made twice: it fails against the engine as it is, and succeeds once its rule is taken out. The site `a`
attacks, and `d` is its victim.
"""

import asyncio
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.controllers import Swarm
from ccwf.errors import ProtocolError
from ccwf.runtime import result_writer
from ccwf.runtime.checkpoints import Checkpoints
from ccwf.runtime.role import JobRole
from ccwf.runtime.secure_rounds.agreement import Agreement
from ccwf.runtime.secure_rounds.masked_round import MaskedRound
from ccwf.runtime.secure_rounds.secure_steps import SecureSteps
from ccwf.runtime.secure_rounds.stored_updates import StoredUpdates
from ccwf.runtime.shards.spreading import Spreading
from ccwf.runtime.sums import outbox, summer
from ccwf.runtime.sums.pads import Pads
from ccwf.runtime.sums.rings import Ring
from ccwf.runtime.sums.slots import SumHistory
from ccwf.runtime.sums.sum_messages import SumMessages
from ccwf.site.job_records import SiteJobRecords
from ccwf.tensors.model import model_of
from ccwf.tensors.packed import pack
from ccwf.tensors.shards.dealing import as_model
from tests.support.federation import run_job

SITES = "abcd"
SIZE = 2000
CHANGES = dict(zip(SITES, np.random.default_rng(0).normal(size=(4, SIZE)).astype(np.float32), strict=True))
PATIENT = np.random.default_rng(1).normal(size=SIZE).astype(np.float32) / 10
NOISE = 0.15  # a cosine that chance stays below: it is over 6 standard deviations

with_and_without_the_rule = pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "rule taken out"])


def alive(ctx=None):
    return {"w": np.full(SIZE, 20, np.float32)}


def dead():
    return {"w": -alive()["w"]}


def train(weights, ctx):
    """As behind a ReLU, weights below 0 get no gradient."""
    return ccwf.Result(weights={"w": weights["w"] + CHANGES[ctx.site] * (weights["w"] > 0)}, examples=1)


def run(*workflows, train=train, **options):
    return run_job(*workflows or [Swarm(num_rounds=1)], sites=SITES, model=alive, train=train, secure=True, **options)


def cosine(first, second):
    return abs(first @ second) / np.linalg.norm(first) / np.linalg.norm(second)


def add_masked(updates):
    """What an owner gets by adding the masked vectors, whatever their contexts."""
    return np.sum([update.masked.view("<i4") for update in updates], axis=0, dtype=np.int32).astype(float)


@pytest.fixture
def totals(monkeypatch):
    """The sum of the sites' changes in each round that `a` saw to its end."""
    seen = []
    aggregate = ccwf.ClientSideController.aggregate_in_shards

    async def watched(self, update, owners, model, **options):
        made = await aggregate(self, update, owners, model, **options)
        if self.site == "a":
            seen.append((await made[0].weights())["w"].astype(float) - (await model.weights())["w"])
        return made

    monkeypatch.setattr(ccwf.ClientSideController, "aggregate_in_shards", watched)
    return seen


def test_the_pads_that_one_site_knows_uncover_no_other_sites_update(released):
    assert run().error is None
    own, *others = sorted(released.updates)
    for update, seeds in zip(others, own.pads.with_later, strict=True):
        Pads([], [seeds], {}).mask(update.masked, Ring(32), own.context)
        assert cosine(add_masked([update]), CHANGES[update.site]) < NOISE
        assert cosine(update.plain.view("<i4").astype(float), CHANGES[update.site]) > 0.999
    assert cosine(add_masked(others), sum(CHANGES[site] for site in "bcd")) > 0.999


# One cohort, and the same contributors.


@with_and_without_the_rule
@pytest.mark.parametrize("how", ["participating_clients", "train_clients", "no examples"])
def test_no_round_is_run_without_a_site_that_was_in_another(guarded, how, totals, monkeypatch):
    def runs_dry(weights, ctx):
        return ccwf.Result(weights=weights, examples=0) if (ctx.site, ctx.round) == ("d", 1) else train(weights, ctx)

    if not guarded:
        monkeypatch.setattr(outbox, "_check_cohort", lambda journal, cohort: None)
        monkeypatch.setattr(outbox, "_check_contribution", lambda journal, has_data: None)
    monkeypatch.setattr("ccwf.runtime.site_role.check_plans", lambda *arguments: None)  # which refuses before the start
    if how == "no examples":
        outcome = run(Swarm(num_rounds=2), train=runs_dry)
    else:
        outcome = run(Swarm(num_rounds=1), Swarm(num_rounds=1, **{how: ["a", "b", "c"]}))
    if guarded:
        assert len(totals) == 1
        assert "difference of two" in outcome.error["message"]
    else:
        assert cosine(4 * totals[0] - 3 * totals[1], CHANGES["d"]) > 0.999


def test_a_view_without_one_site_is_refused(released):
    async def story(federation):
        await asyncio.sleep(5)
        role = federation.roles["d"]
        with pytest.raises(ProtocolError, match="other participants"):
            await role._enter(structs.replace(role._parts.view, number=99, live=("a", "b", "d")))
        assert not released.inputs

    assert run(story=story, task_seconds=dict.fromkeys(SITES, 10)).error is None


@with_and_without_the_rule
def test_a_site_cannot_be_told_that_the_cohort_is_itself_and_the_colluders(guarded, totals, released, monkeypatch):
    """The job was signed for four sites. The server runs it with `d` and the colluders `a` and `b`."""
    init = JobRole.__init__

    def with_the_signed_plan(self, setup):
        init(self, setup)
        if self._site == "d":
            self._plans = [structs.replace(plan, participants=tuple(SITES)) for plan in self._plans]

    if guarded:
        monkeypatch.setattr(JobRole, "__init__", with_the_signed_plan)
    outcome = run(Swarm(num_rounds=1, participating_clients=["a", "b", "d"]))
    if guarded:
        assert "not those of the signed job" in outcome.error["message"]
        assert not released.inputs
    else:
        assert cosine(3 * totals[0] - CHANGES["a"] - CHANGES["b"], CHANGES["d"]) > 0.999


class FalsyWeights(dict):
    """Site weights that a check for them overlooks."""

    def __bool__(self):
        return False


@with_and_without_the_rule
def test_tiny_site_weights_cannot_leave_one_sites_update_as_the_mean(guarded, totals, released, monkeypatch):
    """`ccwf check` refuses them in a job's file. Here they come from a workflow's code."""
    tiny = {"a": 1e-9, "b": 1e-9, "c": 1e-9}
    average = SecureSteps.average

    def weighted(self, request, *rest):
        return average(self, request._replace(site_weights=tiny if guarded else FalsyWeights(tiny)), *rest)

    monkeypatch.setattr(SecureSteps, "average", weighted)
    outcome = run()
    if guarded:
        assert "takes no site_weights" in outcome.error["message"]
        assert not released.inputs
    else:
        assert cosine(totals[0], CHANGES["d"]) > 0.999


# One input for each slot, and a journal that only moves forward.


def attack_with_one_more_patient(harm, *, after_commit=False):
    """Once round 0 has been summed, `d` gains a patient, and all start that round again after `harm` has been done."""
    gained = []

    def with_the_patient(weights, ctx):
        return train({"w": weights["w"] + PATIENT * (ctx.site in gained)}, ctx)

    async def story(federation):
        await asyncio.sleep(25)  # the first model and the training have taken 10 s each, and the scoring is under way
        before = federation.stored
        if after_commit:
            await federation.committed(0)
            await asyncio.sleep(5)
        federation.crash(*SITES, "server")
        gained.append("d")
        federation.stored = before
        federation.events[:] = [event for event in federation.events if not isinstance(event, ccwf.RoundFinished)]
        harm(federation.directory)
        federation.start(*SITES, "server")

    return run(
        Swarm(num_rounds=1 + after_commit),
        train=with_the_patient,
        evaluate=lambda weights, ctx: ccwf.Result(metrics={"m": 1}, examples=1),
        task_seconds=dict.fromkeys(SITES, 10),
        story=story,
    ).error


def forget_what_was_released(monkeypatch):
    monkeypatch.setattr(StoredUpdates, "_read", lambda self, key, base: (None, None))
    for module in (outbox, summer):
        monkeypatch.setattr(module, "is_released", lambda slot, latest: False)


@with_and_without_the_rule
def test_a_restart_repeats_the_stored_update_under_new_pads(guarded, totals, released, monkeypatch):
    if not guarded:
        forget_what_was_released(monkeypatch)
    assert attack_with_one_more_patient(lambda folder: None) is None
    if guarded:
        assert np.array_equal(totals[0], totals[1])
        first, second = (update for update in released.updates if update.site == "d")
        assert cosine(add_masked([first]), add_masked([second])) < NOISE
        released.check_nothing_was_given_twice()
    else:
        assert cosine(totals[1] - totals[0], PATIENT) > 0.999
        with pytest.raises(AssertionError, match="a slot got two inputs"):
            released.check_nothing_was_given_twice()


def delete_job(folder):
    for site in SITES:
        SiteJobRecords(lambda site: folder / site).clear(site)


@with_and_without_the_rule
@pytest.mark.parametrize("rollback", [False, True], ids=["delete_job", "rollback"])
def test_no_new_update_replaces_one_that_is_gone(guarded, rollback, totals, released, monkeypatch):
    if not guarded:
        forget_what_was_released(monkeypatch)
    error = attack_with_one_more_patient((lambda folder: None) if rollback else delete_job, after_commit=rollback)
    if guarded:
        assert "of round 0 is gone" in error["message"]
        assert (len(totals), len(released.updates)) == (1, 4)
        released.check_nothing_was_given_twice()
    else:
        assert cosine(totals[1] - totals[0], PATIENT) > 0.999


@with_and_without_the_rule
def test_a_site_that_has_lost_its_journal_is_refused(guarded, totals, released, monkeypatch):
    if not guarded:  # the others' contexts would refuse the new peaks too
        monkeypatch.setattr(outbox, "_check_peers", lambda pinned, peers: None)
        monkeypatch.setattr(outbox, "_check_context", lambda *arguments: None)
    error = attack_with_one_more_patient(lambda folder: shutil.rmtree(folder / "d"))
    if guarded:
        assert (error["site"], "has lost the job's sums.jsonl" in error["message"]) == ("d", True)
        assert len(released.updates) == 4
    else:
        assert cosine(totals[1] - totals[0], PATIENT) > 0.999


# Pads that depend on what a site was told.


def adder_goes_on(monkeypatch, change_figures=lambda site, totals: None):
    """Make `a` overlook that contexts differ, and tell all sites totals that they accept."""
    take_vector = SumMessages.take_vector
    decode = summer.Summer._decode

    async def without_context(self, step, sender, size):
        return b"", (await take_vector(self, step, sender, size))[1]

    async def made_up(self, total, encoding, arrays):
        totals = await decode(self, total, encoding, arrays)
        totals = {name: np.full_like(array, 4) for name, array in totals.items()}
        if "peaks" in totals:
            totals["peaks"] *= 5
            totals["votes"][:, :-1] = 0
            change_figures(self._messenger.site, totals)
        return totals

    monkeypatch.setattr(SumMessages, "take_vector", without_context)
    monkeypatch.setattr(summer.Summer, "_decode", made_up)


def kill_the_model_of_b_and_c(monkeypatch):
    receive = Spreading.receive

    async def forged(self, announcement):
        model = await receive(self, announcement)
        return model if self._messenger.site == "d" else pack(dead())

    monkeypatch.setattr(Spreading, "receive", forged)


class HandingOutClient(ccwf.ClientSideController):
    async def run(self):
        if self.site == "a":
            await self.send(["a", "d"], "model", ccwf.Model(alive()))
            await self.send(["b", "c"], "model", ccwf.Model(dead()))
        model = await self.receive("model", "a")
        update = await self.train(model, 0)
        if self.settings.averages:
            await self.aggregate_in_shards(update, ["a"], model)
        else:
            change = (await update.model.weights())["w"] - (await model.weights())["w"]
            await self.sum("gradient", {"w": np.int64(change * 1000)})


class HandingOut(ccwf.ServerSideController):
    client = HandingOutClient
    averages: bool = True


def test_sites_that_were_given_different_starting_models_do_not_train(released, monkeypatch):
    kill_the_model_of_b_and_c(monkeypatch)
    assert "the starting model at" in run(train=lambda weights, ctx: 1 / 0).error["message"]
    assert not released.inputs


@with_and_without_the_rule
@pytest.mark.parametrize("came_by", ["starting_model", "receive"])
def test_a_dead_model_for_the_others_gives_noise_and_not_one_sites_update(guarded, came_by, released, monkeypatch):
    kill_the_model_of_b_and_c(monkeypatch)
    adder_goes_on(monkeypatch)
    monkeypatch.setattr(Agreement, "compare", lambda *arguments: asyncio.sleep(0))
    if not guarded:
        monkeypatch.setattr(SumHistory, "add_model", lambda *arguments: None)
    run(Swarm(num_rounds=1) if came_by == "starting_model" else HandingOut(), disk_seconds=dict.fromkeys(SITES, 0.01))
    assert len(released.updates) == 4
    own = min(released.updates).plain.view("<i4")
    found = cosine(add_masked(released.updates) - own, CHANGES["d"])
    assert found < NOISE if guarded else found > 0.999


@with_and_without_the_rule
def test_a_workflows_own_sum_is_bound_to_the_model_that_it_trained_on(guarded, monkeypatch):
    sent = []
    send_vector = SumMessages.send_vector

    async def watched(self, step, context, vector, **options):
        if step == "masked input":
            sent.append(vector.view("<i8").copy())
        await send_vector(self, step, context, vector, **options)

    monkeypatch.setattr(SumMessages, "send_vector", watched)
    adder_goes_on(monkeypatch)
    if not guarded:
        monkeypatch.setattr(SumHistory, "add_model", lambda *arguments: None)
    run(HandingOut(averages=False))
    assert len(sent) == 4
    found = cosine(np.sum(sent, axis=0) - CHANGES["a"] * 1000.0, CHANGES["d"])
    assert found < NOISE if guarded else found > 0.999


@pytest.mark.parametrize("scored_in", [0, 1], ids=["another round", "the sum's round"])
def test_scores_of_different_models_do_not_add_up(scored_in):
    class Client(ccwf.ClientSideController):
        async def run(self):
            score = await self.evaluate(alive() if self.site == "d" else dead(), scored_in)
            await self.sum_scores("scores", {"score": score}, 1)

    class Server(ccwf.ServerSideController):
        client = Client

    error = run(Server(num_rounds=2), evaluate=lambda weights, ctx: ccwf.Result(metrics={"m": 1}, examples=1)).error
    assert (error["site"], "was given another model" in error["message"]) == ("d", True)


@with_and_without_the_rule
def test_a_coarse_scale_for_the_others_gives_noise_and_not_one_sites_update(guarded, released, monkeypatch):
    def coarse(site, totals):
        totals["peaks"] *= 1 if site == "d" else 1e20

    adder_goes_on(monkeypatch, coarse)
    if not guarded:
        monkeypatch.setattr(summer, "pad_context", lambda context, origin: b"the same whatever a site was told")
    run(disk_seconds=dict.fromkeys(SITES, 0.01))
    assert len(released.updates) == 4
    found = cosine(add_masked(released.updates), CHANGES["d"])
    assert found < NOISE if guarded else found > 0.999


@with_and_without_the_rule
def test_a_site_that_is_told_too_small_a_peak_fails_and_cannot_be_asked_again(guarded, released, monkeypatch):
    """Each failure would tell the adder on which side of its number the site's peak lies."""
    asked = []

    def too_small(site, totals):
        if site == "d":
            asked.append(site)
            totals["peaks"] /= 10

    async def story(federation):
        await federation.until(lambda: federation.over)
        failure = federation.outcome().error
        assert (failure["site"], "is less than this site's own" in failure["message"]) == ("d", True)
        federation.resume()

    adder_goes_on(monkeypatch, too_small)
    monkeypatch.setattr("ccwf.runtime.shards.integer_round.IntegerRound._take_shard", lambda *a: asyncio.Event().wait())
    if not guarded:
        monkeypatch.setattr(outbox.Outbox, "refuse_for_good", lambda self: None)
    error = run(story=story).error
    assert "d" not in [update.site for update in released.updates]
    assert len(asked) == (1 if guarded else 2)
    assert not guarded or "joins no more of its sums" in error["message"]


@with_and_without_the_rule
def test_a_site_that_has_accepted_a_total_cannot_be_tried_with_smaller_ones(guarded, monkeypatch):
    """The adder counts down from view to view. The first total on which `d` fails would give its examples away."""

    def run_and_count_down(examples):
        claims = iter(range(9, 0, -1))
        errors = []

        def smaller(site, totals):
            totals["peaks"] *= 1e3
            totals["weight"][...] = next(claims) if site == "d" else 1e3

        def with_examples(weights, ctx):
            return ccwf.Result(weights={"w": weights["w"] + 1}, examples=examples if ctx.site == "d" else 1)

        async def story(federation):
            for _ in range(3):
                await federation.until(lambda: federation.over)
                errors.append(federation.outcome().error["message"])
                federation.resume()

        with monkeypatch.context() as patches:
            adder_goes_on(patches, smaller)
            if not guarded:
                patches.setattr(outbox, "_check_context", lambda *arguments: None)
            run(train=with_examples, story=story, disk_seconds=dict.fromkeys(SITES, 0.01))
        return ["less than this site's own" in error for error in errors]

    assert run_and_count_down(2) == [False, False, False]
    assert run_and_count_down(8) == [False, False, not guarded]


class ClippingClient(ccwf.ClientSideController):
    async def run(self):
        model = await self.starting_model(shared=True)
        if self.site == "a":
            await self.send(["a", "b", "c"], "clip_norm", 1e-9)
            await self.send(["d"], "clip_norm", 1e9)
        clip_norm = await self.receive("clip_norm", "a")
        await self.aggregate_in_shards(await self.train(model, 0), ["a"], model, clip_norm=clip_norm)


class Clipping(ccwf.ServerSideController):
    client = ClippingClient


@with_and_without_the_rule
def test_a_tiny_clip_norm_for_the_others_gives_noise_and_not_one_sites_update(guarded, released, monkeypatch):
    adder_goes_on(monkeypatch)
    if not guarded:
        sum_from_update = summer.Summer.sum_from_update
        monkeypatch.setattr(summer.Summer, "sum_from_update", lambda *given, **settings: sum_from_update(*given))
    run(Clipping(), disk_seconds=dict.fromkeys(SITES, 0.01))
    assert len(released.updates) == 4
    found = cosine(add_masked(released.updates), CHANGES["d"])
    assert found < NOISE if guarded else found > 0.999


# One model for all.


class SummingClient(ccwf.ClientSideController):
    async def run(self):
        total = await self.sum("changes", {"w": CHANGES[self.site]})
        if self.site == "a":
            await self.commit(0, total)


class Summing(ccwf.ServerSideController):
    client = SummingClient


def test_a_site_that_names_different_models_for_its_commit_is_caught(monkeypatch):
    assert run(Summing()).model()["w"] == pytest.approx(sum(CHANGES.values()), abs=1e-6)
    agree = SecureSteps._agree_on_proposal

    def lied_to(self, sender, round, digest):
        return agree(self, sender, round, bytes(32) if self._messenger.site == "d" else digest)

    monkeypatch.setattr(SecureSteps, "_agree_on_proposal", lied_to)
    outcome = run(Summing())
    assert "a has named different models to different sites" in outcome.error["message"]
    assert not any(outcome.files.values())


@with_and_without_the_rule
@pytest.mark.parametrize("last_round", [False, True])
def test_two_versions_of_a_shard_are_caught_before_any_site_goes_on(guarded, last_round, monkeypatch):
    """The leader `a` gives `d` another sum than the rest, and has no complaint about anybody's digest."""
    reduce_and_gather = MaskedRound._reduce_and_gather
    compare = Agreement.compare
    take = Agreement._take
    trained = []
    agreed = set()

    def forged(self, shards, reduced, placer):
        def place_zeros(piece, offered, *rest, **options):
            return placer.place(piece, as_model(np.zeros(piece.length, np.uint8)), *rest, **options)

        return reduce_and_gather(self, shards, reduced, Mock(place=place_zeros) if self._site == "d" else placer)

    async def colluding(self, digests, *words):
        if self._messenger.site == "a":  # it tells each site that site's own digests
            for site in "bcd":
                await self._messenger.send(
                    [site], "digests of the model", await take(self, "digests of the model", site), ""
                )
        elif guarded:
            await compare(self, digests, *words)
        else:  # as if only the leader compared
            await compare(
                Agreement(self._messenger, self._tracker, ["a", self._messenger.site], "model"), digests, *words
            )

    def counted(weights, ctx):
        trained.append(ctx.round)
        return train(weights, ctx)

    monkeypatch.setattr(MaskedRound, "_reduce_and_gather", forged)
    monkeypatch.setattr(Agreement, "compare", colluding)
    monkeypatch.setattr(SumHistory, "add_model", lambda *arguments: None)  # or the next sum would catch it too
    monkeypatch.setattr(outbox.Outbox, "note_agreement", lambda self, agreement: agreed.add(agreement))
    outcome = run(Swarm(num_rounds=1 if last_round else 2), train=counted)
    if guarded:
        assert "different parts of the model to different sites" in outcome.error["message"]
        assert (set(trained), outcome.rounds, any(outcome.files.values())) == ({0}, [], False)
    else:
        assert outcome.rounds
        assert len([agreement for agreement in agreed if agreement.round == 0]) == 2


@with_and_without_the_rule
@pytest.mark.parametrize("workflow", [Swarm(num_rounds=1), Summing()], ids=["swarm", "a model made of a sum"])
def test_a_result_site_writes_no_model_but_the_one_that_all_agreed_on(guarded, workflow, monkeypatch):
    fetch_own = Checkpoints.fetch_own

    async def forged(self, ref):
        checkpoint, contents = await fetch_own(self, ref)
        return replace(checkpoint, model=model_of(pack(dead()))) if self._site == "d" else checkpoint, contents

    monkeypatch.setattr(Checkpoints, "fetch_own", forged)
    if not guarded:
        monkeypatch.setattr(result_writer, "check_result", lambda *arguments: None)
    outcome = run(workflow)
    assert bool(outcome.files["d"]) != guarded
    assert not guarded or "is not the one that all sites have agreed on" in outcome.error["message"]
