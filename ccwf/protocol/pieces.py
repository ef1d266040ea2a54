"""Cutting a large record into pieces that fit a frame, and joining them again.

Many sites' scores can outgrow a frame. So a commit travels to the server in pieces, and its event is stored in
pieces, which is how an admin gets it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from ..codec import decode_message, encode
from ..errors import ProtocolError
from .events import Event

PIECE = 2**20
MAX_RECORD = 512 * 2**20  # bytes of one commit, as MessagePack


class Piece(Struct, frozen=True, tag="Piece"):
    """A part of an encoded message or event. The next piece continues it, unless this is the `last`.

    A site's daemon sends the server a large `Commit` in pieces, and the server sends admins a large event in pieces.
    """

    data: bytes
    last: bool


def in_pieces(message: Struct) -> Iterator[Any]:
    """The message itself if it is small, and else its pieces."""
    data = encode(message)
    if len(data) <= PIECE:
        yield message
        return
    for start in range(0, len(data), PIECE):
        yield Piece(data[start : start + PIECE], last=start + PIECE >= len(data))


class Joiner:
    """A buffer that joins one sender's pieces into messages of the type `kind`."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._data = bytearray()

    def add(self, piece: Piece) -> Any:
        """The message, if `piece` completes it, and else None."""
        data = self._data
        data += piece.data
        if len(data) > 2 * MAX_RECORD:  # a commit's event also lists the absent sites
            self._data = bytearray()
            raise ProtocolError(f"a record is over the limit of {MAX_RECORD >> 20} MiB")
        if not piece.last:
            return None
        self._data = bytearray()
        return decode_message(memoryview(data), self._kind)


class EventReader:
    """A decoder of a job's stored events, a page at a time. An event's pieces may lie on several pages."""

    def __init__(self) -> None:
        self._joiner = Joiner(Event)

    def read(self, rows: Iterable[Any]) -> Iterator[Event]:
        for row in rows:
            try:
                found = decode_message(memoryview(row), Event | Piece)
                event = self._joiner.add(found) if isinstance(found, Piece) else found
            except ProtocolError as error:
                raise ProtocolError(f"an event of the job is damaged in the server's jobs.db ({error})") from None
            if event is not None:
                yield event
