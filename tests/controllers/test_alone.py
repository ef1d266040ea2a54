import html
import re

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Alone, CrossSiteEval, Swarm
from ccwf.integrations.tracked_values import values_of
from ccwf.report.baselines import CHANCE, SAME_DATA, STARTED_SHARED, comparison
from ccwf.report.html.sections import sections
from ccwf.report.recorded_result import RecordedResult
from ccwf.report.terminal.rounds import round_metrics
from ccwf.report.terminal.summary import summary
from ccwf.workflow.context import derive_seed
from tests.support.federation import SITES, run_job

TARGETS = {"a": 1.0, "b": 2.0, "c": 6.0}


def model(ctx):
    return {"w": np.random.default_rng(ctx.seed).normal(size=3) / 100, "own": np.zeros(1)}


def train(weights, ctx):
    """Heavy momentum, kept in ctx.state, overshoots the site's target. So the best round is not the last."""
    noise = np.random.default_rng(ctx.seed).normal(size=3) / 100
    ctx.state["speed"] = 0.9 * ctx.state.get("speed", 0) + 0.3 * (TARGETS[ctx.site] - weights["w"]) + noise
    ctx.state["steps"] = ctx.state.get("steps", 0) + 1
    return ccwf.Result(weights={"w": weights["w"] + ctx.state["speed"], "own": weights["own"] + 1}, examples=10)


def evaluate(weights, ctx):
    loss = float(np.abs(weights["w"] - TARGETS[ctx.site]).mean())
    metrics = {"loss": loss, "steps": ctx.state.get("steps", 0), "own": weights["own"][0]}
    return ccwf.Result(examples=10, metrics=metrics)


def plain_loop(site, rounds, first_workflow="swarm"):
    """The model after each round."""
    weights = model(ccwf.Context(seed=derive_seed(0, first_workflow, 0, "a")))
    ctx = ccwf.Context(site=site)
    models = []
    for round in range(rounds):
        ctx.seed = derive_seed(0, "alone", round, site)
        models.append(weights := train(weights, ctx).weights)
    return models


def run(*controllers, **options):
    return run_job(*controllers, **{"model": model, "train": train, "evaluate": evaluate} | options)


def as_bytes(weights):
    return {name: array.tobytes() for name, array in weights.items()}


def result_of(outcome):
    document = {key: value for key, value in vars(outcome).items() if key not in ("files", "trace", "sent")}
    return RecordedResult._from_document(document, None)


def swarm():
    return Swarm(num_rounds=4, key_metric="loss")


@pytest.fixture(scope="module")
def without_alone():
    return run(swarm(), CrossSiteEval(), local=["own"])


@pytest.fixture(scope="module", params=["before", "after"])
def with_alone(request):
    trainings = [Alone(num_rounds=5, key_metric="loss"), swarm()]
    return run(*trainings[:: 1 if request.param == "before" else -1], CrossSiteEval(), local=["own"])


def test_each_site_gets_the_best_model_of_a_plain_loop(with_alone):
    chosen = next(workflow["alone"] for workflow in with_alone.workflows if "alone" in workflow)
    for site in SITES:
        assert chosen[site] == {"round": 1, "metric": "loss"}
        assert as_bytes(with_alone.files[site]["alone"]) == as_bytes(plain_loop(site, 2)[-1])


def test_training_together_is_as_it_is_without_alone(with_alone, without_alone):
    for name in ("last", "best"):
        assert as_bytes(with_alone.model(name)) == as_bytes(without_alone.model(name))
    for site, row in without_alone.workflows[-1]["evaluations"].items():
        assert row.items() < with_alone.workflows[-1]["evaluations"][site].items()


def test_a_site_scores_its_model_with_the_state_and_local_tensors_of_that_round(with_alone):
    row = with_alone.workflows[-1]["evaluations"]["b"]
    assert (row["b alone"]["metrics"]["steps"], row["b alone"]["metrics"]["own"]) == (2, 2)
    assert (row["a alone"]["metrics"]["steps"], row["a alone"]["metrics"]["own"]) == (4, 4)


