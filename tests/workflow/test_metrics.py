import collections

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Swarm
from ccwf.workflow.metrics import flatten
from tests.support.federation import run_job

Pair = collections.namedtuple("Pair", "low high")


def test_containers_give_a_name_to_each_of_their_numbers():
    values = {
        "dice": {"liver": 0.5, 7: [1, np.float32(2)]},
        "matrix": np.array([[1], [2]]),
        "range": Pair(3, 4),
        "one": np.ones(1),
        "none": [],
    }
    numbers = {"dice/liver": 0.5, "dice/7/0": 1, "dice/7/1": 2, "matrix/0/0": 1, "matrix/1/0": 2, "one": 1}
    assert flatten(values) == (numbers | {"range/low": 3, "range/high": 4}, {})


def test_a_part_that_is_no_number_is_named_and_the_rest_is_kept():
    numbers, faults = flatten({"report": {"f1": 0.5, "model": "resnet"}, "nothing": None})
    assert numbers == {"report/f1": 0.5}
    assert faults == {"report": "holds a str, not a number", "nothing": "is a NoneType, not a number"}


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (np.zeros(257), "more than 256 numbers"),
        ([0] * 257, "more than 256 numbers"),
        (dict.fromkeys(range(1000), 0), "limit of 1,000 numbers in all"),
        (holding_itself(), "nested more than 8 deep"),
        ({"x" * 200: 1}, "more than 200 characters"),
        ({"key": 2}, "name that is taken"),
        ({1: 2, "1": 3}, "name that is taken"),
    ],
)
def test_what_breaks_a_limit_is_left_out_whole_and_displaces_no_single_number(value, fault):
    numbers, faults = flatten({"m": value, "m/key": 1})
    assert numbers == {"m/key": 1}
    assert fault in faults["m"]


def test_functions_report_and_log_containers_and_steps():
    def train(weights, ctx):
        ctx.log("lr", [0.5, 0.25], step=np.int64(40))
        return ccwf.Result(weights={"w": weights["w"] + 1}, metrics={"loss": {"ce": 2}})

    def evaluate(weights, ctx):
        return ccwf.Result(metrics={"dice": np.array([0.25, 0.75])})

    outcome = run_job(Swarm(num_rounds=1, key_metric="dice/1"), train=train, evaluate=evaluate)
    assert outcome.rounds[0]["contributors"]["a"]["metrics"] == {"loss/ce": 2}
    assert outcome.workflows[0]["best"]["value"] == 0.75
    logged = [(entry["name"], entry["value"], entry["step"]) for entry in outcome.logged if entry["site"] == "a"]
    assert logged == [("lr/0", 0.5, 40), ("lr/1", 0.25, 40)]


@pytest.mark.parametrize(("value", "step"), [("text", None), ({"a": None}, None), (1, 0.5), (1, 2**63)])
def test_a_function_cannot_log_what_would_be_dropped(value, step):
    with pytest.raises(TypeError, match="'lr'"):
        ccwf.Context().log("lr", value, step)
