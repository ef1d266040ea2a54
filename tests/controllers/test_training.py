import math
from dataclasses import replace

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Cyclic, Swarm
from ccwf.runtime.view_session import ViewSession
from tests.support.federation import add_rank, run_job

both = pytest.mark.parametrize("workflow", [Swarm, Cyclic])


def scoring(*values):
    return lambda weights, ctx: ccwf.Result(metrics={"accuracy": values[ctx.round], "w": weights["w"][0]})


def at(site, result):
    """Training that goes wrong at one site."""
    return lambda weights, ctx: result(weights) if ctx.site == site else add_rank(weights, ctx)


def visits(controller, **options):
    seen = []
    run_job(controller, train=lambda w, ctx: seen.append((ctx.round, ctx.site)) or add_rank(w, ctx), **options)
    return seen


@both
@pytest.mark.parametrize(
    ("values", "mode", "best"),
    [
        ((0.1, 0.9, 0.5), "max", 1),
        ((0.1, 0.5, 0.9), "max", 2),
        ((0.5, 0.5, 0.5), "max", 0),
        ((0.5, 0.1, 0.9), "min", 1),
        ((math.nan, 0.2, math.inf), "max", 1),
    ],
    ids=["middle", "w8-final", "tie", "min", "not-finite"],
)
def test_best_is_the_model_of_the_best_round(workflow, values, mode, best):
    outcome = run_job(workflow(num_rounds=3, key_metric="accuracy", key_metric_mode=mode), evaluate=scoring(*values))
    assert outcome.workflows[0]["best"] == {"round": best, "metric": "accuracy", "value": pytest.approx(values[best])}
    assert outcome.model("best")["w"][0] == pytest.approx(outcome.rounds[best]["metrics"]["w"])
    assert outcome.model("last")["w"][0] == pytest.approx(outcome.rounds[2]["metrics"]["w"])


def test_scores_are_weighted_by_examples():
    def evaluate(weights, ctx):
        examples, value = {"a": (1, 1.0), "b": (3, 0.0), "c": (0, math.nan)}[ctx.site]
        return ccwf.Result(examples=examples, metrics={"accuracy": value})

    assert run_job(Swarm(key_metric="accuracy"), evaluate=evaluate).workflows[0]["best"]["value"] == 0.25


@both
def test_without_a_key_metric_there_is_no_best(workflow):
    outcome = run_job(workflow(), evaluate=scoring(0.5))
    assert outcome.models["best"] is None
    assert all(list(files) == ["last"] for files in outcome.files.values())


@both
def test_patience_stops_the_workflow_and_nothing_trains_beyond_it(workflow):
    controller, evaluate = workflow(num_rounds=9, key_metric="accuracy", patience=2), scoring(1, 2, 2, 1, 9)
    assert [entry["round"] for entry in run_job(controller, evaluate=evaluate).rounds] == [0, 1, 2, 3]
    assert max(visits(controller, evaluate=evaluate))[0] == 3


@both
def test_a_misspelt_key_metric_fails_the_first_round_and_lists_the_metrics(workflow):
    outcome = run_job(workflow(num_rounds=3, start_round=1, key_metric="acuracy"), evaluate=scoring(0, 0))
    assert (outcome.status, outcome.error["round"]) == ("FINISHED:EXECUTION_EXCEPTION", 1)
    assert "'acuracy'; evaluate returned accuracy, w" in outcome.error["message"]


BAD_UPDATES = {
    "'w' holds NaN": lambda w: ccwf.Result(weights={"w": w["w"] * np.nan}),
    "'w' holds infinity": lambda w: ccwf.Result(weights={"w": np.full(3, 1e300)}),
    "'w' has shape (2,), not (3,)": lambda w: ccwf.Result(weights={"w": w["w"][:2]}),
    "'w' is missing": lambda w: ccwf.Result(weights={}),
    "'x' is not in the model": lambda w: ccwf.Result(weights=w | {"x": w["w"]}),
    "0 or more, not -1": lambda w: ccwf.Result(weights=w, examples=-1),
    "not NoneType": lambda w: ccwf.Result(),
}


@both
@pytest.mark.parametrize("reason", BAD_UPDATES)
def test_a_bad_update_fails_a_strict_job_by_site_and_tensor(workflow, reason):
    outcome = run_job(workflow(num_rounds=2), train=at("b", BAD_UPDATES[reason]))
    assert (outcome.status, outcome.error["site"], outcome.error["round"]) == ("FINISHED:EXECUTION_EXCEPTION", "b", 0)
    assert reason in outcome.error["message"]
    assert not any(outcome.files.values())


@pytest.mark.parametrize(("workflow", "expected"), [(Swarm, 2.5), (Cyclic, 4)])
@pytest.mark.parametrize("reason", BAD_UPDATES)
def test_a_bad_update_is_absent_from_the_round_of_a_tolerant_job(workflow, expected, reason):
    outcome = run_job(workflow(min_clients=2), train=at("b", BAD_UPDATES[reason]))
    assert outcome.model()["w"].tolist() == [expected] * 3
    assert list(outcome.rounds[0]["contributors"]) == ["a", "c"]
    assert reason in outcome.rounds[0]["absent"]["b"]


@pytest.mark.parametrize(("workflow", "expected"), [(Swarm, 2.5), (Cyclic, 4)])
def test_a_site_with_no_examples_weighs_nothing(workflow, expected):
    outcome = run_job(workflow(), train=at("b", lambda w: ccwf.Result(weights={"w": w["w"] * np.nan}, examples=0)))
    assert outcome.model()["w"].tolist() == [expected] * 3


