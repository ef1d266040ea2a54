"""The little that the port has to know of ZMTP, ZeroMQ's protocol. The listeners behind it do the rest."""

from collections.abc import Callable

from ...tensors.packed import CHUNK
from ...trust.hop_sealing import SECRET_BYTES
from ...trust.sealing import TAG

SIGNATURE = b"\xff" + bytes(7) + b"\x01\x7f\x03"
"""How every listener's greeting begins. A dialler waits for this before it names its mechanism."""
GREETING_BYTES = 64

_MECHANISM = slice(12, 32)
_HELLO = b"\x04\x2c\x05HELLO\x04ccwf\x20"  # a PLAIN dialler's first command, up to the token
_MORE = 1  # flags of a frame
_LONG = 2
_COMMAND = 4
_LONGEST_FRAME = CHUNK + TAG


def is_plain(greeting: bytes) -> bool:
    return greeting[_MECHANISM].rstrip(b"\0") == b"PLAIN"


class PlainCheck:
    """A check of what a PLAIN dialler sends: a good token, then messages of at most two frames of a chunk's size.

    ZeroMQ holds any number of frames until a message is complete. Without CURVE, whoever is on the path could add them.
    """

    def __init__(self, claim: Callable[[bytes], bool]) -> None:
        self._claim = claim
        self._hello = b""
        self._head = bytearray()  # the flags and the length of the next frame, as far as they have come
        self._left = 0  # bytes of the current frame
        self._is_second = False

    def allows(self, data: memoryview) -> bool:
        """Take the next bytes after the greeting, and return whether the connection is still within the limits."""
        return self._allows_hello(data) and self._allows_frames(data)

    def _allows_hello(self, data: memoryview) -> bool:
        missing = len(_HELLO) + SECRET_BYTES - len(self._hello)
        self._hello += data[:missing]
        if missing == 0 or len(data) < missing:
            return True
        return self._hello.startswith(_HELLO) and self._claim(self._hello[len(_HELLO) :])

    def _allows_frames(self, data: memoryview) -> bool:
        at = 0
        while at + self._left < len(data):
            at += self._left + 1
            self._left = 0
            self._head.append(data[at - 1])
            flags = self._head[0]
            if len(self._head) == (9 if flags & _LONG else 2):
                self._left = int.from_bytes(self._head[1:])
                self._head.clear()
                if self._left > _LONGEST_FRAME or (self._is_second and flags & (_MORE | _COMMAND)):
                    return False
                self._is_second = bool(flags & _MORE)
        self._left -= len(data) - at
        return True
