"""Which of several daemons with one site's kit is let in, as when a machine was cloned or a standby has come up.

The daemon that is there stays for as long as it is heard. These are decisions alone: the caller brings the time.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

MOVE_SILENCE = 5.0  # seconds; a daemon pings every 2 s, so after this long a new one is taken for its successor
STANDBY_WAIT = 10.0  # seconds for which a standby must dial while the daemon that is there stays silent
DIAL_GAP = 6.0  # seconds; a refused daemon dials every 2 s, so after this long it has been stopped or cut off
MAX_REFUSED = 8  # daemons of one site that are remembered


class Entry(Enum):
    """The answer to a daemon that greets the server."""

    ADMITTED = auto()
    REFUSED = auto()
    FOUND_TO_BE_STANDBY = auto()
    """It is refused, and this greeting is the first to show that two daemons run."""


@dataclass
class _RefusedDaemon:
    """A daemon that has been turned away. One that is not known to be a standby may be the site after a move."""

    is_standby: bool
    address: str = ""
    dialling_since: float = -math.inf
    last_greeting: float = -math.inf


class DaemonsOfKit:
    """The daemons that dial with one site's kit. Each is known by the random name that it has until it exits.

    `standbys` are those that an earlier server has found. They get no head start from the server's restart.
    """

    def __init__(self, standbys: Iterable[str] = ()) -> None:
        self.admitted: str | None = None
        self.address: str | None = None
        """From where the admitted daemon has last dialled."""
        self._admitted_at = -math.inf
        self._refused = {daemon: _RefusedDaemon(is_standby=True) for daemon in standbys}

    def greet(self, daemon: str, address: str, now: float, *, heard: float, is_open: bool) -> Entry:
        """Answer a greeting. `heard` is the admitted daemon's last sign of life, and `is_open` its connection."""
        heard = max(heard, self._admitted_at)
        if daemon == self.admitted:
            return self._admit(daemon, address, now)
        other = self._refused.pop(daemon, None) or _RefusedDaemon(is_standby=False)
        if now - other.last_greeting > DIAL_GAP:  # what has kept it from the server may have kept the first one too
            other.dialling_since = now
        other.last_greeting = now
        other.address = address
        if other.is_standby:
            may_enter = now - max(heard, other.dialling_since) > STANDBY_WAIT
        else:
            may_enter = self.admitted is None or not is_open or now - heard > MOVE_SILENCE
        if may_enter:
            return self._admit(daemon, address, now)
        self._refused[daemon] = other
        if len(self._refused) > MAX_REFUSED:
            del self._refused[next(iter(self._refused))]
        if other.is_standby or heard <= other.dialling_since:
            return Entry.REFUSED
        other.is_standby = True
        return Entry.FOUND_TO_BE_STANDBY

    def standbys(self) -> list[str]:
        return [daemon for daemon, other in self._refused.items() if other.is_standby]

    def standby_addresses(self, now: float) -> list[str]:
        """The addresses of the standbys that are still dialling."""
        others = self._refused.values()
        return [other.address for other in others if other.is_standby and now - other.last_greeting <= DIAL_GAP]

    def _admit(self, daemon: str, address: str, now: float) -> Entry:
        self.admitted = daemon
        self.address = address
        self._admitted_at = now
        return Entry.ADMITTED
