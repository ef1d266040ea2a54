import numpy as np
import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Swarm
from tests.support.federation import run_job


def evaluate(weights, ctx):
    return ccwf.Result(metrics={"w": weights["w"][-1], "at": ctx.sites.index(ctx.site)})


def matrix(outcome):
    assert outcome.error is None
    rows = outcome.workflows[-1]["evaluations"]
    return {site: {name: score["metrics"]["w"] for name, score in row.items()} for site, row in rows.items()}


@pytest.mark.parametrize("size", [3, 300_000])
def test_every_evaluator_gets_each_model_at_once_and_the_right_one(size):
    swarm = Swarm(num_rounds=2, key_metric="w", key_metric_mode="min")
    outcome = run_job(swarm, CrossSiteEval(), evaluate=evaluate, model=lambda ctx: {"w": np.zeros(size)})
    step = 14 / 6
    row = pytest.approx({"a": step + 1, "b": step + 2, "c": step + 3, "last": 2 * step, "best": step})
    assert matrix(outcome) == {"a": row, "b": row, "c": row}
    assert outcome.workflows[1]["evaluations"]["c"]["a"]["metrics"]["at"] == 2
    assert outcome.model("best")["w"][0] == pytest.approx(step), "evaluating leaves the models in place"


def test_a_model_that_does_not_exist_is_listed_as_absent_and_not_scored():
    outcome = run_job(Swarm(train_clients=["a", "b"]), CrossSiteEval(evaluators=["c"]), evaluate=evaluate)
    assert list(matrix(outcome)["c"]) == ["a", "b", "last"]
    assert outcome.workflows[1]["absent"] == {"c": "c has trained no model in this job"}


def test_alone_it_scores_the_jobs_model():
    assert matrix(run_job(CrossSiteEval(evaluatees="@none"), evaluate=evaluate)) == {s: {"last": 0} for s in "abc"}


def test_with_no_model_at_all_it_fails():
    outcome = run_job(CrossSiteEval(global_model_client="@none"), evaluate=evaluate)
    assert "there is no model to evaluate" in outcome.error["message"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"evaluators": "@none"}, {}),
        ({"evaluators": ["b"], "evaluatees": ["c"], "global_model_client": "@none"}, {"b": ["c"]}),
        ({"evaluators": ["a"], "evaluatees": "@none", "global_model_client": "c"}, {"a": ["last"]}),
        ({"evaluators": ["a"], "starting_client_policy": "EMPTY"}, {"a": ["a", "b", "c", "last"]}),
    ],
)
def test_roles_can_be_narrowed(arguments, expected):
    rows = matrix(run_job(Swarm(), CrossSiteEval(**arguments), evaluate=evaluate))
    assert {site: list(row) for site, row in rows.items()} == expected


def test_eval_task_timeout_names_the_evaluator_and_the_model():
    outcome = run_job(CrossSiteEval(eval_task_timeout=30), evaluate=evaluate, task_seconds={"b": 31})
    assert outcome.error["site"] == "b"
    assert "'last' took longer than eval_task_timeout (30 s)" in outcome.error["message"]
