"""A secure `swarm`: its record, its ranking by totals, and how its result reads."""

import math
import runpy

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Swarm
from ccwf.report.html.sections import sections
from ccwf.report.result import result_from
from ccwf.report.terminal.summary import summary
from tests.support.federation import run_job
from tests.workflow.pooling.test_in_workflows import LABELS, scores_at, true_auc

GAINS = [0, 1, 2, 2, 3, 1, 0]  # after so many rounds, as an index into what `scores_at` knows
LOSSES = [9, 5, 3, 3, 4, 2, 1]


def evaluate(weights, ctx):
    rounds = round(float(weights["w"][0]))
    labels = LABELS[ctx.site]
    scores = scores_at(ctx.site, GAINS[rounds])
    metrics = {
        "auc": ccwf.AUC(labels, scores),
        "found": ccwf.Sum(np.sum(scores[labels] > 1)),
        "loss": LOSSES[rounds] + 0.1 * ord(ctx.site),
        "recall": ccwf.Mean(np.mean(scores[labels] > 1), labels.sum()),
    }
    return ccwf.Result(examples=len(labels), metrics=metrics)


def train(weights, ctx):
    given = evaluate(weights, ctx)
    return ccwf.Result(
        weights={"w": weights["w"] + 1}, examples=given.examples, metrics=given.metrics, scores_input=True
    )


def chosen(outcome):
    assert outcome.error is None, outcome.error
    return outcome.workflows[0]["best"], [entry["metrics"] for entry in outcome.rounds], outcome.model("best")["w"][0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"key_metric": "loss", "patience": 2},
        {"key_metric": "auc", "patience": 1, "evaluate_rounds": False},
        {"key_metric": "found", "stop_at": 45},
        {"key_metric": "recall", "stop_at": 0.8, "evaluate_rounds": False},
    ],
    ids=str,
)
def test_it_has_the_metrics_the_best_round_and_the_early_stop_of_the_job_that_is_not_secure(arguments):
    plain, secure = (
        run_job(Swarm(num_rounds=5, **arguments), train=train, evaluate=evaluate, secure=secure)
        for secure in (False, True)
    )
    assert chosen(secure) == chosen(plain)
    assert len(secure.rounds) < 5
    assert [(entry["contributors"], entry["scores"], entry["examples"]) for entry in secure.rounds] == [
        ({}, {}, 90)
    ] * len(plain.rounds)
    assert secure.warnings == []


def scoring(loss, examples=lambda site: 1):
    """`loss` takes the site and the round."""
    return lambda weights, ctx: ccwf.Result(examples=examples(ctx.site), metrics={"loss": loss(ctx.site, ctx.round)})


@pytest.mark.parametrize(
    ("key_metric", "evaluate", "words"),
    [
        ("loss", scoring(lambda site, round: 1, lambda site: int(site == "b")), "too few sites have examples"),
        ("loss", scoring(lambda site, round: ccwf.Mean(1, int(site == "b"))), "some sites have no value of it"),
        ("los", scoring(lambda site, round: 1), "too few sites report it, or none. The totals have loss"),
        ("loss", None, "no site reports the key_metric"),
    ],
)
def test_a_key_metric_without_a_total_fails_the_first_round(key_metric, evaluate, words):
    error = run_job(Swarm(num_rounds=3, key_metric=key_metric), evaluate=evaluate, secure=True).error
    assert (words in error["message"], error["round"]) == (True, 0), error
    lenient = run_job(Swarm(key_metric=key_metric, require_key_metric=False), evaluate=evaluate, secure=True)
    assert (lenient.error, lenient.workflows[0]["best"]) == (None, None)
    assert any("there is no best model" in warning["message"] for warning in lenient.warnings)


@pytest.mark.parametrize("sites", ["abc", "abcd"])
def test_a_model_that_breaks_at_the_hardest_site_is_not_best_and_the_job_goes_on(sites):
    def loss(site, round):
        return [8, math.nan, 7, math.nan, math.nan, 0][round] if site == "b" else 1

    outcome = run_job(
        Swarm(num_rounds=6, key_metric="loss", patience=2), sites=sites, evaluate=scoring(loss), secure=True
    )
    assert (outcome.error, outcome.workflows[0]["best"]["round"], len(outcome.rounds)) == (None, 2, 5)


@pytest.mark.parametrize(("losses", "best"), [([math.nan, 3, 4], 1), ([math.nan] * 3, None)])
def test_a_first_model_without_a_finite_score_at_one_site_fails_nothing(losses, best):
    evaluate = scoring(lambda site, round: losses[round] if site == "b" else 1)
    outcome = run_job(Swarm(num_rounds=3, key_metric="loss"), sites="abcd", evaluate=evaluate, secure=True)
    assert (outcome.error, (outcome.workflows[0]["best"] or {}).get("round")) == (None, best)
    assert any("a finite 'loss' at every site" in warning["message"] for warning in outcome.warnings) == (best is None)


