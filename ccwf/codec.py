"""MessagePack, the format of all messages and checkpoints. Whatever another process sent is checked here before use.

Two libraries write it, with the same bytes:

- msgspec for typed messages (`encode`, `decode`, `decode_message`), since it checks the types as it decodes.
- msgpack for the values of a job's own code, which have no declared type (`pack_value`, `unpack_value`).
"""

import functools
from collections.abc import Callable
from typing import Any

import msgspec

from .errors import ProtocolError

encode = msgspec.msgpack.encode
decoder: Callable[[Any], msgspec.msgpack.Decoder[Any]] = functools.cache(msgspec.msgpack.Decoder)
"""The decoder for a type. Unlike `decode`, it raises msgspec's own exceptions."""


def decode(data: bytes | memoryview | msgspec.Raw, kind: Any, make_object: Callable[[Any], Any] | None = None) -> Any:
    """Decode what this machine wrote as the type `kind`. Unknown fields are skipped.

    Where `kind` has a class that msgspec does not know, `make_object` turns the plain value there into its object.
    """
    try:
        if make_object is None:
            return decoder(kind).decode(data)
        return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, value: make_object(value))
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, OverflowError, IndexError) as error:
        raise ProtocolError(f"malformed message: {str(error)[:200]}") from None


def decode_message(data: bytes | memoryview, kind: Any) -> Any:
    """Decode what another machine wrote. An unknown field is refused, since it may be a setting that must be obeyed.

    msgspec can forbid unknown fields in a Struct, but not in a dataclass, and messages hold both. So the message is
    encoded again: what was skipped is then missing.
    """
    message = decode(data, kind)
    understood = encode(message)
    if len(understood) != len(data) or not understood.startswith(data):  # as `!=`, which is slow for a memoryview
        _refuse_skipped(decode(data, Any), decode(understood, Any))
    return message


def pack_value(value: Any) -> bytes:
    """Encode nested lists of None, booleans, 64-bit numbers, text and bytes.

    tensors/plain.py first brings a job's values into that form, since MessagePack has no NumPy scalars, larger integers
    or sets, and `unpack_value` takes only text and bytes as the keys of a map.
    """
    import msgpack  # here, so that commands which pack nothing do not load it

    data: bytes = msgpack.packb(value)
    return data


def unpack_value(data: bytes | memoryview) -> Any:
    """Decode what `pack_value` wrote, on any machine, with memory in proportion to the size of `data`.

    msgpack refuses more than 1,024 levels of nesting. The far lower limit of a value is checked as it is rebuilt.
    """
    import msgpack

    size = len(data)
    try:
        # msgpack allocates an array as soon as it reads its length, so nested arrays that only claim to be long would
        # turn 5 KB into 40 MB. Skipping over the value builds nothing, and proves that every item is really there.
        walker = msgpack.Unpacker(max_buffer_size=size)
        walker.feed(data)
        walker.skip()
        del walker  # it holds a copy of the data
        return msgpack.unpackb(data, max_array_len=size, max_map_len=size // 2, max_ext_len=0, ext_hook=_refuse_ext)
    except (msgpack.UnpackException, ValueError) as error:
        raise ProtocolError(f"malformed value: {str(error)[:200] or type(error).__name__}") from None


def _refuse_ext(code: int, data: bytes) -> None:
    """`max_ext_len=0` still lets an empty extension through."""
    raise ValueError("it holds an extension type")


def _refuse_skipped(sent: Any, understood: Any) -> None:
    """Compare a message as it came with what was understood of it, and raise if the first has more fields."""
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
