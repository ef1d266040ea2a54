"""Tensors that a script leaves out of its updates go on training at its site."""

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Swarm
from ccwf.executors.script_base import ScriptBase
from tests.executors.conftest import only_command, only_script
from tests.executors.job_process import JobProcess
from tests.support.federation import run_job

PERSONAL = """
    net = {"own": flare.state.get("own")} if sys.argv[1:] == ["keep"] else {}
    while flare.is_running():
        net |= flare.receive().params
        if flare.is_train():
            net = {name: value + 1 for name, value in net.items()}
            if sys.argv[1:] == ["keep"]:
                flare.state["own"] = net["own"]
            flare.log("own", net["own"])
            flare.send(flare.FLModel("DIFF" if sys.argv[1:] == ["diff"] else "FULL", {"shared": net["shared"]}))
        else:
            flare.send(flare.FLModel(metrics={"own": net["own"]}))
"""
FIRST = {"shared": 0, "own": 10}


def own_values(process, rounds):
    for round in rounds:
        assert process.train(round, **FIRST) == {"shared": 1, "own": 10}
    return [value for _, _, value in process.logged[-len(rounds) :]]


def test_they_are_handed_over_once_and_scored_as_the_site_has_trained_them(site):
    process = JobProcess(site, PERSONAL, tasks=["train", "evaluate"])
    assert own_values(process, range(3)) == [11, 12, 13]
    assert process.evaluate(2, **FIRST) == {"own": 13}
    process.workflow = 1
    assert process.evaluate(0, **FIRST) == {"own": 13}
    about_the_models, about_the_script = process.warnings
    assert about_the_models == "updates leave out 'own', so the job's models keep the first values of those tensors"
    assert "train.py leaves 'own' out of its updates. Its later params lack them" in about_the_script


@only_script
def test_models_that_sites_submit_are_scored_whole(site):
    process = JobProcess(site, PERSONAL, tasks=["train", "evaluate", "submit_model"])
    own_values(process, range(2))
    process.workflow = 1
    assert process.evaluate(0, shared=0, own=77) == {"own": 77}
    process.workflow = 0
    process.train(2, **FIRST)
    assert any("may have replaced its own values" in warning for warning in process.warnings)


@only_script
def test_those_in_the_scripts_state_outlive_a_restart(site):
    process = JobProcess(site, PERSONAL, args="keep")
    own_values(process, range(3))
    process.restart(committed=1)
    assert own_values(process, (2, 3)) == [13, 14]
    assert "started anew, and is not given them" in process.warnings[-1]


@only_script
def test_a_round_that_is_scored_again_with_later_values_gets_a_warning(site):
    process = JobProcess(site, PERSONAL, tasks=["train", "evaluate"])
    own_values(process, range(3))
    process.go_back_to(committed=0)
    process.train(1, **FIRST)
    assert process.evaluate(1, **FIRST) == {"own": 13}
    assert "scored a round again" in process.warnings[-1]


@only_script
def test_a_script_that_starts_with_nothing_is_given_their_first_values_with_a_warning(site):
    process = JobProcess(site, PERSONAL, min_clients=2)
    own_values(process, range(2))
    process.restart(committed=1)
    assert own_values(process, (2, 3)) == [11, 12]
    assert "started anew, and is given their first values" in process.warnings[-1]


@only_command
def test_a_command_that_is_launched_for_each_task_always_gets_its_frozen_layers(site):
    assert own_values(JobProcess(site, PERSONAL, launch_once=False), range(2)) == [11, 11]


@only_command
def test_in_nvflares_layout_not_even_a_new_process_is_given_them_again(site, monkeypatch):
    monkeypatch.setattr(ScriptBase, "_withholds_left_out_tensors", True)
    process = JobProcess(site, PERSONAL.replace("else {}", "else {'own': 50}"), launch_once=False)
    assert own_values(process, range(2)) == [11, 51]


@only_script
def test_a_stateless_script_always_gets_the_whole_model(site):
    assert own_values(JobProcess(site, PERSONAL, stateless=True), range(2)) == [11, 11]


@only_script
def test_a_difference_leaves_them_in_the_model_as_in_nvflare_and_says_so(site):
    process = JobProcess(site, PERSONAL, args="diff")
    assert own_values(process, range(2)) == [11, 11]
    assert "sends a difference, and so is given their first values" in process.warnings[-1]


@only_script
def test_a_script_that_fails_without_them_is_told_why(site):
    process = JobProcess(site, PERSONAL.replace("net |=", "net ="))
    process.train(0, **FIRST)
    with pytest.raises(ccwf.Error, match="KeyError"):
        process.train(1, **FIRST)
    assert "set 'stateless: true'" in process.warnings[-1]


BY_NAME = PERSONAL.replace(
    "flare.receive().params", "{name: flare.receive().params[name] for name in ('shared', 'own')}"
)
TORCH = """
    import copy, torch
    net = torch.nn.ParameterDict({name: torch.zeros(1, dtype=torch.float64) for name in ("shared", "own")})
    while flare.is_running():
        model = flare.receive()
        {load}
        for value in net.state_dict().values():
            value += 1
        flare.log("own", net["own"])
        flare.send(flare.FLModel(params={"shared": net["shared"]}))
"""


def test_a_script_that_reads_them_by_name_keeps_getting_its_frozen_layers(site):
    process = JobProcess(site, BY_NAME)
    assert own_values(process, range(2)) == [11, 11]
    assert any("gets their first values in each task" in warning for warning in process.warnings)


@only_script
def test_in_nvflares_layout_it_fails_for_that_as_in_nvflare(site, monkeypatch):
    monkeypatch.setattr(ScriptBase, "_withholds_left_out_tensors", True)
    process = JobProcess(site, BY_NAME)
    process.train(0, **FIRST)
    with pytest.raises(ccwf.Error, match="KeyError"):
        process.train(1, **FIRST)


@only_script
@pytest.mark.parametrize(
    ("load", "tensors", "expected"),
    [
        ("net.load_state_dict(model.params)", "torch", [11, 11, 11]),
        ("net.load_state_dict({k: torch.tensor(v) for k, v in model.params.items()})", "numpy", [11, 11, 11]),
        ("net.load_state_dict(copy.deepcopy(model.params), strict=False)", "torch", [11, 12, 13]),
        (
            "net.load_state_dict(net.state_dict() | model.params) if model.current_round "
            "else net.load_state_dict(model.params)",
            "torch",
            [11, 12, 13],
        ),
    ],
)
def test_only_a_strict_load_that_would_fail_gets_their_first_values(site, load, tensors, expected):
    pytest.importorskip("torch")
    process = JobProcess(site, TORCH.replace("{load}", load), tensors=tensors)
    assert own_values(process, range(3)) == expected
    assert any("loads the model strictly" in warning for warning in process.warnings) == (expected[-1] == 11)


def test_a_function_is_given_them_in_every_task_and_the_job_says_so():
    given = []

    def train(weights, ctx):
        given.append(weights["own"].item())
        return ccwf.Result(weights={"shared": weights["shared"] + 1})

    outcome = run_job(Swarm(num_rounds=2), model=lambda ctx: {"shared": np.zeros(1), "own": np.ones(1)}, train=train)
    assert given == [1] * 6
    [message] = [warning["message"] for warning in outcome.warnings if "'own'" in warning["message"]]
    assert message.endswith("To train them at each site, see weights.local")
