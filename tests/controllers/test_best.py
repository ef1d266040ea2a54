"""Choosing `best`: losses, and scores that are missing, not finite, or from a changing set of sites."""

import math
import re
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ccwf
from ccwf.controllers import Cyclic, FedAvg, Swarm
from ccwf.training.direction import lower_is_better
from ccwf.training.ranking import Ranking
from tests.support.federation import add_rank, run_job

every = pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg])


def warnings(outcome):
    return [(warning["site"], warning["message"]) for warning in outcome.warnings]


def ranked(rounds, state=None, **arguments):
    """Which of `rounds`, each a value by site, become best in turn; and the ranking's last state."""
    controller, chosen = Swarm(num_rounds=99, key_metric="m", **arguments), []
    for round, values in enumerate(rounds):
        ranking = Ranking(controller, state, lambda message, site=None: None)
        scores = {site: ccwf.Score(1, {"m": value}) for site, value in values.items()}
        chosen += [round] * bool(ranking.rank(round, ccwf.Round(contributors=scores, scores=scores)).best)
        state = ranking.state
    return chosen, state


@pytest.mark.parametrize(
    "name",
    re.split(
        " ",
        "loss val_loss val/Loss valloss logloss dice_loss loss/dice errorRate top5_error MSE testMAE "
        "RMSEValue nll perplexity cross_entropy negative_log_likelihood false_negative_error hd95",
    ),
)
def test_a_name_that_says_loss_or_error_is_minimised(name):
    assert lower_is_better(name)


@pytest.mark.parametrize(
    "name",
    ["accuracy", "val/ACC", "gloss", "terror", "neg_log_loss", "neg_mse", "error_detection_f1", "log_likelihood"],
)
def test_any_other_name_is_maximised(name):
    assert not lower_is_better(name)


@every
@pytest.mark.parametrize(("mode", "best", "direction"), [(None, 1, "min"), ("max", 2, "max")])
def test_the_lowest_loss_is_best_unless_the_job_says_otherwise(workflow, mode, best, direction):
    def evaluate(weights, ctx):
        return ccwf.Result(metrics={"val_loss": (0.5, 0.1, 0.9)[ctx.round]})

    [entry] = run_job(workflow(num_rounds=3, key_metric="val_loss", key_metric_mode=mode), evaluate=evaluate).workflows
    assert (entry["best"]["round"], entry["best_mode"]) == (best, direction)


@every
def test_a_score_that_is_not_finite_is_left_out_with_one_warning_and_patience_lets_the_job_improve(workflow):
    def evaluate(weights, ctx):
        return ccwf.Result(metrics={"auc": math.nan if ctx.site == "c" else ctx.round / 8})

    outcome = run_job(workflow(num_rounds=5, key_metric="auc", patience=2), evaluate=evaluate)
    assert outcome.workflows[0]["best"] == {"round": 4, "metric": "auc", "value": 0.5}
    message = "its 'auc' was not finite, and is left out of the mean"
    assert outcome.warnings == [{"site": "c", "workflow": workflow().task_name_prefix, "round": 0, "message": message}]


def test_a_round_does_not_become_best_because_a_hard_site_is_missing_from_it():
    assert ranked([{"a": 0.9, "b": 0.1}, {"a": 0.8}, {"a": 0.8, "b": math.nan}, {"a": 0.9, "b": 0.2}])[0] == [0, 3]


def test_rounds_go_on_improving_after_an_easy_site_is_lost():
    assert ranked([{"a": 0.9, "b": 0.1}, {"b": 0.2}, {"b": 0.3}])[0] == [0, 1, 2]


def test_a_model_whose_loss_became_infinite_at_one_site_is_not_best_and_uses_up_patience():
    rounds = [{"a": 2.0, "b": 2.0}, {"a": 1.0, "b": math.inf}, {"a": math.nan, "b": math.nan}]
    chosen, state = ranked(rounds, key_metric_mode="min")
    assert (chosen, state["stale"]) == ([0], 2)


