from collections import Counter, OrderedDict, deque

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ccwf
from ccwf.codec import encode
from ccwf.errors import ProtocolError
from ccwf.tensors.plain import MAX_DEPTH
from ccwf.testing import clock
from ccwf.workflow.value_codec import _Flattener, freeze, from_bytes, thaw, to_bytes


def again(value):
    return clock.run(from_bytes(*to_bytes(value, "value")))


@pytest.mark.parametrize(
    "value",
    [
        None,
        [True, 1, -(2**63), 2**127, 1.5, float("inf"), "é", b"\0"],
        {1: ("a", []), ("x", 2): {}, "list": ["tuple", 1]},
        np.float32(0.1),
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.random.default_rng(0).bit_generator.state,
        ccwf.Score(3, {"m": 0.5}),
    ],
)
def test_values_come_back_with_their_types(value):
    assert repr(again(value)) == repr(value)


EDGES = [sign * 2**bits + step for bits in (5, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)]
LENGTHS = st.sampled_from([0, 15, 16, 31, 32, 255, 256, 65535, 65536])  # where MessagePack changes its header
KEYS = st.none() | st.booleans() | st.integers() | st.sampled_from(EDGES) | st.text() | st.binary()
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.complex_numbers(),
    st.builds(range, st.integers(), st.integers()),
    st.builds(lambda item, length: item * length, st.sampled_from(["x", "é", b"x"]), LENGTHS),
    st.builds(np.float32, st.floats(width=32))
    | st.builds(np.int8, st.integers(-128, 127))
    | st.builds(np.str_, st.text()),
    st.builds(ccwf.Score, st.integers(0, 2**53), st.dictionaries(st.text(), st.floats() | st.just(np.float32(0.1)))),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(lambda kind, items: kind(items), st.sampled_from([list, tuple, deque]), st.lists(inner, max_size=17)),
        st.builds(lambda kind, d: kind(d), st.sampled_from([dict, OrderedDict, Counter]), st.dictionaries(KEYS, inner)),
        st.frozensets(KEYS),
    ),
    max_leaves=20,
)


def as_msgspec_writes_it(value):
    flattener = _Flattener("value")
    tree = flattener.flatten(value, "value")
    return msgspec.msgpack.encode((bool(flattener.arrays), tree))


@given(VALUES)
@settings(deadline=None)
def test_a_value_has_the_bytes_that_stored_checkpoints_and_their_digests_hold(value):
    assert to_bytes(value, "value")[0] == as_msgspec_writes_it(value) == to_bytes(again(value), "value")[0]


@pytest.mark.parametrize("length", [14, 15, 65534, 65535])
def test_a_long_list_has_those_bytes_too(length):
    assert to_bytes([0] * length, "value")[0] == as_msgspec_writes_it([0] * length)


def test_a_state_may_be_larger_than_msgpacks_default_buffer_and_as_deep_as_the_limit():
    value = bytes(101 * 2**20)
    for _ in range(MAX_DEPTH):
        value = [value]
    assert (thaw(freeze(value, "ctx.state")) == value) is True


@pytest.mark.parametrize("value", ["\udc80", {"\udc80": 1}, ccwf.Score(1, {"\udc80": 1.0})])
def test_text_that_is_not_unicode_is_refused(value):
    with pytest.raises(ccwf.Error, match="value holds text that is not valid Unicode"):
        to_bytes(value, "value")


def test_a_state_refuses_a_kind_of_bytes_that_would_come_back_plain():
    with pytest.raises(ccwf.Error, match="is a Token, but only plain values"):
        freeze(type("Token", (bytes,), {})(), "ctx.state")


def test_a_value_that_holds_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(ccwf.Error, match="holds itself"):
        again(value)


@pytest.mark.parametrize(
    "body",
    [
        encode((False, ["os.system", "id"])),
        encode((False, ["model", 0])),
        encode((False, ["dict", ["list"], 1])),
        b"\x92\xc2" + b"\x92\xa4list" * 100 + b"\x01",
        b"\x92\xc2" + b"\x91" * 100_000 + b"\x01",
        b"\x92\xc2" + b"\xdd\x7f\xff\xff\xff" * 100,
        encode(["list", 1]),
    ],
    ids=["class", "index", "key", "deep", "very-deep", "claims-gigabytes", "no-flag"],
)
def test_malformed_values_are_refused(body):
    with pytest.raises(ProtocolError):
        clock.run(from_bytes(body, []))
