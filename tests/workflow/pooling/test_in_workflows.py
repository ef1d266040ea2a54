"""Pooled metrics in whole jobs: their values, the ranking by them, and who gets to see an AUC's histograms."""

import math

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import ccwf
from ccwf.codec import encode
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.report.html.sections import sections
from ccwf.report.result import result_from
from ccwf.report.terminal.summary import summary
from ccwf.training.ranking import Ranking
from ccwf.workflow.metrics import flatten
from ccwf.workflow.pooling.histograms import Histogram
from ccwf.workflow.pooling.parts import separated
from tests.support.federation import SITES, run_job

LABELS = {"a": np.arange(40) % 4 == 0, "b": np.arange(30) % 3 > 0, "c": np.ones(20, bool)}  # c has one class
DICE = {"a": (0.5, 10), "b": (0.9, 30), "c": (math.nan, 0)}
GAIN = [0, 0.5, 2, 1]  # how well the model tells the classes apart, after so many rounds


def scores_at(site, rounds):
    noise = np.random.default_rng(SITES.index(site)).normal(size=len(LABELS[site]))
    return noise + GAIN[rounds] * LABELS[site] + 0.5 * SITES.index(site)


def true_auc(rounds, sites=SITES):
    return roc_auc_score(
        np.concatenate([LABELS[s] for s in sites]), np.concatenate([scores_at(s, rounds) for s in sites])
    )


def evaluate(weights, ctx):
    labels = LABELS[ctx.site]
    metrics = {
        "auc": ccwf.AUC(labels, scores_at(ctx.site, int(weights["w"][0]))),
        "organs": {"liver": ccwf.Mean(*DICE[ctx.site])},
        "classes": ccwf.Sum(np.bincount(labels)),
    }
    return ccwf.Result(examples=len(labels), metrics=metrics)


def train(weights, ctx):
    trained = {"w": np.float32([ctx.round + 1, ctx.round, SITES.index(ctx.site)])}
    given = evaluate(weights, ctx)
    return ccwf.Result(weights=trained, examples=given.examples, metrics=given.metrics, scores_input=True)


def overall(rounds):
    return pytest.approx({"auc": true_auc(rounds), "organs/liver": 0.8, "classes/0": 40, "classes/1": 50})


class CentralClient(ccwf.ClientSideController):
    async def answer(self, task, content):
        return await self.evaluate({"w": np.full(3, 2)}, 0)


class Central(ccwf.ServerSideController):
    """A workflow at the server that knows nothing of pooled metrics."""

    client = CentralClient
    aggregates_on_server = True

    async def sub_flow(self, grid):
        replies = await grid.send_and_receive([ccwf.Message(site, "score") for site in grid.sites], check=True)
        await grid.commit(0, None, ccwf.Evaluations({reply.site: {"given": reply.content} for reply in replies}))


@pytest.mark.parametrize("kind", [Swarm, Cyclic, FedAvg])
def test_every_workflow_pools_them_and_chooses_best_by_the_pooled_auc(kind):
    outcome = run_job(kind(num_rounds=3, key_metric="auc"), CrossSiteEval(), train=train, evaluate=evaluate)
    assert [entry["metrics"] for entry in outcome.rounds] == [overall(1), overall(2), overall(3)]
    assert outcome.workflows[0]["best"] == {"round": 1, "metric": "auc", "value": pytest.approx(true_auc(2))}
    assert outcome.rounds[0]["pooled_training"]["classes/1"] == 50
    pooled = outcome.workflows[1]["pooled"]
    assert (pooled["best"], pooled["last"], pooled["a"]) == (overall(2), overall(3), overall(3))
    own = outcome.rounds[1]["scores"]
    assert [own[site]["metrics"]["auc"] for site in "ac"] == [pytest.approx(true_auc(2, "a")), None]
    assert (own["b"]["counts"], outcome.warnings) == ({"organs/liver": 30}, [])


@pytest.mark.parametrize("kind", [Swarm, FedAvg])
def test_the_metrics_of_training_can_score_the_round_before(kind):
    outcome = run_job(kind(num_rounds=3, key_metric="auc"), train=train)
    assert [entry["metrics"] for entry in outcome.rounds[:2]] == [overall(1), overall(2)]
    assert outcome.workflows[0]["best"]["round"] == 1


def test_a_commit_at_the_server_pools_them_by_itself_and_counts_though_it_is_not_final():
    assert run_job(Central(), evaluate=evaluate).workflows[0]["pooled"] == {"given": overall(2)}