def test_rounds_with_no_site_in_common_are_compared_by_their_means_and_use_no_patience():
    chosen, state = ranked([{"a": 0.5}, {"b": 0.6}, {"c": 0.1}])
    assert (chosen, state["stale"]) == ([0, 1], 0)


def test_the_standing_in_a_checkpoint_of_the_first_release_is_still_the_one_to_beat():
    state = {"value": 0.5, "sites": ("a", "b"), "stale": 1}
    assert ranked([{"a": 0.9, "b": 0.0}, {"a": 0.9, "b": 0.2}], state)[0] == [1]


@pytest.mark.parametrize(
    ("arguments", "best"),
    [({}, 1), ({"weigh_scores_by_examples": False}, 0), ({"score_weights": {"a": 100}}, 0)],
)
def test_the_weights_of_scores_can_be_set(arguments, best):
    def evaluate(weights, ctx):
        examples, values = {"a": (1, (0.9, 0.1)), "b": (9, (0.5, 0.7))}[ctx.site]
        return ccwf.Result(examples=examples, metrics={"m": values[ctx.round]})

    outcome = run_job(Swarm(num_rounds=2, key_metric="m", **arguments), sites="ab", evaluate=evaluate)
    assert outcome.workflows[0]["best"]["round"] == best


def improving(weights, ctx):
    """Each round's model scores better than the one before, but some sites are far harder than others."""
    metrics = {"acc": ctx.round / 100 + ctx.sites.index(ctx.site) / 10}
    return replace(add_rank(weights, ctx), metrics=metrics, scores_input=True)


@pytest.mark.parametrize("drawn", [1, 3])
def test_patience_does_not_stop_a_sampled_job_that_improves(drawn):
    controller = FedAvg(num_rounds=20, sites_per_round=drawn, key_metric="acc", patience=2)
    outcome = run_job(controller, sites="abcdef", train=improving)
    assert len(outcome.rounds) == 20
    assert outcome.workflows[0]["best"]["round"] >= (15 if drawn == 3 else 10)


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        ({}, {"evaluate": lambda w, ctx: ccwf.Result(metrics={"acc": math.nan})}, "had a finite 'acc'"),
        ({}, {"evaluate": lambda w, ctx: ccwf.Result(examples=0, metrics={"acc": 1})}, "no site with examples"),
        ({"require_key_metric": False}, {}, "no site with examples reported the key_metric 'acc'"),
        ({}, {"train": improving}, "scored by the next round's training, and there was none"),
    ],
)
@every
def test_where_there_is_no_best_a_warning_says_why(workflow, arguments, options, reason):
    outcome = run_job(workflow(key_metric="acc", **arguments), **options)
    assert (outcome.error, outcome.models["best"]) == (None, None)
    assert [text for _, text in warnings(outcome) if text.startswith("there is no best") and reason in text]


def test_a_misspelt_key_metric_fails_a_sampled_job_too():
    error = run_job(FedAvg(num_rounds=50, sites_per_round=1, key_metric="ac"), train=improving).error
    assert (error["round"], "'ac'; evaluate returned acc" in error["message"]) == (9, True)