def test_limits_that_leave_no_site_behind_change_nothing_and_a_site_that_is_late_fails_the_job():
    swarm = Swarm(num_rounds=2, min_responses_required=3, learn_task_timeout=50, require_responses=False)
    in_time = run_job(swarm, task_seconds={"b": 40}, secure=True)
    assert in_time.model("last")["w"].tolist() == run_job(Swarm(num_rounds=2), secure=True).model("last")["w"].tolist()
    late = run_job(swarm, task_seconds={"b": 60}, secure=True)
    assert (late.error["site"], late.rounds) == ("b", [])
    assert "longer than learn_task_timeout (50 s)" in late.error["message"]


def test_a_site_that_does_not_train_does_not_score():
    trainers = ["b", "c", "d"]
    workflows = Swarm(train_clients=trainers), CrossSiteEval(evaluators=trainers)
    outcome = run_job(*workflows, sites="abcd", evaluate=scoring(lambda site, round: 1), secure=True)
    assert (outcome.rounds[0]["scored_examples"], outcome.workflows[1]["examples"]) == (3, {"last": 3})


def with_evaluation(**options):
    workflows = Swarm(num_rounds=4, key_metric="auc"), CrossSiteEval()
    outcome = run_job(*workflows, train=train, evaluate=evaluate, secure=True, **options)
    assert outcome.error is None, outcome.error
    return outcome


def figures(outcome):
    return [entry | {"seconds": 0} for entry in outcome.rounds], outcome.workflows[0]["best"], outcome.workflows[1]


@pytest.fixture(scope="module")
def undisturbed():
    return with_evaluation()


@pytest.mark.parametrize(("victim", "share"), [("a", 0.3), ("server", 0.55), ("b", 0.93)])
def test_a_restart_changes_no_total(victim, share, undisturbed):
    async def story(federation):
        await federation.after_messages(int(share * len(undisturbed.trace)))
        federation.crash(victim)
        federation.start(victim)

    assert figures(with_evaluation(story=story)) == figures(undisturbed)


def test_the_summary_the_report_and_the_rows_give_the_totals(undisturbed):
    result = result_from(
        {key: item for key, item in vars(undisturbed).items() if key not in ("files", "trace", "sent")}
    )
    lines = [line.split() for line in summary(result).splitlines()]
    assert ["auc", f"{true_auc(3):.4f}", f"{true_auc(2):.4f}"] in lines
    assert ["examples", "90", "90"] in lines
    page = "".join(sections(result))
    assert all(title in page for title in ("auc of each round", "loss in training", "best: round 1", "over all sites"))
    assert "finished no round" not in page
    last = pytest.approx(true_auc(3))
    rows = [(row["kind"], row["round"], row["model"]) for row in result.metrics() if row["value"] == last]
    assert rows == [("score", 3, None), ("evaluation", None, "last")]
    assert {(row["site"], row["examples"]) for row in result.metrics()} == {(None, 90)}


TASK = """
import numpy as np

import ccwf

def model(ctx):
    return {"w": np.zeros(1, np.float32)}

def train(weights, ctx):
    return ccwf.Result(weights={"w": weights["w"] + 1}, examples=ctx.sites.index(ctx.site) + 1)

def evaluate(weights, ctx):
    rng = np.random.default_rng([*ctx.site.encode()])
    labels = rng.random(900) < 0.5  # so many that the AUC's bins stay wide
    scores = rng.normal(size=900) + labels * weights["w"]
    return ccwf.Result(examples=900, metrics={"auc": ccwf.AUC(labels, scores), "mean": scores.mean()})
"""


def test_a_pool_gives_the_totals_of_sites_that_mask_them_and_so_does_the_job_that_is_not_secure(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "task.py").write_text(TASK)
    (job / "job.yaml").write_text(
        "sites: [a, b, c]\nsecure: true\nmodel: task:model\nexecutor: {module: task}\nworkflows: [{use: swarm}]\n"
    )
    [pooled] = ccwf.simulate(job, workspace=tmp_path / "run", backend="pool").workflows[0]["rounds"]
    task = runpy.run_path(job / "task.py")
    for secure in (True, False):
        outcome = run_job(Swarm(), secure=secure, **{name: task[name] for name in ("model", "train", "evaluate")})
        assert outcome.rounds[0]["metrics"] == pooled["metrics"]
    assert (pooled["examples"], pooled["scored_examples"], set(pooled["metrics"])) == (6, 2700, {"auc", "mean"})