class PoolsTwice(Central):
    """Pools all sites' scores, and then commits those of the sites in `again` as they came."""

    again: list[str] | None = None

    async def sub_flow(self, grid):
        replies = await grid.send_and_receive([ccwf.Message(site, "score") for site in grid.sites], check=True)
        scores = {reply.site: reply.content for reply in replies}
        await grid.pool(scores)
        await grid.commit(0, None, ccwf.Evaluations({site: {"given": scores[site]} for site in self.again}))


def test_the_server_gets_one_auc_from_a_histogram_however_it_groups_the_scores():
    same = run_job(PoolsTwice(again=["c", "b", "a"]), evaluate=evaluate)
    assert same.workflows[0]["pooled"] == {"given": overall(2)}
    regrouped = run_job(PoolsTwice(again=["b", "c"]), evaluate=evaluate)
    assert regrouped.error["site"] in ("b", "c")
    assert "only once" in regrouped.error["message"]


def test_the_summary_the_report_and_the_rows_give_the_pooled_values():
    outcome = run_job(Swarm(num_rounds=2), CrossSiteEval(), train=train, evaluate=evaluate)
    result = result_from({key: value for key, value in vars(outcome).items() if key not in ("files", "trace", "sent")})
    overall_cells = [line.split()[-2] for line in summary(result).splitlines() if line.startswith("last ")]
    assert overall_cells == [f"{true_auc(2):.4f}", "0.8000", "40.0000"]
    assert f"{true_auc(2):.4f}" in "".join(sections(result)).partition("Each model, overall")[2]
    weights = {row["site"]: row["examples"] for row in result.metrics() if row["metric"] == "organs/liver"}
    assert weights == {"a": 10, "b": 30, "c": 0}


@pytest.mark.parametrize("kind", [Swarm, Cyclic, FedAvg, Central])
def test_no_site_gets_a_histogram_and_neither_does_the_server_or_a_file(kind):
    histogram = Histogram.of(LABELS["b"], scores_at("b", 2)).to_bytes()
    seen = {}

    async def story(federation):
        await federation.until(lambda: federation.over)
        seen["frames"] = federation.network.seen
        files = [path.read_bytes() for path in federation.directory.rglob("*") if path.is_file()]
        seen["stored"] = b"".join([encode(federation.events), federation.stored, *files])

    workflow = kind(num_rounds=1 if kind is Central else 3, private_p2p=False)  # so frames can be read
    outcome = run_job(workflow, train=train, evaluate=evaluate, story=story, records=True)
    assert outcome.error is None
    assert any(b"unmasked counts of AUCs" in encode(entry) for entry in outcome.sent["b"])
    assert not any(histogram[4:40] in data for data in (seen["stored"], *(frame.body for frame in seen["frames"])))


def test_pooling_at_the_server_goes_on_without_the_adding_site():
    async def story(federation):
        await federation.committed(0)
        federation.crash("a")

    outcome = run_job(FedAvg(num_rounds=3, min_clients=2), train=train, evaluate=evaluate, story=story)
    assert outcome.rounds[2]["metrics"]["auc"] == pytest.approx(true_auc(3, "bc"))


def test_min_examples_covers_a_means_count_and_each_class_of_an_auc():
    outcome = run_job(Swarm(), train=train, evaluate=evaluate, min_examples=11)  # a and b have 10 of one class
    entry = outcome.rounds[0]
    assert [set(entry["scores"][site]["metrics"]) - {"classes/0", "classes/1"} for site in SITES] == [
        set(),
        {"organs/liver"},
        {"auc", "organs/liver"},
    ]
    assert (entry["metrics"]["auc"], entry["metrics"]["organs/liver"]) == (None, 0.9)
    warnings = [(warning["site"], warning["message"][:37]) for warning in outcome.warnings]
    assert ("b", "its metric 'auc' was left out: its po") in warnings
    assert (None, "the AUC 'auc' is not defined, since t") in warnings


def scoring(metric):
    return lambda weights, ctx: ccwf.Result(examples=len(LABELS[ctx.site]), metrics={"m": metric(ctx.site)})


@pytest.mark.parametrize("kind", [Swarm, FedAvg])
def test_scores_that_the_bins_cannot_tell_apart_are_warned_of(kind):
    outcome = run_job(kind(), evaluate=scoring(lambda site: ccwf.AUC(LABELS[site], 0.3 + 1e-12 * scores_at(site, 2))))
    assert ["'m' may be off by over 0.001" in warning["message"] for warning in outcome.warnings] == [True]


def test_a_site_with_a_nan_among_its_scores_is_left_out_with_a_warning():
    def auc(site):
        return ccwf.AUC(LABELS[site], scores_at(site, 2) * (math.nan if site == "b" else 1))

    outcome = run_job(Swarm(), evaluate=scoring(auc))
    assert outcome.rounds[0]["metrics"]["m"] == pytest.approx(true_auc(2, "ac"))
    assert [warning["site"] for warning in outcome.warnings if "was not finite" in warning["message"]] == ["b"]


