"""Typed MessagePack. Whatever arrives from another process is checked against its type here, before any use."""

import functools
from typing import Any

import msgspec

from ..errors import ProtocolError

encode = msgspec.msgpack.encode
_decoder = functools.cache(msgspec.msgpack.Decoder)


def decode(data: bytes | memoryview, kind: Any) -> Any:
    """Unknown fields are skipped, so that a later release can add some."""
    try:
        return _decoder(kind).decode(data)
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"malformed message: {str(error)[:200]}") from None
