"""The little that the port has to know of ZMTP, ZeroMQ's protocol. The listeners behind it do the rest."""

import sys
from collections.abc import Callable

from ...trust.hop_sealing import SECRET_BYTES
from ...trust.sealing import TAG

SIGNATURE = b"\xff" + bytes(7) + b"\x01\x7f\x03"
"""How every listener's greeting begins. A dialler waits for this before it names its mechanism."""
GREETING_BYTES = 64

_MECHANISM = slice(12, 32)
_HELLO = b"\x04\x2c\x05HELLO\x04ccwf\x20"  # a PLAIN dialler's first command, up to the token
_HELLO_BYTES = len(_HELLO) + SECRET_BYTES
_MORE = 1  # flags of a frame
_LONG = 2
_COMMAND = 4
_LONGEST_FRAME = 4 * 2**20 + TAG  # a sealed `CHUNK`, whose module would load NumPy into the daemon


def is_plain(greeting: bytes) -> bool:
    return greeting[_MECHANISM].rstrip(b"\0") == b"PLAIN"


class AllBut:
    """A `StreamFilter` that passes on all but the first `count` bytes."""

    def __init__(self, count: int) -> None:
        self._to_drop = count
        self.unseen = 0 if count else sys.maxsize

    def passed(self, data: bytes) -> bytes:
        dropped = min(self._to_drop, len(data))
        self._to_drop -= dropped
        if not self._to_drop:
            self.unseen = sys.maxsize
        return data[dropped:]


class PlainCheck:
    """A `StreamFilter` for a PLAIN dialler: a good token, then messages of at most two frames of a chunk's size.

    ZeroMQ holds any number of frames until a message is complete. Without CURVE, whoever is on the path could add them.
    """

    def __init__(self, claim: Callable[[bytes], bool]) -> None:
        self._claim = claim
        self._hello = b""
        self._head = bytearray()  # the flags and the length of the next frame, as far as they have come
        self.unseen = 0  # the rest of the current frame
        self._is_second = False

    def passed(self, data: bytes) -> bytes | None:
        """Take the next bytes after the greeting, and return them if the connection is still within the limits."""
        if len(self._hello) < _HELLO_BYTES:
            self._hello += data
            if len(self._hello) < _HELLO_BYTES:
                return b""
            data = self._hello
            self._hello = data[:_HELLO_BYTES]
            if not (self._hello.startswith(_HELLO) and self._claim(self._hello[len(_HELLO) :])):
                return None
        return data if self._allows_frames(data) else None

    def _allows_frames(self, data: bytes) -> bool:
        at = 0
        while at + self.unseen < len(data):
            at += self.unseen + 1
            self.unseen = 0
            self._head.append(data[at - 1])
            flags = self._head[0]
            if len(self._head) == (9 if flags & _LONG else 2):
                self.unseen = int.from_bytes(self._head[1:])
                self._head.clear()
                if self.unseen > _LONGEST_FRAME or (self._is_second and flags & (_MORE | _COMMAND)):
                    return False
                self._is_second = bool(flags & _MORE)
        self.unseen -= len(data) - at
        return True
