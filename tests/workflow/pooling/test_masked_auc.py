"""What the sums of an AUC show: no label beside a score, no site's counts, and no finer bins than accuracy takes."""

import asyncio
import math

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.errors import ProtocolError
from ccwf.runtime.messenger import Messenger
from ccwf.runtime.scores.pooler import Pooler
from ccwf.runtime.scores.pooling_sums import PoolingSums
from ccwf.runtime.sums.pads import Pads
from ccwf.workflow.pooling.histograms import Histogram
from ccwf.workflow.pooling.parts import Part
from ccwf.workflow.pooling.ranks import pool_aucs
from ccwf.workflow.value_codec import to_bytes
from tests.support.federation import run_job
from tests.workflow.pooling.test_in_workflows import LABELS, evaluate, scores_at, train, true_auc


def sums_of(labels, scores, tampered=lambda step, counts: counts):
    """Each sum that a site on its own makes for an AUC."""
    sums = []

    async def add(counts):
        sums.append(counts)
        return tampered(len(sums), counts)

    asyncio.run(pool_aucs([Histogram.of(labels, scores).to_bytes()], add))
    return sums


@pytest.mark.parametrize("cases", [30, 20_000])
def test_of_all_the_numbers_in_the_sums_only_one_depends_on_which_case_has_which_label(cases):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=cases)
    labels = scores + rng.normal(size=cases) > 0
    own, shuffled = (np.concatenate(sums_of(given, scores)) for given in (labels, rng.permutation(labels)))
    assert (own != shuffled).sum() == 1


def test_with_many_cases_the_last_bins_to_be_split_still_hold_many():
    rng = np.random.default_rng(0)
    *_, finest, _ = sums = sums_of(rng.random(30_000) < 0.5, rng.random(30_000))
    assert np.median(finest[finest > 0]) >= 10
    assert sum(int((counts == 1).sum()) for counts in sums[1:-1]) < 30


