"""`sum_scores`, through a secure `cross_site_eval`: the totals, what is withheld, and what anyone else gets to see."""

import asyncio
import itertools
import math
import struct

import numpy as np
import pytest

import ccwf
from ccwf.codec import encode
from ccwf.controllers import CrossSiteEval
from ccwf.protocol.policy import SecureRule
from ccwf.runtime.messenger import Messenger
from ccwf.runtime.scores import name_table
from ccwf.runtime.sums.pads import Pads
from ccwf.runtime.sums.summer import Summer
from tests.support.federation import run_job
from tests.workflow.pooling.test_in_workflows import evaluate, true_auc

EXAMPLES = {"a": 100_003, "b": 200_003, "c": 300_007, "d": 400_009}
ALL_EXAMPLES = sum(EXAMPLES.values())


def run(metrics, examples=EXAMPLES, **options):
    """`metrics` gives a site's."""

    def scoring(weights, ctx):
        return ccwf.Result(examples=examples[ctx.site], metrics=metrics(ctx.site))

    return run_job(CrossSiteEval(), sites="abcd", evaluate=scoring, secure=True, **options)


def totals(outcome):
    assert outcome.error is None, outcome.error
    return outcome.workflows[0]["pooled"]["last"]


def warned(outcome):
    assert all(warning["site"] is None for warning in outcome.warnings)
    return " | ".join(warning["message"] for warning in outcome.warnings)


def test_the_totals_are_exactly_the_overall_values_of_the_job_that_is_not_secure():
    def with_plain_ones(weights, ctx):
        given = evaluate(weights, ctx)
        plain = {"loss": 0.1 * ord(ctx.site), "größe": np.arange(2) / given.examples}
        return ccwf.Result(examples=given.examples, metrics=given.metrics | plain)

    secure = run_job(CrossSiteEval(), sites="abc", evaluate=with_plain_ones, secure=True)
    rows = run_job(CrossSiteEval(evaluatees="@none"), evaluate=with_plain_ones).workflows[0]["evaluations"]
    scores = {site: ccwf.Score(row["last"]["examples"], row["last"]["metrics"]) for site, row in rows.items()}
    plain = {}
    for name in ("loss", "größe/0", "größe/1"):
        plain[name] = math.fsum(score.examples * score.metrics[name] for score in scores.values()) / 90
    pooled = {"auc": pytest.approx(true_auc(0)), "classes/0": 40, "classes/1": 50}
    assert totals(secure) == plain | pooled | {"organs/liver": None}  # which only two sites have cases for
    assert (secure.workflows[0]["examples"], secure.workflows[0]["evaluations"]) == ({"last": 90}, {})


def test_a_mean_is_weighted_by_its_counts_and_a_site_may_have_no_case():
    outcome = run(lambda site: {"dice": ccwf.Mean(*{"a": (1, 1), "b": (0, 2), "c": (0.5, 5), "d": (9, 0)}[site])})
    assert (totals(outcome), warned(outcome)) == ({"dice": 3.5 / 8}, "")


def test_a_name_that_too_few_sites_report_is_withheld_and_the_adder_learns_one_that_it_lacks():
    outcome = run(lambda site: {"all": 1, f"only at {site}": 2} | ({} if site == "a" else {"three": ccwf.Sum(2)}))
    assert totals(outcome) == {"all": 1, "three": 6}
    assert "some metrics of 'last' are withheld, since fewer than 3 sites report them" in warned(outcome)


@pytest.mark.parametrize("missing", [{"m": math.nan}, {"m": -math.inf}, {"m": 1e300}, {}], ids=str)
def test_a_mean_that_lacks_a_site_is_withheld_and_not_another_mean_and_no_sum_shows_that_site(missing, monkeypatch):
    seen = []
    engine_sum = Summer.engine_sum

    async def watched(self, *arguments):
        found = await engine_sum(self, *arguments)
        seen.extend(number for array in found.values() for number in array.flat)
        return found

    monkeypatch.setattr(Summer, "engine_sum", watched)
    outcome = run(lambda site: missing if site == "d" else {"m": {"a": 1, "b": 2, "c": 6}[site]})
    assert totals(outcome) == {"m": None}
    assert f"is withheld, since it is {'not finite' if missing else 'missing'} at 1 site" in warned(outcome)
    assert ALL_EXAMPLES in seen
    assert ALL_EXAMPLES - EXAMPLES["d"] not in seen


@pytest.mark.parametrize("form", [ccwf.Sum, lambda value: ccwf.Mean(value, 7)])
def test_a_pooled_metric_that_is_not_finite_at_one_site_is_withheld_too(form):
    assert totals(run(lambda site: {"m": form(math.nan if site == "d" else 1)})) == {"m": None}


def test_a_metric_with_a_value_at_too_few_sites_is_withheld():
    outcome = run(lambda site: {"m": ccwf.Mean(0.5, int(site in "ab")), "none": math.nan})
    assert totals(outcome) == {"m": None, "none": None}
    assert "'m' of 'last' is withheld, since only 2 sites have a value for it, and a total needs 3" in warned(outcome)


def test_an_auc_that_a_site_with_examples_lacks_is_withheld_unless_that_site_says_that_it_has_no_case():
    def aucs(site):
        whole = ccwf.AUC([0, 1], [0, 1])
        return {"lacking": math.nan, "empty": ccwf.AUC([], [])} if site == "d" else {"lacking": whole, "empty": whole}

    assert totals(run(aucs)) == {"empty": 1, "lacking": None}


