"""A federation runs one release of ccwf. Each connection's greeting names the dialler's, and any other is refused."""

import re
from typing import NamedTuple

from ..version import __version__

_GREETING_OF_0_1 = "ccwf/1"  # it named a protocol, and no release
_REFUSAL_OF_0_1 = "it speaks ccwf/1, so one side needs an upgrade"


class PeerRelease(NamedTuple):
    """A release: a version without its patch number, since patches do not change the wire."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


RELEASE = PeerRelease(*map(int, __version__.split(".")[:2]))
VERSION = f"ccwf/{RELEASE}"  # the first word of a greeting


def release_in(version: str) -> PeerRelease | None:
    """The release of a dialler whose greeting begins with that word, if it is ccwf at all."""
    if version == _GREETING_OF_0_1:
        return PeerRelease(0, 1)
    match = re.fullmatch(r"ccwf/(0|[1-9][0-9]{0,3})\.(0|[1-9][0-9]{0,3})", version)
    return PeerRelease(int(match[1]), int(match[2])) if match else None


def mismatch(listener: PeerRelease, dialler: PeerRelease) -> str:
    """Say why the dialler is turned away. Diallers of every release print these words after the listener's address."""
    remedy = f"upgrade ccwf here to {listener}" if dialler < listener else f"it needs an upgrade to {dialler}"
    return f"it runs ccwf {listener} and this machine runs {dialler}, so {remedy}"


def explained(reason: str) -> str:
    """Return a listener's reason for a refusal, reworded if it is release 0.1's, which does not say who is behind."""
    return mismatch(PeerRelease(0, 1), RELEASE) if reason == _REFUSAL_OF_0_1 else reason
