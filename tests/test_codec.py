"""Typed messages, untyped values, and what is refused of either."""

import pkgutil
import re
import tracemalloc
from importlib import import_module
from pathlib import Path

import msgpack
import msgspec
import pytest
from msgspec import inspect as types

import ccwf
from ccwf.codec import decode, decode_message, encode, unpack_value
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
    later = msgspec.defstruct("Order", [("attested", bool, True)], bases=(Order,))
    admin = Authority("tests").issue("admin", "lead", role="lead")
    signed = admin.sign(later(JOB, "toy", "0" * 64, {}, ("a", "b"), 2, 0, {}))
    with pytest.raises(ProtocolError, match="the unknown field 'attested'"):
        Root(admin.root).verify(signed, Order)


def message_types():
    """Every Struct of the packages that define what crosses a connection."""
    for package in map(import_module, ["ccwf.protocol", "ccwf.trust", "ccwf.wire"]):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for kind in vars(import_module(found.name)).values():
                if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind.__module__ == found.name:
                    yield kind


def sample(kind, within=()):
    """A value of that type, with every field and collection filled. A type that has no rule here fails the test."""
    match kind:
        case types.StructType() | types.DataclassType() | types.NamedTupleType():
            return kind.cls(**{field.name: sample(field.type, (*within, kind.cls)) for field in kind.fields})
        case types.UnionType():
            first = next(one for one in kind.types if not isinstance(one, types.NoneType))
            return None if getattr(first, "cls", None) in within else sample(first, within)  # a type may hold itself
        case types.StrType():
            return next(text for text in ("é", "a", JOB, "0" * 64) if re.search(kind.pattern or "", text))
        case types.BytesType():
            return b"\xff" * (kind.min_length or 1)
        case types.IntType() | types.FloatType():
            return (int if isinstance(kind, types.IntType) else float)(min(max(kind.ge or 0, 1), kind.le or 2**53))
        case types.BoolType() | types.AnyType():
            return True
        case types.RawType():
            return msgspec.Raw(b"\x01")
        case types.LiteralType():
            return kind.values[0]
        case types.EnumType():
            return next(iter(kind.cls))
        case types.TupleType():
            return tuple(map(sample, kind.item_types))
        case types.VarTupleType() | types.FrozenSetType() | types.ListType():
            collection = {types.VarTupleType: tuple, types.FrozenSetType: frozenset, types.ListType: list}[type(kind)]
            return collection([sample(kind.item_type)] * (kind.min_length or 1))
        case types.DictType():
            return {sample(kind.key_type): sample(kind.value_type)}
        case types.Metadata():
            return sample(kind.type)
    pytest.fail(f"there is no sample of {kind}")


@pytest.mark.parametrize("kind", list(message_types()), ids=lambda kind: kind.__name__)
def test_plain_msgpack_reads_and_writes_each_type_of_message(kind):
    message = sample(types.type_info(kind))
    data = encode(message)
    written = msgpack.packb(msgpack.unpackb(data, strict_map_key=False, max_ext_len=0))
    assert written == data
    assert decode_message(written, kind) == message


def test_the_samples_cover_the_messages():
    assert {Commit, Envelope, Order, Segment} < set(message_types())


def test_no_other_module_uses_a_messagepack_library():
    package = Path(ccwf.__file__).parent
    uses = re.compile(r"msgspec\.msgpack|import .*\bmsgpack|from msgpack")
    assert [path.name for path in package.rglob("*.py") if uses.search(path.read_text())] == ["codec.py"]


@pytest.mark.parametrize(
    "data",
    [b"", b"\xc1", b"\x01\x01", b"\xa1\xff", b"\x81\x01\x01", b"\x81\x90\x01", b"\xc7\x00\x05", b"\xd6\xff\0\0\0\1"],
    ids=["empty", "unknown", "more", "not-utf8", "integer-key", "array-key", "empty-extension", "timestamp"],
)
def test_a_malformed_value_is_refused(data):
    with pytest.raises(ProtocolError):
        unpack_value(data)


def test_arrays_that_only_claim_to_be_long_take_no_memory():
    data = (b"\xdc\x13\x00" * 1000).ljust(5000, b"\xc0")  # 1,000 nested arrays of 4,864 items each
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            unpack_value(data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