def test_sites_that_give_a_metric_in_different_forms_fail_the_job():
    error = run_job(Swarm(), evaluate=scoring(lambda site: 1 if site == "b" else ccwf.Sum(1))).error
    assert (error["site"], error["message"]) == ("b", "the metric 'm' is a plain number here, and a ccwf.Sum at a")


def best_rounds(*rounds, **arguments):
    """Each round maps sites to their examples and metric. The standing is carried as a commit would carry it."""
    state = None
    best = {}
    for number, reports in enumerate(rounds):
        scores = {}
        for site, (examples, metric) in reports.items():
            numbers, parts = separated(flatten({"m": metric})[0])
            scores[site] = ccwf.Score(examples, numbers, pooled=parts)
        ranking = Ranking(Swarm(num_rounds=len(rounds), key_metric="m", **arguments), state, lambda *warning: None)
        record = ranking.rank(number, ccwf.Round(contributors=scores, scores=scores))
        state = ranking.state
        if record.best:
            best[number] = record.metrics["m"] if record.best_value is None else record.best_value
    return best


def test_a_sum_ranks_by_its_total_and_a_mean_by_its_counts_whatever_the_examples():
    sums = [{"a": (100, ccwf.Sum(a)), "b": (1, ccwf.Sum(b))} for a, b in [(5, 5), (6, 0), (4, 9)]]
    assert best_rounds(*sums) == {0: 10, 2: 13}
    assert best_rounds(*sums, score_weights={"b": 0}) == {0: 5, 1: 6}
    means = [{"a": (100, ccwf.Mean(a, 1)), "b": (1, ccwf.Mean(b, 3))} for a, b in [(4, 4), (8, 0), (0, 8)]]
    assert best_rounds(*means) == {0: 4, 2: 6}


def test_equal_sums_tie_however_the_sites_share_them():
    shares = [(a, b, 14 - a - b) for a in range(7) for b in range(7)]
    rounds = [{site: (1, ccwf.Sum(count)) for site, count in zip(SITES, counts, strict=True)} for counts in shares]
    assert best_rounds(*rounds) == best_rounds(*rounds, key_metric_mode="min") == {0: 14}


def test_a_sum_that_equals_stop_at_has_reached_it():
    numbers, parts = separated(flatten({"m": ccwf.Sum(0)})[0])
    scores = {f"site-{number}": ccwf.Score(1, numbers, pooled=parts) for number in range(49)}  # 1 / 49 * 49 < 1
    scores["site-0"] = ccwf.Score(1, {"m": 1.0}, pooled=parts)
    ranking = Ranking(Swarm(num_rounds=2, key_metric="m", stop_at=1), None, lambda *warning: None)
    ranking.rank(0, ccwf.Round(contributors=scores, scores=scores))
    assert ranking.is_final(0)


def test_a_mean_ranks_by_its_overall_value_though_a_site_has_no_case_in_some_rounds():
    """The count of a precision is the model's own doing, so a site with a count of 0 is not absent."""
    precisions = [((0.5, 10), (0, 0)), ((0.75, 10), (0, 90)), ((0, 0), (0, 0)), ((0.25, 10), (1, 10)), ((1, 1), (0, 0))]
    rounds = [{"a": (100, ccwf.Mean(*a)), "b": (100, ccwf.Mean(*b))} for a, b in precisions]
    assert best_rounds(*rounds) == {0: 0.5, 3: 0.625, 4: 1}


def test_a_site_without_a_case_has_no_say_where_another_site_is_absent():
    def scored(**means):
        return {site: (100, ccwf.Mean(*mean)) for site, mean in means.items()}

    first = scored(a=(0.5, 1), b=(0, 0), c=(0.5, 1))
    assert list(best_rounds(first, scored(a=(0.25, 1), b=(1, 9)), scored(a=(0.75, 1), b=(0, 0)))) == [0, 2]


def test_an_auc_ranks_by_the_pooled_value_though_no_site_has_both_classes():
    rounds = [{"a": (2, ccwf.AUC([0, 0], [0, 2])), "b": (1, ccwf.AUC([1], [score]))} for score in (1, 3, -1)]
    assert best_rounds(*rounds) == {0: 0.5, 1: 1}


def test_a_hard_sites_absence_does_not_make_a_round_best_by_its_auc():
    hard = (2, ccwf.AUC([0, 1], [9, -9]))
    fair, better = ((4, ccwf.AUC([0, 1, 0, 1], [0, score, 2, 3])) for score in (1, 4))
    assert list(best_rounds({"a": fair, "b": hard}, {"a": fair}, {"a": better})) == [0, 2]
