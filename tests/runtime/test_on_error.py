"""`on_error: absent`: a site whose task fails is left out of that round. In memory, on a fake clock."""

import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.execution.disclosure import Disclosure
from tests.runtime.test_recovery import EXCEPTION, contributors, kinds, large
from tests.support.federation import add_rank, run_job, zeros

ABSENT = {"min_clients": 2, "on_error": "absent"}
WORKFLOWS = {
    "swarm": lambda **more: Swarm(**ABSENT, **more),
    "shared": lambda **more: Swarm(shards="all", **ABSENT, **more),
    "bits": lambda **more: Swarm(bits=32, **ABSENT, **more),
    "cyclic": lambda **more: Cyclic(**ABSENT, **more),
    "fedavg": lambda **more: FedAvg(**ABSENT, **more),
}


def score(weights, ctx):
    return ccwf.Result(examples=1, metrics={"m": ctx.round})


def failing(task, sites, round=None):
    def call(*arguments):
        ctx = arguments[-1]
        if ctx.site in sites and round in (None, ctx.round):
            raise ValueError(f"row 7 of {ctx.site} is bad")
        return task(*arguments)

    return call


@pytest.mark.parametrize("name", WORKFLOWS)
@pytest.mark.parametrize("site", ["b", "c"])  # the leader of round 1 in a swarm, and in a cycle
def test_a_site_whose_training_raises_is_absent_from_that_round_alone(name, site):
    outcome = run_job(WORKFLOWS[name](num_rounds=3), model=large, train=failing(add_rank, site, round=1))
    others = "abc".replace(site, "")
    assert (outcome.error, outcome.events, contributors(outcome)) == (None, [], ["abc", others, "abc"])
    assert outcome.rounds[1]["absent"][site].startswith(f"its task failed: ValueError: row 7 of {site} is bad")
    [warning] = outcome.warnings
    assert (warning["site"], warning["round"], "its train failed" in warning["message"]) == (site, 1, True)
    ranks = np.array([1, 2 if site == "c" else 3])
    expected = 2 * 6 + ranks.sum() if name == "cyclic" else 2 * 14 / 6 + ranks @ ranks / ranks.sum()
    np.testing.assert_allclose(outcome.model()["w"], expected, rtol=1e-5)


@pytest.mark.parametrize("misdeed", [lambda weights: 1 / 0, lambda weights: weights["w"].fill(np.nan)])
def test_the_state_of_a_failed_task_is_not_kept(misdeed):
    seen = []

    def train(weights, ctx):
        steps = ctx.state.setdefault("steps", np.zeros(1))
        steps += 1
        if ctx.site == "b":
            seen.append(int(steps[0]))
            if ctx.round == 1:
                misdeed(weights)
        return add_rank(weights, ctx)

    outcome = run_job(Swarm(num_rounds=3, **ABSENT), train=train)
    assert (seen, contributors(outcome)[1], [w["site"] for w in outcome.warnings]) == ([1, 2, 2], "ac", ["b"])


@pytest.mark.parametrize("name", ["swarm", "cyclic", "fedavg"])
def test_a_score_that_fails_is_left_out(name):
    outcome = run_job(WORKFLOWS[name](num_rounds=2, key_metric="m"), evaluate=failing(score, "b", round=1))
    assert [list(entry["scores"]) for entry in outcome.rounds] == [["a", "b", "c"], ["a", "c"]]
    assert (outcome.workflows[0]["best"]["round"], [w["site"] for w in outcome.warnings]) == (1, ["b"])


@pytest.mark.parametrize("name", WORKFLOWS)
@pytest.mark.parametrize("sites", ["bc", "abc"])
def test_too_few_contributors_fail_the_job_with_their_causes(name, sites):
    outcome = run_job(WORKFLOWS[name](num_rounds=3), model=large, train=failing(add_rank, sites, round=1))
    assert (outcome.status, contributors(outcome)) == (EXCEPTION, ["abc"])
    assert all(f"{site}: its task failed: ValueError: row 7 of {site}" in outcome.error["message"] for site in sites)