def test_the_summary_and_the_report_give_each_sites_gain_or_loss(with_alone):
    result = result_of(with_alone)
    rows = with_alone.workflows[-1]["evaluations"]
    gains = comparison(result).metrics[0]
    assert [row[2:] for row in gains.sites] == [
        (rows[site][f"{site} alone"]["metrics"]["loss"], rows[site]["best"]["metrics"]["loss"]) for site in SITES
    ]
    everywhere = [np.mean([row[f"{site} alone"]["metrics"]["loss"] for row in rows.values()]) for site in SITES]
    assert [row.alone for row in gains.on_all_data] == pytest.approx(everywhere)
    expected = ["gain" if row.together < row.alone else "loss" for row in gains.sites]
    assert [gains.verdict(row) for row in gains.sites] == expected
    for text in (summary(result), html.unescape("".join(sections(result)))):
        assert "loss on each site's own data (lower is better)" in text
        assert f"joining is a gain at {expected.count('gain')} of 3 sites" in text
        assert f"the shared one {np.mean([row['best']['metrics']['loss'] for row in rows.values()]):.4f}." in text
        assert "c update" in text
        assert SAME_DATA in text
        assert "not what it reaches alone" in text


def test_an_evaluation_on_other_data_is_not_said_to_favour_training_alone():
    def on_other_data(weights, ctx):
        return ccwf.Result(examples=10, metrics={"loss": 1.0 + (ctx.workflow == "cross_site_eval")})

    outcome = run(Alone(num_rounds=2, key_metric="loss"), swarm(), CrossSiteEval(), evaluate=on_other_data)
    result = result_of(outcome)
    assert comparison(result).doubts == [CHANCE]
    result.provenance["start_from"] = {"job_id": "earlier"}
    assert STARTED_SHARED in comparison(result).doubts


def test_the_scores_of_different_models_have_no_overall_value():
    """Pooled, this AUC would be high though no model tells any of its site's patients apart."""

    def metrics(ctx):
        ill = {"a": 1, "b": 2, "c": 4}[ctx.site]
        return {"auc": ccwf.AUC([1] * ill + [0] * (4 - ill), [ill] * 4), "loss": TARGETS[ctx.site]}

    outcome = run(
        Alone(num_rounds=2),
        train=lambda weights, ctx: ccwf.Result(weights=train(weights, ctx).weights, examples=4, metrics=metrics(ctx)),
        evaluate=lambda weights, ctx: ccwf.Result(examples=4, metrics=metrics(ctx)),
    )
    result = result_of(outcome)
    assert (outcome.error, outcome.warnings) == (None, [])
    for entry in outcome.rounds:
        assert (entry["metrics"], entry.get("pooled_training")) == ({}, None)
        assert entry["scores"]["a"]["metrics"] == {"auc": 0.5, "loss": 1.0}
    assert values_of(result)[None] == {}
    page = "".join(sections(result))
    assert "auc of each round" in page
    assert "overall" not in page


def test_the_progress_shows_the_span_of_the_sites_scores():
    scores = {site: ccwf.Score(10, {"loss": loss}) for site, loss in (TARGETS | {"d": float("nan")}).items()}
    record = ccwf.Round(scores=scores, alone=dict.fromkeys(scores, (0, None)))
    assert round_metrics(record, limit=4) == "loss 1.0000 to 6.0000 by site"


def test_a_last_model_is_compared_with_last_and_a_given_mode_decides():
    outcome = run(Alone(num_rounds=2), Swarm(num_rounds=4, key_metric="loss", key_metric_mode="max"), CrossSiteEval())
    gains = comparison(result_of(outcome)).metrics[0]
    row = gains.sites[2]
    assert row.together == outcome.workflows[-1]["evaluations"]["c"]["last"]["metrics"]["loss"]
    assert gains.verdict(row) == ("gain" if row.together > row.alone else "loss")


