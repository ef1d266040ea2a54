import numpy as np
import pytest

import ccwf
from ccwf.codec import encode
from ccwf.errors import ProtocolError
from ccwf.workflow.value_codec import from_bytes, to_bytes
from tests.support import clock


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
    ],
    ids=["class", "index", "key", "deep", "very-deep", "claims-gigabytes"],
)
def test_malformed_values_are_refused(body):
    with pytest.raises(ProtocolError):
        clock.run(from_bytes(body, []))