SITES = "abcde"
FATES = st.sampled_from(["fine"] * 4 + ["absent", "empty", "nan", "silent"])


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    levels=st.lists(st.integers(0, 20), min_size=1, max_size=8),
    fates=st.lists(st.fixed_dictionaries(dict.fromkeys(SITES, FATES)), min_size=8, max_size=8),
    metric=st.sampled_from(["dice", "loss"]),
    spread=st.sampled_from([0, 100]),
    by_input=st.booleans(),
    patience=st.sampled_from([None, 2]),
)
def test_random_rounds_have_a_sensible_best_or_a_warning(levels, fates, metric, spread, by_input, patience):
    """A site's score is its round's level, plus how easy the site is, which may count for far more."""
    sign, said, state, best, seen = -1 if metric == "loss" else 1, [], None, None, {}
    controller = Swarm(num_rounds=len(levels), key_metric=metric, patience=patience)

    def scores(round):
        found = {}
        for index, site in enumerate(SITES):
            fate = fates[round][site]
            value = math.nan if fate == "nan" else sign * (levels[round] + spread * index)
            metrics = {"other": 0.0} if fate == "silent" else {metric: value}
            if fate != "absent":
                found[site] = ccwf.Score(0 if fate == "empty" else 1 + index, metrics, scores_input=by_input)
        return found

    for round in range(len(levels)):
        ranking = Ranking(controller, state, lambda message, site=None: said.append(message))
        scored = round - by_input
        trainers = (scores(scored) if by_input and round else {}) | {"z": ccwf.Score(1)}
        record = ccwf.Round(contributors=trainers, scores={} if by_input else scores(round))
        record = ranking.rank(round, record, sampled=True)
        state = ranking.state
        finite = {site for site, fate in fates[scored].items() if fate == "fine"} if scored >= 0 else set()
        seen |= {scored: finite} if finite else {}
        is_best = bool((record.previous or record).best)
        if not finite or best is None:
            assert is_best == bool(finite)
        elif not spread or finite & seen[best]:
            assert is_best == (levels[scored] > levels[best])
        best = scored if is_best else best
        if ranking.is_final(round):
            break
    assert (best is None) == (not seen) == any(message.startswith("there is no best model: ") for message in said)
    if seen and not spread:
        assert levels[best] == max(levels[round] for round in seen)


@pytest.mark.parametrize("seed", range(12))
def test_random_jobs_end_with_the_best_model_or_a_warning(seed):
    """Through the whole engine, with sites that are drawn, empty, refused or without a finite score."""
    random = Random(seed)
    levels = random.sample(range(100), 6)
    fates = {(round, site): random.choice(["fine", "fine", "empty", "nan"]) for round in range(6) for site in SITES}

    def train(weights, ctx):
        fate = "fine" if ctx.round == 0 else fates[ctx.round, ctx.site]
        value = math.nan if fate == "nan" else ctx.round
        return ccwf.Result(weights={"w": weights["w"] * 0 + value}, examples=0 if fate == "empty" else 3)

    def evaluate(weights, ctx):
        fate = fates[5 - ctx.round, ctx.site] if seed % 4 else "nan"
        value = math.nan if fate == "nan" else levels[int(weights["w"][0])]
        return ccwf.Result(examples=0 if fate == "empty" else 2, metrics={"error": value})

    controller = FedAvg(num_rounds=6, sites_per_round=2, fraction_evaluate=0.6, min_clients=2, key_metric="error")
    outcome = run_job(controller, sites=SITES, train=train, evaluate=evaluate, job_seed=seed)
    assert outcome.error is None
    trained = [entry for entry in outcome.rounds if any(c["examples"] for c in entry["contributors"].values())]
    if finite := [entry["metrics"]["error"] for entry in trained if entry["metrics"].get("error") is not None]:
        assert levels[int(outcome.model("best")["w"][0])] == min(finite)
    else:
        assert any(text.startswith("there is no best model") for _, text in warnings(outcome))


@every
@pytest.mark.parametrize(
    ("arguments", "value"), [({"weigh_scores_by_examples": False}, 0.5), ({"score_weights": {"b": 0, "c": 0}}, 1)]
)
def test_the_result_gives_the_value_by_which_the_best_round_was_chosen(workflow, arguments, value):
    def evaluate(weights, ctx):
        return ccwf.Result(metrics={"m": {"a": 1, "b": 0.5, "c": 0}[ctx.site]}, examples=8 if ctx.site == "c" else 1)

    [entry] = run_job(workflow(key_metric="m", **arguments), evaluate=evaluate).workflows
    assert entry["best"]["value"] == pytest.approx(value)
    assert entry["rounds"][0]["metrics"] == {"m": pytest.approx(0.15)}
