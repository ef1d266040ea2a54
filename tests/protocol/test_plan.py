"""The argument table: defaults, floors and policies."""

import pytest

import ccwf
from ccwf.config.arguments import declared
from ccwf.controllers import CrossSiteEval, Cyclic, Swarm
from ccwf.job.site_arguments import faults
from ccwf.protocol.plan import Workflow, make_plan

SITES = ("c", "a", "b")


def plan(seed=0, **arguments):
    return make_plan(0, Workflow("wf", "wf", ccwf.ServerSideController(**arguments)), SITES, seed)


def test_defaults():
    assert {name: argument.default for name, argument in declared(ccwf.ServerSideController).items()} == {
        "num_rounds": 1,
        "start_round": 0,
        "task_name_prefix": "wf",
        "participating_clients": None,
        "starting_client": None,
        "starting_client_policy": "ANY",
        "result_clients": None,
        "result_clients_policy": "ALL",
        "configure_task_timeout": 300,
        "start_task_timeout": 10,
        "end_workflow_timeout": 2,
        "max_status_report_interval": 90,
        "progress_timeout": 3600,
        "task_check_period": 0.5,
        "job_status_check_interval": 2,
        "private_p2p": True,
        "site_order": "job",
        "min_clients": 0,
        "on_error": "fail",
    }
    assert (plan().participants, plan().starter, plan().result_sites, plan().quorum) == (SITES, "c", SITES, 3)
    assert [kind().task_name_prefix for kind in (Swarm, Cyclic, CrossSiteEval)] == [
        "swarm",
        "cyclic",
        "cross_site_eval",
    ]


@pytest.mark.parametrize(
    ("name", "lowest", "too_low"),
    [
        ("num_rounds", 1, 0),
        ("start_round", 0, -1),
        ("configure_task_timeout", 1, 0.99),
        ("start_task_timeout", 0.01, 0),
        ("end_workflow_timeout", 1, 0.99),
        ("max_status_report_interval", 10, 9.99),
        ("progress_timeout", 5, 4.99),
        ("task_check_period", 0.01, 0),
        ("job_status_check_interval", 0.01, 0),
        ("min_clients", 0, -1),
    ],
)
def test_floors(name, lowest, too_low):
    assert getattr(ccwf.ServerSideController(**{name: lowest}), name) == lowest
    with pytest.raises(ccwf.ConfigError, match=f"{name} must be (at least|more than)"):
        ccwf.ServerSideController(**{name: too_low})


def test_every_bad_argument_is_named_at_once():
    with pytest.raises(ccwf.ConfigError) as caught:
        Swarm(num_round=2, progress_timeout=float("nan"), private_p2p="maybe", starting_client_policy="any")
    assert len(caught.value.faults) == 4
    assert "Did you mean 'num_rounds'?" in str(caught.value)
    assert "Did you mean 'ANY'?" in str(caught.value)


def test_starting_client_policies():
    assert plan(participating_clients=["b", "a"]).starter == "a"
    assert plan(starting_client_policy="EMPTY").starter is None
    assert plan(starting_client_policy="DISALLOW", starting_client="b").starter == "b"
    drawn = [plan(seed, starting_client_policy="RANDOM").starter for seed in range(30)]
    assert set(drawn) == set(SITES)
    assert drawn == [plan(seed, starting_client_policy="RANDOM").starter for seed in range(30)]


def test_result_clients_policies():
    assert plan(result_clients_policy="ANY").result_sites == ("c",)
    assert plan(result_clients_policy="EMPTY").result_sites == ()
    assert plan(result_clients_policy="DISALLOW", result_clients=["b", "c"]).result_sites == ("c", "b")


@pytest.mark.parametrize(
    ("controller", "fault"),
    [
        (Swarm(participating_clients=["a"]), "at least 2 sites"),
        (Swarm(participating_clients=["a", "B"]), "'B', which is not one of the job's sites. Did you mean 'b'?"),
        (Swarm(participating_clients=["a", "b", "a"]), "names 'a' twice"),
        (Swarm(participating_clients=["a", "b"], starting_client="c"), "'c', which is not a participant"),
        (Swarm(result_clients=["x"]), "'x', which is not a participant"),
        (Swarm(aggr_clients=["x"]), "aggr_clients names 'x'"),
        (Swarm(starting_client="@none"), "'@none', which is not a participant"),
        (Swarm(starting_client_policy="DISALLOW"), "starting_client must be given"),
        (Swarm(result_clients_policy="DISALLOW"), "result_clients must be given"),
        (Swarm(starting_client_policy="EMPTY"), "training needs a starting client"),
        (Swarm(min_clients=1), "or at least 2"),
        (Swarm(min_clients=4), "only 3 sites"),
        (Cyclic(patience=2), "needs a key_metric"),
        (CrossSiteEval(evaluatees="@none", global_model_client="@none"), "no model to score"),
    ],
)
def test_rules_that_span_arguments(controller, fault):
    [(_, found)] = faults(controller, SITES, fewest=len(SITES))
    assert fault in found
