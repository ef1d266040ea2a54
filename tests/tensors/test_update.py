"""What training returns becomes an update exactly, or is refused by the tensor's name."""

import io
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import ccwf
from ccwf.tensors.packed import pack
from ccwf.tensors.update import pack_update

BFLOAT16 = ml_dtypes.bfloat16


def update(first, trained, difference=False, warn=lambda message: None):
    return pack_update(trained, pack(first), difference, warn=warn, first_round=True)[0].copy()


def quantised():
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64), "view_as_real"),
        (lambda: np.ones(2, complex), "real and imaginary"),
        (lambda: torch.ones(2).to(torch.float8_e5m2), "Convert it to float32"),
        (lambda: np.ones(2, ml_dtypes.float8_e5m2), "Convert it to float32"),
        (lambda: torch.ones(2).to_sparse(), "to_dense"),
        (quantised, "floating point"),
        (lambda: torch.ones(2, device="meta"), "no values yet"),
        (torch.nn.parameter.UninitializedParameter, "lazy module"),
        (lambda: np.ma.masked_equal([1.0, 2.0], 2), "two tensors"),
        (lambda: None, "Use one of"),
    ],
)
def test_a_tensor_that_cannot_be_held_is_refused_with_its_name_and_a_remedy(make, remedy):
    with pytest.raises(ccwf.Error, match=f"tensor 'odd' .*{remedy}"):
        pack({"odd": make()})
    with pytest.raises(ccwf.Error, match=f"tensor 'odd' .*{remedy}"):
        update({"odd": np.ones(2)}, {"odd": make()})


@pytest.mark.parametrize(
    ("value", "fault"),
    [({"file": io.BytesIO()}, r"\['file'\] is a BytesIO"), (bytes(5 << 20), "at most 4 MiB")],
    ids=["object", "large"],
)
def test_extra_state_that_cannot_travel_is_refused_by_name(value, fault):
    with pytest.raises(ccwf.Error, match=fault) as raised:
        pack({"layer._extra_state": value})
    assert "layer._extra_state" in str(raised.value)


@pytest.mark.parametrize(
    ("first", "trained", "expected"),
    [
        (BFLOAT16, "f4", "f4"),
        ("f2", "f4", "f4"),
        ("f2", "f8", "f8"),
        ("f2", BFLOAT16, "f4"),
        (BFLOAT16, BFLOAT16, BFLOAT16),
        ("f4", "f2", "f4"),
        ("f4", "f8", "f4"),
        ("f4", "i8", "f4"),
    ],
)
@pytest.mark.parametrize("difference", [False, True])
def test_half_precision_widens_and_float32_stays(first, trained, expected, difference):
    found = update({"w": np.ones(2, first)}, {"w": np.full(2, 3, trained)}, difference)["w"]
    assert (found.dtype, found.tolist()) == (expected, [3 + difference] * 2)


@pytest.mark.parametrize("difference", [False, True])
def test_float32_widens_where_it_would_round_the_training_away(difference):
    said = []
    first = {"w": np.ones(5000, "f4"), "b": np.ones(1, "f4")}
    steps = {"w": np.full(5000, 1e-9), "b": np.array([0.1])}
    found = update(first, {name: step + (not difference) for name, step in steps.items()}, difference, said.append)
    assert (found["w"][0], found["b"].dtype) == (1 + 1e-9, "f4")
    assert said == ["tensor 'w' is now float64, since float32 would round its training away"]


def test_half_precision_widens_where_it_would_round_its_own_difference_away():
    found = update({"w": np.ones(2, BFLOAT16)}, {"w": np.full(2, 2**-12, BFLOAT16)}, difference=True)["w"]
    assert (found.dtype, found[0]) == ("f4", 1 + 2**-12)


@pytest.mark.parametrize(("difference", "expected"), [(False, 3), (True, 13)])
def test_batch_norms_count_is_rounded_since_code_that_scales_a_state_dict_scales_it_too(difference, expected):
    name = "bn.num_batches_tracked"
    assert update({name: torch.tensor(10)}, {name: torch.tensor(9) * 0.3}, difference)[name] == expected


def test_an_update_says_exactly_which_tensors_are_unchanged():
    first = {"a": np.ones(0), "b": np.ones(1), "c": np.ones(40_000), "d": np.ones(1, "i1"), "e": np.ones(1, "i1")}
    trained = first | {"b": np.zeros(1), "c": np.append(first["c"][1:], 2), "e": np.zeros(1, "i1")}
    tensors = pack_update(trained, pack(first))[0].layout.tensors
    assert [tensor.name for tensor in tensors if tensor.unchanged] == ["a", "d"]


