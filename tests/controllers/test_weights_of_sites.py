"""Sites that give no count of examples, or have none."""

import pytest

import ccwf
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from tests.support.federation import add_rank, run_job

averaging = pytest.mark.parametrize("workflow", [Swarm, FedAvg])


def warnings(outcome):
    return [(warning["site"], warning["message"]) for warning in outcome.warnings]


def uncounted_at(*sites):
    def task(weights, ctx):
        count = {} if ctx.site in sites else {"examples": 500}
        return ccwf.Result(weights=add_rank(weights, ctx).weights, metrics={"m": 1}, **count)

    return task


def empty_at(*sites):
    return lambda weights, ctx: ccwf.Result(weights={"w": weights["w"] + 1}, examples=10 * (ctx.site not in sites))


@averaging
@pytest.mark.parametrize("min_clients", [0, 2])
def test_a_job_fails_where_only_some_sites_count_their_examples(workflow, min_clients):
    error = run_job(workflow(min_clients=min_clients), train=uncounted_at("b")).error
    assert error["site"] == "b"
    assert "a, c gave a number of examples and b gave none" in error["message"]


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, CrossSiteEval])
def test_scores_are_not_weighed_where_only_some_sites_count_their_examples(workflow):
    error = run_job(workflow(), evaluate=uncounted_at("c")).error
    assert (error["site"], "the scores cannot be weighed" in error["message"]) == ("c", True)


@averaging
def test_where_no_site_counts_all_weigh_the_same_and_the_result_says_so(workflow):
    outcome = run_job(workflow(num_rounds=2), train=uncounted_at(*"abc"))
    assert outcome.model()["w"][0] == 4
    assert warnings(outcome) == [(None, "no site gave a number of examples with its update, so all weigh the same")]


def test_a_count_of_one_is_a_count():
    outcome = run_job(Swarm())
    assert (outcome.rounds[0]["contributors"]["a"]["examples"], outcome.error, outcome.warnings) == (1, None, [])


@pytest.mark.parametrize("workflow", [Swarm, FedAvg, Cyclic])
def test_a_site_without_examples_gets_one_warning(workflow):
    outcome = run_job(workflow(num_rounds=3), train=empty_at("b"))
    assert warnings(outcome) == [("b", "it had no examples to train on, and so no weight")]


@averaging
def test_a_site_whose_factor_is_zero_gets_a_warning(workflow):
    outcome = run_job(workflow(site_weights={"a": 0}))
    assert warnings(outcome) == [("a", "site_weights gives its updates no weight")]


def test_one_cause_names_twenty_sites_and_then_says_that_there_are_more():
    sites = [f"s{number}" for number in range(24)]
    named = [site for site, _ in warnings(run_job(FedAvg(), sites=sites, train=empty_at(*sites[1:])))]
    assert named == [*sites[1:21], None]


@pytest.mark.parametrize("strategy", ["fedavg", "fedavgm"])
def test_a_draw_of_only_empty_sites_keeps_the_model_and_uses_no_patience(strategy):
    controller = FedAvg(num_rounds=12, sites_per_round=1, key_metric="w", patience=1, strategy=strategy)
    outcome = run_job(
        controller, train=empty_at("a"), evaluate=lambda weights, ctx: ccwf.Result(metrics={"w": weights["w"][0]})
    )
    values = [0, *(entry["metrics"]["w"] for entry in outcome.rounds)]
    kept = [after == before for before, after in zip(values, values[1:], strict=False)]  # noqa: RUF007
    assert kept == ["a" in entry["contributors"] for entry in outcome.rounds]
    assert (len(kept), any(kept)) == (12, True)
    assert (None, "a round had no update with any weight, so its model stayed as it was") in warnings(outcome)


def test_a_round_that_closes_with_only_an_empty_sites_update_keeps_the_model():
    controller = Swarm(num_rounds=3, min_responses_required=1, wait_time_after_min_resps_received=5)

    async def story(federation):
        await federation.committed(0)
        federation.task_seconds.clear()

    outcome = run_job(controller, train=empty_at("a"), task_seconds={"b": 7, "c": 7}, story=story)
    assert list(outcome.rounds[0]["absent"]) == ["b", "c"]
    assert outcome.model()["w"][0] == 2


def test_a_sampled_job_that_never_trained_fails():
    error = run_job(FedAvg(num_rounds=3, sites_per_round=1), train=empty_at(*"abc")).error
    assert "in any round" in error["message"]
