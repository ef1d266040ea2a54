"""Flower's messages and records as bytes.

    the length of the index (8 bytes, big-endian), the index in MessagePack, and the data of each array in order

A node stores its `context.state` and its replies in this form, so a change needs a new version of that file.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from ....codec import pack_value, unpack_value

_LENGTH = 8
_ARRAYS = "arrays"
_PLAIN_RECORDS: dict[str, Any] = {"metrics": MetricRecord, "config": ConfigRecord}


class Heading(NamedTuple):
    """What the receiver needs of a message's metadata, and its error if it has no content."""

    message_type: str = ""
    group_id: str = ""
    ttl: float = 0.0
    error: tuple[int, str | None] | None = None


def encode_message(message: Message) -> list[bytes]:
    """The parts of a payload. Those after the first are the arrays' own bytes, and no copies."""
    metadata = message.metadata
    heading = Heading(metadata.message_type, metadata.group_id, metadata.ttl)
    if message.has_error():
        return encode_records(RecordDict(), heading._replace(error=(message.error.code, message.error.reason)))
    return encode_records(message.content, heading)


def encode_records(records: RecordDict, heading: Heading = Heading()) -> list[bytes]:  # noqa: B008 (it is immutable)
    described: list[tuple[str, str, object]] = []
    data = []
    for name, record in records.items():
        if isinstance(record, ArrayRecord):
            arrays = [(key, array.dtype, array.shape, array.stype, len(array.data)) for key, array in record.items()]
            described.append((name, _ARRAYS, arrays))
            data += [array.data for array in record.values()]
        else:
            described.append((name, "metrics" if isinstance(record, MetricRecord) else "config", dict(record)))
    index = pack_value((heading, described))
    return [len(index).to_bytes(_LENGTH) + index, *data]


def decode_records(payload: memoryview) -> tuple[Heading, RecordDict]:
    """Flower's own classes check the types of what is put into them."""
    start = _LENGTH + int.from_bytes(payload[:_LENGTH])
    heading, described = unpack_value(payload[_LENGTH:start])
    data = _data_of_arrays(payload[start:], described)
    records = RecordDict()
    for name, kind, entries in described:
        if kind == _ARRAYS:
            arrays = ArrayRecord()
            for key, dtype, shape, stype, _ in entries:
                arrays[key] = Array(dtype, tuple(shape), stype, next(data))
            records[name] = arrays
        else:
            records[name] = _PLAIN_RECORDS[kind](entries)
    return Heading(*heading), records


def error_in(heading: Heading) -> Error | None:
    return None if heading.error is None else Error(*heading.error)


def _data_of_arrays(data: memoryview, described: list[Any]) -> Iterator[bytes]:
    offset = 0
    for _, kind, entries in described:
        for *_, length in entries if kind == _ARRAYS else ():
            yield bytes(data[offset : offset + length])
            offset += length