@pytest.mark.parametrize(("sites", "examples"), [("", 0), ("b", 0), ("bd", 0), ("bcd", 900_019)])
def test_a_total_needs_three_sites_with_examples(sites, examples):
    outcome = run(lambda site: {"m": 1}, {site: count * (site in sites) for site, count in EXAMPLES.items()})
    assert (totals(outcome), outcome.workflows[0]["examples"]) == ({"m": 1} if examples else {}, {"last": examples})
    assert ("the total of 'last' is withheld" in warned(outcome)) == (0 < len(sites) < 3)


def test_the_highest_floor_of_any_site_holds_at_all():
    outcome = run(lambda site: {} if site == "a" else {"m": 1}, rules_at={"c": {"secure": SecureRule(colluders=2)}})
    assert totals(outcome) == {}
    assert "fewer than 4 sites" in warned(outcome)


def test_sites_that_give_a_metric_in_different_forms_fail_the_job():
    message = run(lambda site: {"m": 1 if site == "b" else ccwf.Sum(1)}).error["message"]
    assert "'m' of 'last' is a ccwf.Sum at some sites, and a plain number at others" in message


def test_more_metrics_than_the_first_table_of_names_holds_are_summed():
    assert totals(run(lambda site: {"m": np.arange(250)})) == {f"m/{number}": number for number in range(250)}


def test_the_table_of_names_gives_back_its_entries_or_says_that_it_is_too_small():
    keys = [int.from_bytes(np.random.default_rng(number).bytes(10)) for number in range(400)]
    for count, size in itertools.product((0, 1, 40, 400), name_table.SIZES[:2]):
        tables = [name_table.table_of({key: [site] for key in keys[site:count]}, size, 1) for site in range(3)]
        expected = {key: [min(n + 1, 3), sum(range(min(n + 1, 3)))] for n, key in enumerate(keys[:count])}
        assert name_table.entries_in(sum(tables)) == (None if (count, size) == (400, 32) else expected)


@pytest.mark.parametrize("masked", [True, False])
def test_nobody_else_gets_a_sites_count_its_value_or_a_name_of_its_own(masked, monkeypatch):
    received = []
    open_message = Messenger.open

    async def watched(self, message):
        sender, value = await open_message(self, message)
        if self.site != "b":
            arrays = [item.tobytes() for item in value if isinstance(item, np.ndarray)] if type(value) is tuple else []
            received.extend([message.body, *arrays])
        return sender, value

    async def story(federation):
        await federation.until(lambda: federation.over)
        received.extend([encode(federation.events), federation.stored])

    monkeypatch.setattr(Messenger, "open", watched)
    if not masked:
        monkeypatch.setattr(Pads, "mask", lambda *arguments: None)
    outcome = run(lambda site: {"m": 0.3, "rare_disease": 1} if site == "b" else {"m": 0.5}, story=story)
    assert set(totals(outcome)) == {"m"}
    weighted = int(math.ldexp(0.3 * EXAMPLES["b"], 128)).to_bytes(32, "little")
    summands = [struct.pack("<q", EXAMPLES["b"]), weighted]
    assert [any(summand in data for data in received) for summand in summands] == [not masked] * 2
    assert not any(secret in data for data in received for secret in (b"rare", encode(EXAMPLES["b"]), encode(0.3)))


@pytest.mark.parametrize(("fault", "sums_done"), [("restart", 1), ("resume", 2), ("restart", 4)])
def test_after_a_fault_the_totals_are_those_of_the_first_scores_though_the_data_has_changed(
    fault, sums_done, monkeypatch
):
    struck = asyncio.Event()
    engine_sum = Summer.engine_sum

    async def stuck_once(self, name, *arguments):
        if name.endswith(f"step {sums_done}") and not struck.is_set():
            struck.set()
            await asyncio.sleep(100_000)
        return await engine_sum(self, name, *arguments)

    async def story(federation):
        await struck.wait()
        federation.crash("b")
        if fault == "resume":
            await federation.until(lambda: federation.over)
        federation.start("b")
        if fault == "resume":
            federation.resume()

    def changing(weights, ctx):
        if struck.is_set() and ctx.site == "b":
            return ccwf.Result(examples=1, metrics={"auc": math.nan})
        return evaluate(weights, ctx)

    expected = run_job(CrossSiteEval(), evaluate=evaluate, secure=True).workflows
    monkeypatch.setattr(Summer, "engine_sum", stuck_once)
    outcome = run_job(CrossSiteEval(), evaluate=changing, secure=True, story=story)
    assert (outcome.error, outcome.workflows) == (None, expected)


class MisuseClient(ccwf.ClientSideController):
    async def run(self):
        await self.settings.misuse(self, await self.evaluate({"w": np.zeros(3)}, 0))


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda client, score: client.commit(0, None, ccwf.Round(scores={client.site: score})), "secure job"),
        (lambda client, score: client.pool({client.site: score}), "Use sum_scores"),
        (lambda client, score: client.sum_scores("x", score, 0), "takes a dict"),
        (lambda client, score: client.sum_scores("x", {"m": {"examples": 3}}, 0), "takes a dict"),
        (lambda client, score: client.sum_scores("x", {"m": ccwf.Score(-1)}, 0), "takes a dict"),
        (lambda client, score: client.sum_scores("x", {client.site: score}, 0), "was given another"),
    ],
)
def test_a_workflow_that_misuses_its_scores_is_told_so(misuse, words):
    workflow = type("Misuse", (ccwf.ServerSideController,), {"client": MisuseClient, "misuse": staticmethod(misuse)})
    assert words in run_job(workflow(), evaluate=evaluate, secure=True).error["message"]
