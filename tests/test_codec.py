"""A message with a field that this release does not know is refused, at any depth."""

import msgspec
import pytest

from ccwf.codec import decode, decode_message, encode
from ccwf.errors import ProtocolError
from ccwf.protocol.messages import Commit, Envelope, Up
from ccwf.protocol.order import Order
from ccwf.trust.certificates import Authority, Root
from ccwf.wire.reliable_stream import Segment
from ccwf.workflow.records import Round, Score

JOB = "0" * 36
COMMIT = Commit(1, 0, True, False, Round(contributors={"a": Score(3, {"loss": 1})}))
ENVELOPE = Envelope(JOB, 1, 1, Segment("data", 0, 1, 0, COMMIT, 0))


@pytest.mark.parametrize(
    "add",
    [
        lambda plain: plain.update(secure=True),
        lambda plain: plain["segment"].append(True),
        lambda plain: plain["segment"][4].update(secure=True),
        lambda plain: plain["segment"][4]["record"]["contributors"]["a"].update(secure=True),
    ],
    ids=["envelope", "array", "struct", "dataclass"],
)
def test_an_unknown_field_is_refused_on_the_wire_and_skipped_in_a_store(add):
    add(plain := msgspec.msgpack.decode(encode(ENVELOPE)))
    with pytest.raises(ProtocolError, match=r"the unknown field 'secure'|more fields"):
        decode_message(encode(plain), Envelope[Up])
    assert decode(encode(plain), Envelope[Up]) == ENVELOPE


def test_a_message_may_leave_out_a_field_that_has_a_default():
    plain = msgspec.msgpack.decode(encode(ENVELOPE))
    del plain["segment"][4]["second"]
    assert decode_message(encode(plain), Envelope[Up]) == ENVELOPE


def test_an_order_with_a_setting_of_a_later_release_is_refused():
    later = msgspec.defstruct("Order", [("secure", bool, True)], bases=(Order,))
    admin = Authority("tests").issue("admin", "lead", role="lead")
    signed = admin.sign(later(JOB, "toy", "0" * 64, {}, ("a", "b"), 2, 0, {}))
    with pytest.raises(ProtocolError, match="the unknown field 'secure'"):
        Root(admin.root).verify(signed, Order)