def test_tied_scores_take_few_sums():
    assert len(sums_of(np.arange(3000) % 2 == 0, np.arange(3000) // 4 / 7)) <= 11


@pytest.mark.parametrize("step", [1, 2])
def test_totals_that_do_not_add_up_are_refused(step):
    with pytest.raises(ProtocolError, match="do not add up"):
        sums_of(LABELS["a"], scores_at("a", 1), lambda now, counts: counts + (now == step))


@pytest.fixture
def received(monkeypatch):
    """Each message from b that another process has opened."""
    messages = []
    open_message = Messenger.open

    async def watched(self, message):
        sender, value = await open_message(self, message)
        if sender == "b" and self.site != "b":
            messages.append((message.body, value))
        return sender, value

    monkeypatch.setattr(Messenger, "open", watched)
    return messages


def shows_bins_of_b(received):
    """Whether b has sent a whole histogram, or the first counts of its own cases."""
    wholes = [Histogram.of(LABELS["b"], scores_at("b", rounds)).to_bytes() for rounds in (0, 1)]
    vectors = [value.view("<u8") for _, value in received if isinstance(value, np.ndarray)]
    has_whole = any(whole in body for whole in wholes for body, _ in received)
    return has_whole or any(vector[:2].tolist() == [10, 20] for vector in vectors)


@pytest.mark.parametrize("workflow", [Swarm(), Swarm(shards="all"), Swarm(min_clients=2), Cyclic(), FedAvg()])
def test_nobody_gets_a_sites_bins(workflow, received):
    outcome = run_job(workflow, CrossSiteEval(evaluatees="@none"), train=train, evaluate=evaluate, records=True)
    assert outcome.rounds[0]["metrics"]["auc"] == pytest.approx(true_auc(1))
    assert not shows_bins_of_b(received)
    assert any(entry.kind == "masked input" and entry.about.startswith("masked counts") for entry in outcome.sent["b"])


@pytest.mark.parametrize(
    "taken_out", [(Pads, "mask", lambda *arguments: None), (Messenger, "without_histograms", lambda self, score: score)]
)
def test_without_the_masks_or_the_tickets_a_site_does_get_them(taken_out, received, monkeypatch):
    monkeypatch.setattr(*taken_out)
    run_job(Swarm(), evaluate=evaluate, train=train)
    assert shows_bins_of_b(received)


@pytest.mark.parametrize(("sites", "scoring"), [("abc", "bc"), ("ab", "ab")])
def test_two_sites_pool_an_auc_without_sending_a_histogram(sites, scoring, received):
    outcome = run_job(CrossSiteEval(evaluators=list(scoring), evaluatees="@none"), sites=sites, evaluate=evaluate)
    assert outcome.workflows[0]["pooled"]["last"]["auc"] == pytest.approx(true_auc(0, scoring))
    assert not shows_bins_of_b(received)


def test_an_asker_that_names_fewer_sites_cannot_get_the_masks_left_off(received, monkeypatch):
    send = Messenger.send

    async def naming_only_b(self, to, topic, value, *rest, **options):
        await send(self, to, topic, (*value[:3], ["b"]) if topic == "pool" else value, *rest, **options)

    monkeypatch.setattr(Messenger, "send", naming_only_b)
    assert run_job(FedAvg(), train=train, evaluate=evaluate).rounds[0]["metrics"]["auc"] == pytest.approx(true_auc(1))
    assert not shows_bins_of_b(received)


def test_a_score_in_a_committed_state_has_no_histogram():
    histogram = Histogram.of(LABELS["b"], scores_at("b", 0)).to_bytes()
    score = ccwf.Score(30, {"auc": 0.5}, pooled={"auc": Part("auc", 30, histogram)})
    assert histogram[4:40] not in to_bytes({"kept": score}, "the committed state")[0]


def test_in_a_cycle_the_round_before_has_the_auc_of_the_one_site_that_was_given_its_model():
    outcome = run_job(Cyclic(num_rounds=2, key_metric="auc"), train=train)
    assert outcome.rounds[0]["metrics"]["auc"] == pytest.approx(true_auc(1, "a"))


def never_the_same(weights, ctx):
    labels = np.arange(6) % 2
    return ccwf.Result(examples=6, metrics={"auc": ccwf.AUC(labels, labels + np.random.default_rng().random(6) / 2)})


@pytest.mark.parametrize("fault", ["restart", "loss", "freeze"])
def test_a_job_outlives_a_site_that_fails_in_the_middle_of_a_sum(fault, monkeypatch):
    struck = asyncio.Event()
    take = PoolingSums._take

    async def stuck_once(self, topic, sender, size):
        value = await take(self, topic, sender, size)
        if self._messenger.site == "d" and not struck.is_set():
            struck.set()
            await asyncio.sleep(1000)
        return value

    async def story(federation):
        await struck.wait()
        if fault != "freeze":
            federation.crash("d")
        if fault == "restart":
            federation.start("d")

    monkeypatch.setattr(PoolingSums, "_take", stuck_once)
    arguments = {"restart": {}, "loss": {"min_clients": 3}, "freeze": {"learn_task_timeout": 5}}[fault]
    outcome = run_job(Swarm(num_rounds=2, **arguments), sites="abcd", evaluate=never_the_same, story=story)
    assert [entry["metrics"]["auc"] for entry in outcome.rounds] == [None if fault == "freeze" else 1, 1]
    assert any("stopped answering" in warning["message"] for warning in outcome.warnings) == (fault == "freeze")


def test_a_round_whose_auc_a_frozen_site_has_held_up_does_not_use_up_patience(monkeypatch):
    take_part = Pooler._take_part

    async def frozen_in_round_1(self, *arguments):
        if (self._messenger.site, self._messenger.round()) != ("d", 1):
            await take_part(self, *arguments)

    monkeypatch.setattr(Pooler, "_take_part", frozen_in_round_1)
    workflow = Swarm(num_rounds=5, learn_task_timeout=5, key_metric="auc", patience=1)
    outcome = run_job(workflow, sites="abcd", evaluate=never_the_same)
    assert [entry["metrics"]["auc"] for entry in outcome.rounds] == [1, None, 1]


def test_a_straggler_is_left_out_of_the_sum_and_a_site_may_lack_one_of_the_aucs():
    def two_aucs(weights, ctx):
        site = "a" if ctx.site == "d" else ctx.site
        auc = ccwf.AUC(LABELS[site], scores_at(site, 0))
        return ccwf.Result(examples=1, metrics={"auc": auc, "other": math.nan if site == "c" else auc})

    workflow = Swarm(min_responses_required=3, wait_time_after_min_resps_received=1)
    outcome = run_job(workflow, sites="abcd", evaluate=two_aucs, task_seconds={"d": 20})
    assert outcome.rounds[0]["metrics"] == pytest.approx({"auc": true_auc(0), "other": true_auc(0, "ab")})


def test_a_request_whose_number_has_been_used_is_refused(monkeypatch):
    send = Messenger.send

    async def same_number(self, to, topic, value, *rest, **options):
        await send(self, to, topic, (0, *value[1:]) if topic == "pool" else value, *rest, **options)

    monkeypatch.setattr(Messenger, "send", same_number)
    assert "repeated a request to pool" in run_job(Swarm(), train=train, evaluate=evaluate).error["message"]
