"""Typed MessagePack. Whatever arrives from another process is checked against its type here, before any use."""

import functools
from typing import Any

import msgspec

from .errors import ProtocolError

encode = msgspec.msgpack.encode
_decoder = functools.cache(msgspec.msgpack.Decoder)


def decode(data: bytes | memoryview, kind: Any) -> Any:
    """For what this machine wrote, and for plain values. Unknown fields are skipped."""
    try:
        return _decoder(kind).decode(data)
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"malformed message: {str(error)[:200]}") from None


def decode_message(data: bytes | memoryview, kind: Any) -> Any:
    """For what another machine wrote. An unknown field is refused, since it may be a setting that must be obeyed.

    msgspec can forbid unknown fields in a Struct, but not in a dataclass, and messages hold both. So the message is
    encoded again: what was skipped is then missing.
    """
    message = decode(data, kind)
    understood = encode(message)
    if len(understood) != len(data) or not understood.startswith(data):  # as `!=`, which is slow for a memoryview
        _refuse_skipped(decode(data, Any), decode(understood, Any))
    return message


def _refuse_skipped(sent: Any, understood: Any) -> None:
    pairs = [(sent, understood)]
    while pairs:
        match pairs.pop():
            case dict() as given, dict() as known:
                if unknown := [name for name in given if name not in known]:
                    raise ProtocolError(f"malformed message: it has the unknown field {unknown[0]!r:.60}")
                pairs += ((value, known[name]) for name, value in given.items())
            case list() as given, list() as known:
                if len(given) > len(known):
                    raise ProtocolError("malformed message: it has more fields than this release knows")
                pairs += zip(given, known, strict=False)