def test_too_few_scores_fail_the_job():
    error = run_job(Swarm(**ABSENT), evaluate=failing(score, "ab")).error
    assert error["message"].startswith("too many sites could not evaluate, which leaves 1 of the 2 sites")


def test_a_sample_may_lose_its_only_site():
    outcome = run_job(FedAvg(num_rounds=12, sites_per_round=1, **ABSENT), train=failing(add_rank, "b"))
    assert (outcome.error, set(contributors(outcome))) == (None, {"a", "", "c"})


def test_cross_site_eval_goes_on_without_an_evaluator_and_without_a_model_that_none_can_score():
    def evaluate(weights, ctx):
        if ctx.workflow == "cross_site_eval" and (ctx.site == "b" or weights["w"][0] == 3):
            raise ValueError("no")
        return score(weights, ctx)

    outcome = run_job(Swarm(), CrossSiteEval(**ABSENT), evaluate=evaluate)
    evaluation = outcome.workflows[1]
    assert {site: list(row) for site, row in evaluation["evaluations"].items()} == {s: ["a", "b", "last"] for s in "ac"}
    assert evaluation["absent"]["c"].startswith("no evaluator could score it (a, b, c: its task failed: ValueError")


def test_cross_site_eval_fails_if_its_only_evaluator_does():
    error = run_job(CrossSiteEval(evaluators=["b"], **ABSENT), evaluate=failing(score, "b")).error
    assert (error["site"], "no evaluator could score any model" in error["message"]) == ("b", True)


@pytest.mark.parametrize("name", ["swarm", "fedavg"])
def test_another_site_starts_if_the_first_cannot_build_the_model_and_the_job_fails_if_none_can(name):
    outcome = run_job(WORKFLOWS[name](), model=failing(zeros, "a"))
    assert (contributors(outcome), kinds(outcome)) == (["bc"], [("site_lost", "a")])
    assert "ValueError: row 7" in run_job(WORKFLOWS[name](), model=failing(zeros, "abc")).error["message"]


def test_the_warning_and_the_record_say_no_more_than_an_error_would():
    def run(**arguments):
        disclosure = Disclosure(job="J", deployed=True)
        return run_job(Swarm(**arguments), train=failing(add_rank, "b"), disclosure=disclosure, records=True)

    outcome = run(**ABSENT)
    error = run().error["message"]
    assert "row 7" not in repr(vars(outcome))
    assert outcome.warnings[0]["message"].endswith(f": {error}")
    assert any(error in entry.about for entry in outcome.sent["b"])


@pytest.mark.parametrize("name", ["fedavg", "cyclic"])
def test_a_bug_that_all_sites_meet_fails_a_job_that_trains_only_a_sample_in_each_round(name):
    def train(weights, ctx):
        return add_rank(weights, ctx) if ctx.round < 2 else 1 / 0

    outcome = run_job(WORKFLOWS[name](num_rounds=20, sites_per_round=1), train=train)
    assert outcome.status == EXCEPTION
    assert "leaves 1 of the 2 sites of min_clients" in outcome.error["message"]
    assert "ZeroDivisionError" in outcome.error["message"]


def test_a_task_that_fails_at_once_is_no_response_that_closes_a_round_without_the_others():
    workflow = Swarm(num_rounds=2, key_metric="m", min_responses_required=1, **ABSENT)
    faults = {"train": failing(add_rank, "b"), "evaluate": failing(score, "b")}
    outcome = run_job(workflow, **faults, task_seconds={"a": 60, "c": 60})
    assert (outcome.error, contributors(outcome)) == (None, ["ac"] * 2)
    assert [list(entry["scores"]) for entry in outcome.rounds] == [["a", "c"]] * 2
