"""How a starting model's values go into the model that a job's code builds."""

import numpy as np
import pytest

from ccwf.errors import Error
from ccwf.execution.calls import Outcome
from ccwf.execution.local_split import LocalSplit
from ccwf.execution.starting_values import with_starting_values
from ccwf.tensors.entries import model_entries
from ccwf.tensors.local_tensors import local_tensors_in, with_local_tensors
from ccwf.tensors.packed import pack
from ccwf.workflow.value_codec import NO_STATE

START = {"b": np.array([1 + 2**-20, -np.inf], "f4"), "a": np.array([3, 4], "f4")}


def started(model, patterns=(), were_local=(), sets_local=True):
    split = LocalSplit(patterns, None)
    built = Outcome(split.split_first_model(model), state=with_local_tensors(NO_STATE, split.local))
    return with_starting_values(built, model_entries(START), set(were_local), sets_local)


def zeros(**tie):
    model = pack({"a": np.zeros(2, "f4"), "b": np.zeros(2, "f4")})
    return model.described_as([model.layout.tensors[0], model.layout.tensors[1]._replace(**tie)])


def test_the_code_gives_the_order_and_the_buffers_and_no_value_is_rounded():
    built = pack({"a": np.zeros(2, "f8"), "b": np.zeros(2, "f2")})
    model = started(built.described_as(tensor._replace(buffer=True) for tensor in built.layout.tensors)).model
    assert [(t.name, t.dtype, t.buffer) for t in model.layout.tensors] == [
        ("a", "float64", True),
        ("b", "float32", True),
    ]
    assert {name: list(view) for name, view in model.views().items()} == {n: list(v) for n, v in START.items()}
    model.check_finite()  # the infinity is a constant, as in any first model


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (pack({"a": np.zeros(2), "c": np.zeros(2)}), "it lacks 'c', and it has 'b', which the code's model lacks"),
        (pack({"a": np.zeros(3), "b": np.zeros(2)}), r"tensor 'a' has shape \(2,\), not \(3,\)"),
        (pack({"a": np.zeros(2, "i4"), "b": np.zeros(2)}), "tensor 'a' has dtype float32, not int32"),
        (zeros(tied_to="a"), "the code ties 'b' to 'a', and their values differ"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_name(model, fault):
    with pytest.raises(Error, match=f"the starting model does not fit the model that this job's code builds: {fault}"):
        started(model)


def test_arrays_that_were_one_by_chance_are_parted():
    assert not started(zeros(tied_to="a", loose_tie=True)).model.layout.ties


@pytest.mark.parametrize(("sets_local", "values"), [(True, [3, 4]), (False, [0, 0])])
def test_local_tensors_get_their_values_unless_the_site_has_its_own(sets_local, values):
    outcome = started(zeros(), ["a"], sets_local=sets_local)
    assert list(outcome.model.layout.by_name) == ["b"]
    assert list(local_tensors_in(outcome.state).values.view("a")) == values


def test_a_tensor_that_was_local_never_becomes_shared():
    with pytest.raises(Error, match="kept 'b' at each site, and this job would send that to others"):
        started(zeros(), ["a"], were_local=["b"])