@both
def test_a_round_with_no_examples_at_all_is_an_error(workflow):
    outcome = run_job(workflow(), train=lambda weights, ctx: ccwf.Result(weights=weights, examples=0))
    assert (outcome.status, outcome.error["round"]) == ("FINISHED:EXECUTION_EXCEPTION", 0)
    assert outcome.error["message"].startswith("no site had any examples")
    assert outcome.models == {"last": None, "best": None}


def test_the_aggregator_rotates_among_aggr_clients_and_only_train_clients_train():
    outcome = run_job(Swarm(num_rounds=3, aggr_clients=["a", "c"], train_clients=["b", "c"]))
    assert [entry["aggregator"] for entry in outcome.rounds] == ["a", "c", "a"]
    assert all(list(entry["contributors"]) == ["b", "c"] for entry in outcome.rounds)
    assert outcome.model()["w"][0] == pytest.approx(3 * 13 / 5)


def test_a_fixed_cycle_goes_on_from_the_starting_client():
    expected = [(round, site) for round in (5, 6) for site in "bca"]
    assert visits(Cyclic(num_rounds=2, start_round=5, starting_client="b")) == expected


def test_a_random_cycle_visits_every_site_in_an_order_that_follows_the_seed():
    controller = Cyclic(num_rounds=6, cyclic_order="random")
    seen = visits(controller, job_seed=1)
    assert sorted(seen) == [(round, site) for round in range(6) for site in "abc"] != seen
    assert seen == visits(controller, job_seed=1, seed=99) != visits(controller, job_seed=2)


def test_each_workflow_starts_from_the_last_model_even_at_a_site_that_took_no_part():
    first = Cyclic(participating_clients=["a", "b"], key_metric="accuracy")
    second = Cyclic(participating_clients=["b", "c"], starting_client="c", result_clients=["c"])
    outcome = run_job(first, second, evaluate=scoring(0.5))
    assert outcome.model()["w"][0] == 1 + 2 + 3 + 2
    earlier = ["best.before-workflow-2", "last.before-workflow-2"]
    assert {site: sorted(files) for site, files in outcome.files.items()} == {"a": earlier, "b": earlier, "c": ["last"]}
    assert outcome.models["best"] is None


def test_an_hour_of_training_is_no_silence_and_its_time_is_recorded_as_the_others_waiting():
    outcome = run_job(Swarm(num_rounds=2), task_seconds={"b": 3500})
    assert outcome.error is None
    assert outcome.rounds[1]["contributors"]["c"]["seconds"]["wait"] > 3000
    assert outcome.rounds[1]["contributors"]["b"]["seconds"]["wait"] < 5, "its own training is no waiting"


def two_tensors(ctx):
    return {"w": np.zeros(3, np.float32), "frozen": np.full(2, 0.1, np.float32)}


@pytest.mark.parametrize(("workflow", "expected"), [(Swarm, 2 * 14 / 6), (Cyclic, 12)])
def test_updates_may_be_differences_and_leave_out_the_same_tensors(workflow, expected):
    def train(weights, ctx):
        weights["frozen"] += 1
        return replace(add_rank({"w": np.zeros(3)}, ctx), difference=True)

    model = run_job(workflow(num_rounds=2), model=two_tensors, train=train).model()
    assert (model["w"][0], model["frozen"][0]) == (pytest.approx(expected), np.float32(0.1))


@both
@pytest.mark.parametrize("sites", ["ab", "abc"])
def test_a_tensor_that_only_one_site_leaves_out_is_refused(workflow, sites):
    train = at("a", lambda w: ccwf.Result(weights={"w": w["w"]}))
    error = run_job(workflow(), sites=sites, model=two_tensors, train=train).error
    assert (error["site"], "'frozen' is missing" in error["message"]) == ("a", True)


def scoring_its_input(weights, ctx):
    metrics = {"accuracy": (0.9, 0.2, 0.7, 0.3)[ctx.round], "w": weights["w"][0]}
    return replace(add_rank(weights, ctx), metrics=metrics, scores_input=True)


@both
def test_without_evaluate_the_next_rounds_metrics_are_the_scores_and_the_final_model_has_none(workflow):
    outcome = run_job(workflow(num_rounds=4, key_metric="accuracy"), train=scoring_its_input)
    assert [entry["metrics"].get("accuracy") for entry in outcome.rounds] == pytest.approx([0.2, 0.7, 0.3, None])
    assert outcome.workflows[0]["best"]["round"] == 1
    assert outcome.model("best")["w"][0] == pytest.approx(outcome.rounds[1]["metrics"]["w"])


def test_a_key_metric_that_training_does_not_report_fails_the_first_round_unless_it_is_optional():
    assert run_job(Swarm(num_rounds=2, key_metric="f1"), train=scoring_its_input).error["round"] == 0
    outcome = run_job(Swarm(num_rounds=2, key_metric="f1", require_key_metric=False), train=scoring_its_input)
    assert (outcome.error, outcome.models["best"]) == (None, None)


@both
def test_once_no_site_evaluates_no_scores_are_awaited(workflow, monkeypatch):
    topics, send = set(), ViewSession.send
    monkeypatch.setattr(
        ViewSession, "send", lambda self, to, topic, value: topics.add(topic) or send(self, to, topic, value)
    )
    outcome = run_job(workflow(num_rounds=4, key_metric="accuracy"), train=scoring_its_input)
    assert (len(outcome.rounds), outcome.workflows[0]["best"]["round"]) == (4, 1)
    assert {topic for topic in topics if topic[0] in ("score", "standing")} == {("score", 0), ("standing", 0)}