@pytest.mark.parametrize(("evaluatees", "senders"), [("@none", []), (["b"], ["b"])])
def test_a_model_leaves_only_where_the_evaluation_asks(evaluatees, senders):
    evaluation = CrossSiteEval(evaluatees=evaluatees, global_model_client="@none" if senders else None)
    outcome = run(Alone(num_rounds=2), evaluation, records=True)
    assert outcome.models == {"last": None, "best": None}
    kinds = {site: {entry.kind for entry in outcome.sent[site]} for site in "bc"}  # a sends the first model
    assert [site for site in "bc" if kinds[site] & {"model", "update"}] == senders
    for site, row in outcome.workflows[-1]["evaluations"].items():
        assert {name for name in row if name != "last"} == {f"{owner} alone" for owner in (site, *senders)}
    overall = {name.split("/")[2] for name, _ in values_of(result_of(outcome))[None]}
    assert overall - {"last"} == {f"{owner} alone" for owner in senders}  # one site's score is none over all sites


def test_a_site_below_min_examples_has_no_model_to_hand_out():
    outcome = run(Alone(min_clients=2), CrossSiteEval(), rules_at={"c": {"min_examples": 11}})
    assert list(outcome.workflows[-1]["evaluations"]["a"]) == ["a alone", "b alone", "last"]
    assert "alone" not in outcome.files["c"]


@pytest.mark.parametrize("lost", ["a", "b", "server", "files"])
def test_a_recovery_changes_no_byte(lost):
    async def story(federation):
        await federation.committed(1)
        name = "b" if lost == "files" else lost
        federation.crash(name)
        for path in (federation.directory / "b" / "recovery").glob("alone-*") if lost == "files" else ():
            path.unlink()
        federation.start(name)

    outcome = run(Alone(num_rounds=6), story=story)
    assert outcome.error is None
    for site in SITES:
        assert as_bytes(outcome.files[site]["alone"]) == as_bytes(plain_loop(site, 6, "alone")[-1])


def test_a_damaged_file_is_named():
    async def story(federation):
        await federation.committed(1)
        federation.crash("b")
        for path in (federation.directory / "b" / "recovery").glob("alone-*"):
            path.write_bytes(path.read_bytes()[:-1])
        federation.start("b")

    error = run(Alone(num_rounds=6), story=story).error
    assert re.search(r"trained alone cannot be restored: .*alone-v1-r\d is damaged", error["message"])


def test_a_site_that_was_away_makes_up_for_its_rounds():
    async def story(federation):
        await federation.committed(0)
        federation.crash("c")
        await federation.committed(4)
        federation.start("c")

    outcome = run(Alone(num_rounds=12, min_clients=2), story=story, task_seconds={"a": 5})
    assert "c" in outcome.rounds[3]["absent"]
    assert as_bytes(outcome.files["c"]["alone"]) == as_bytes(plain_loop("c", 12, "alone")[-1])


def test_on_one_site_patience_ends_it_and_the_summary_has_its_scores():
    outcome = run(Alone(num_rounds=50, key_metric="loss", patience=2), CrossSiteEval(), sites=["a"])
    assert len(outcome.rounds) == 4
    assert as_bytes(outcome.files["a"]["alone"]) == as_bytes(plain_loop("a", 2, "alone")[-1])
    text = summary(result_of(outcome))
    assert "each site's best of 4 rounds by loss" in text
    assert "the job's first model" in text
    assert "Gain" not in text


def test_a_stop_ends_it_and_not_the_training_after_it():
    async def story(federation):
        await federation.committed(1)
        federation.stop_job()

    outcome = run(Alone(num_rounds=50), swarm(), story=story)
    assert len(outcome.rounds) < 6
    assert len(outcome.workflows[1]["rounds"]) == 4
    assert as_bytes(outcome.files["b"]["alone"]) == as_bytes(plain_loop("b", len(outcome.rounds))[-1])


def test_a_resume_gives_it_more_rounds_after_the_job_has_completed():
    async def story(federation):
        await federation.until(lambda: federation.over)
        federation.resume({"alone.num_rounds": 5})

    outcome = run(Alone(num_rounds=3), swarm(), CrossSiteEval(), story=story)
    assert as_bytes(outcome.files["b"]["alone"]) == as_bytes(plain_loop("b", 5)[-1])
    assert outcome.workflows[-1]["evaluations"]["b"]["b alone"]["metrics"]["steps"] == 5


def test_a_misspelt_key_metric_fails_in_the_first_round():
    error = run(Alone(num_rounds=9, key_metric="lss")).error
    assert error["round"] == 0
    assert "no site reports the key_metric 'lss'" in error["message"]
