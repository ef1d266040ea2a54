"""The rings, the pads and the exact encoding, without any job."""

import math
import random

import numpy as np
import pytest

import ccwf
from ccwf.errors import outline
from ccwf.runtime.sums.exact_encoding import MAX_NUMBERS, ExactEncoding, checked_arrays
from ccwf.runtime.sums.pads import Pads, pad, pad_key
from ccwf.runtime.sums.rings import Ring


def vector_of(integers, bits):
    return np.frombuffer(b"".join((n % 2**bits).to_bytes(bits // 8, "little") for n in integers), np.uint8).copy()


def summed(*inputs):
    checked = [checked_arrays({"x": given}, len(inputs)) for given in inputs]
    encoding = ExactEncoding.of(checked[0])
    total = np.zeros(encoding.nbytes, np.uint8)
    for arrays in checked:
        encoding.add(total, encoding.encode(arrays))
    return encoding.decode(total)["x"]


def test_the_known_key_and_pads():
    key = pad_key(bytes(32) + b"\1" * 32, b"\2" * 32)
    assert key.hex() == "3166a402a92081ca81dc99daa523b92610292420f36ea0ad0fc5221fdcc51a8b"
    assert np.frombuffer(pad(key, 0).update(bytes(8)), "<u4").tolist() == [0x86D291C3, 0x94EAC45B]


@pytest.mark.parametrize("bits", [8, 16, 32, 64, 256])
def test_a_ring_adds_and_subtracts_as_pythons_integers_do(bits):
    edges = [0, 1, -1, 2**64 - 1, 2**64, 2**128 - 1, 2**192 - 1, -(2**64), random.Random(0).getrandbits(256)]
    pairs = [(a, b) for a in edges for b in edges]
    firsts, seconds = (vector_of(column, bits) for column in zip(*pairs, strict=True))
    total = firsts.copy()
    Ring(bits).add(total, seconds)
    assert (total == vector_of([a + b for a, b in pairs], bits)).all()
    Ring(bits).subtract(firsts, seconds)
    assert (firsts == vector_of([a - b for a, b in pairs], bits)).all()


def test_a_vector_is_masked_alike_in_any_pieces():
    pads = Pads([b"a" * 64], [b"b" * 64], {})
    whole = np.arange(200, dtype=np.uint8)
    pieces = whole.copy()
    pads.mask(whole, Ring(32), b"context")
    for start in range(0, 200, 20):
        pads.mask(pieces[start : start + 20], Ring(32), b"context", start)
    assert (pieces == whole).all()


def test_floats_add_up_exactly():
    assert summed(1e30, 1.0, -1e30) == 1
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(5, 2000)) * 10.0 ** rng.integers(-12, 25, (5, 2000))
    assert summed(*inputs).tolist() == [math.fsum(column) for column in inputs.T]


@pytest.mark.parametrize("sites", [3, 4, 50])
@pytest.mark.parametrize("sign", [1, -1])
def test_nothing_wraps_with_all_sites_at_the_limit_and_more_is_refused(sites, sign):
    integer = sign * ((2**63 - 1) // sites)
    assert summed(*[integer] * sites) == integer * sites
    number = sign * math.nextafter(2**127 / sites, 0)
    assert summed(*[number] * sites) == math.fsum([number] * sites)
    for beyond in (integer + sign, sign * math.nextafter(2**127 / sites, math.inf)):
        with pytest.raises(ccwf.Error, match="could overflow"):
            summed(*[beyond] * sites)


@pytest.mark.parametrize(
    ("arrays", "fault"),
    [
        ({"secret": [1, math.nan]}, "holds NaN or infinity"),
        ({"secret": -math.inf}, "holds NaN or infinity"),
        ({"secret": 1e308}, "could overflow"),
        ({"secret": np.uint64(2**64 - 1)}, "could overflow"),
        ({"secret": np.int64(-(2**63))}, "could overflow"),
        ({"secret": 2**64}, "is not an array of floats"),
        ({"secret": "text"}, "is not an array of floats"),
        ({"secret": None}, "is not an array of floats"),
        ({"secret": 1j}, "is not an array of floats"),
        ({"secret": [[1], [1, 2]]}, "is not an array of floats"),
        ({"secret": np.zeros(MAX_NUMBERS + 1, bool)}, "at most 1,048,576 numbers"),
        (dict.fromkeys(map(str, range(1001)), 1), "at most 1,000 arrays"),
        ({1: 1}, "whose keys are text"),
        (np.ones(3), "takes a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_summed_exactly_is_refused_in_words_that_may_leave_the_site(arrays, fault):
    with pytest.raises(ccwf.Error) as caught:
        checked_arrays(arrays, 3)
    assert fault in outline(caught.value)
    assert "secret" not in outline(caught.value)
