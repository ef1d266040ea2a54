"""The AUC from masked sums: that it is the AUC of the whole histograms, and that no site gets those."""

import asyncio
import math

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.runtime import view_session
from ccwf.runtime.messenger import Messenger
from ccwf.runtime.sums.masked_histograms import MaskedHistograms
from ccwf.runtime.sums.pads import Pads
from ccwf.workflow.pooling.histograms import Histogram, add
from ccwf.workflow.pooling.refinement import Refinement
from tests.support.federation import run_job
from tests.workflow.pooling.test_auc import SCORES, cases
from tests.workflow.pooling.test_in_workflows import LABELS, evaluate, scores_at, train, true_auc


@pytest.mark.parametrize("kind", SCORES)
def test_dense_sums_give_the_auc_and_the_warning_of_the_whole_histograms(kind):
    for seed, (count, limit) in enumerate([(2, 99), (12, 2), (40, 99), (300, 20), (9000, 9000)]):
        rng = np.random.default_rng([seed, *kind.encode()])
        labels, z, sites = cases(rng, count)
        scores = SCORES[kind](z, rng).astype(np.float64)
        histograms = [Histogram.of(labels[sites == site], scores[sites == site]) for site in range(sites.max() + 2)]
        histograms[1] = histograms[1].limited_to(limit)
        refinement = Refinement(max(histogram.dropped_bits for histogram in histograms))
        while split := refinement.next_split:
            split.check(histograms[1])
            refinement.add(sum(split.counts_in(histogram) for histogram in [*histograms, None]))
        found = refinement.total()
        whole = add(histograms)
        assert (found.auc(), found.is_too_coarse()) == (whole.auc(), whole.is_too_coarse()), seed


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
    """Whether b has sent a whole histogram, or counts that could be its own."""
    wholes = [Histogram.of(LABELS["b"], scores_at("b", rounds)).to_bytes() for rounds in (0, 1)]
    vectors = [value.view("<u8") for _, value in received if isinstance(value, np.ndarray)]
    return any(whole in body for whole in wholes for body, _ in received) or any(v.min() <= 30 for v in vectors)


@pytest.mark.parametrize("workflow", [Swarm(), Swarm(shards="all"), Cyclic(), FedAvg()])
def test_with_three_sites_nobody_gets_a_sites_bins(workflow, received):
    outcome = run_job(workflow, CrossSiteEval(evaluatees="@none"), train=train, evaluate=evaluate, records=True)
    assert outcome.rounds[0]["metrics"]["auc"] == pytest.approx(true_auc(1))
    assert not shows_bins_of_b(received)
    assert any(entry.kind == "sum" and entry.about.startswith("masked histograms") for entry in outcome.sent["b"])


@pytest.mark.parametrize("taken_out", [(Pads, "mask", lambda *arguments: None), (view_session, "MIN_MASKED", 4)])
def test_without_the_masks_or_the_tickets_a_site_does_get_them(taken_out, received, monkeypatch):
    monkeypatch.setattr(*taken_out)
    run_job(Swarm(), evaluate=evaluate, train=train)
    assert shows_bins_of_b(received)


def test_two_scores_among_three_sites_are_pooled_whole_and_the_record_says_so():
    outcome = run_job(CrossSiteEval(evaluators=["b", "c"], evaluatees="@none"), evaluate=evaluate, records=True)
    assert outcome.workflows[0]["pooled"]["last"]["auc"] == pytest.approx(true_auc(0, "bc"))
    assert [e.to for e in outcome.sent["b"] for s in e.scores if "auc (cases in its histogram)" in s.metrics] == ["a"]


def test_in_a_cycle_the_round_before_has_the_auc_of_the_one_site_that_was_given_its_model():
    outcome = run_job(Cyclic(num_rounds=2, key_metric="auc"), train=train)
    assert outcome.rounds[0]["metrics"]["auc"] == pytest.approx(true_auc(1, "a"))


def never_the_same(weights, ctx):
    labels = np.arange(6) % 2
    return ccwf.Result(examples=6, metrics={"auc": ccwf.AUC(labels, labels + np.random.default_rng().random(6) / 2)})


@pytest.mark.parametrize("fault", ["restart", "loss", "freeze"])
def test_a_job_outlives_a_site_that_fails_in_the_middle_of_a_sum(fault, monkeypatch):
    struck = asyncio.Event()
    take = MaskedHistograms._take

    async def stuck_once(self, topic, sender, kind):
        value = await take(self, topic, sender, kind)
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

    monkeypatch.setattr(MaskedHistograms, "_take", stuck_once)
    arguments = {"restart": {}, "loss": {"min_clients": 3}, "freeze": {"learn_task_timeout": 5}}[fault]
    outcome = run_job(Swarm(num_rounds=2, **arguments), sites="abcd", evaluate=never_the_same, story=story)
    assert [entry["metrics"]["auc"] for entry in outcome.rounds] == [None if fault == "freeze" else 1, 1]
    assert any("stopped answering" in warning["message"] for warning in outcome.warnings) == (fault == "freeze")


def test_a_round_whose_auc_a_frozen_site_has_held_up_does_not_use_up_patience(monkeypatch):
    contribute = MaskedHistograms.contribute

    async def frozen_in_round_1(self, *arguments):
        if (self._messenger.site, self._messenger.round()) != ("d", 1):
            await contribute(self, *arguments)

    monkeypatch.setattr(MaskedHistograms, "contribute", frozen_in_round_1)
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