@pytest.mark.parametrize(
    ("first", "trained", "difference", "fault"),
    [
        (np.array([0]), [0.25], False, "fraction, but is int64"),
        (np.array([0]), [0.25], True, "fraction, but is int64"),
        (np.array([True]), [0.5], False, "fraction"),
        (np.array([True]), [2], False, "does not fit bool"),
        (np.array([2**63 - 1]), [1], True, "does not fit int64"),
        (np.array([0]), np.array([2**63], np.uint64), False, "does not fit int64"),
        (np.array([0], np.uint8), [-1], True, "does not fit uint8"),
        (np.array([0]), [1e30], False, "does not fit int64"),
    ],
)
def test_an_integer_tensor_is_never_rounded_or_wrapped(first, trained, difference, fault):
    with pytest.raises(ccwf.Error, match=f"tensor 'n' .*{fault}"):
        update({"n": first}, {"n": trained}, difference)


def test_a_difference_is_added_exactly_to_large_integers():
    first = {"n": np.array([2**62 + 1, 5]), "u": np.array(2**64 - 1, np.uint64)}
    found = update(first, {"n": np.array([0.0, -7.0]), "u": np.array(-1)}, difference=True)
    assert (found["n"].tolist(), found["u"]) == ([2**62 + 1, -2], 2**64 - 2)


@pytest.mark.parametrize("trained", [[-np.inf, np.inf], [-np.inf, np.nan], [np.inf, 0], [np.nan, 0]])
def test_a_new_infinity_or_nan_is_refused_beside_a_constant_one(trained):
    with pytest.raises(ccwf.Error, match="tensor 'mask' holds"):
        update({"mask": np.array([-np.inf, 0])}, {"mask": trained})


def test_a_difference_cannot_replace_an_infinity():
    with pytest.raises(ccwf.Error, match=r"'low' had an infinity.* whole weights"):
        update({"low": np.array(np.inf)}, {"low": 3 - np.array(np.inf)}, difference=True)


def test_a_list_is_taken_in_the_models_order_and_must_be_whole():
    first = {"z": np.zeros(1), "a": np.zeros(1)}
    assert {name: value[0] for name, value in update(first, [[1.0], [2.0]]).items()} == {"z": 1, "a": 2}
    with pytest.raises(ccwf.Error, match="has 1 tensors, and the model has 2"):
        update(first, [[1.0]])


@pytest.mark.parametrize("trained", [{"a": [2.0]}, {"b": [2.0]}, {"a": [1.0], "b": [2.0]}, {"a": [2.0], "b": [2.0]}])
def test_training_under_either_name_reaches_both(trained):
    packed, omitted = pack_update(trained, pack(dict.fromkeys("ab", torch.ones(1))))
    assert ([value[0] for value in packed.copy().values()], omitted) == ([2, 2], ())


def test_tied_tensors_that_were_trained_apart_are_refused():
    with pytest.raises(ccwf.Error, match="'a' and 'b' are tied in the model, and differ"):
        update(dict.fromkeys("ab", torch.ones(1)), {"a": [2.0], "b": [3.0]})


def test_one_numpy_array_under_two_names_is_a_tie_until_training_parts_them():
    first = dict.fromkeys("ab", np.ones(1))
    said = []
    assert update(first, {"a": [2.0]}, warn=said.append)["b"] == 2
    assert update(first, {"a": [2.0], "b": [1.0]}, warn=said.append)["b"] == 1
    assert ["'b' follows 'a'" in said[0], "trained apart" in said[1]] == [True, True]


def test_a_tie_that_the_first_model_may_have_lost_gets_a_warning():
    said = []
    table = np.arange(4.0).reshape(2, 2)
    update({"embed": table * 0, "head": table * 0}, {"embed": table}, warn=said.append)
    kept, trained = "head.original_module.weight", "head.modules_to_save.default.weight"
    update({kept: table, trained: table.copy()}, {trained: table + 1}, warn=said.append)
    assert said == []
    update({"embed": table, "head": table.copy()}, {"embed": table + 1}, warn=said.append)
    assert "'head' is left out of the update, and was equal to 'embed'" in said[0]


def test_tensors_that_are_merely_equal_or_empty_are_not_tied():
    whole = torch.zeros(4)
    first = {"a": whole[:2], "b": whole[2:], "c": torch.zeros(2), "none": torch.zeros(0), "nothing": torch.zeros(0)}
    assert not any(tensor.tied_to for tensor in pack(first).layout.tensors)
