"""The server's end of the control streams. `site/job_streams.py` is the other end, and has the same shape.

There is one stream for each job and site. It belongs to a numbered session, which lasts while both daemons do. When
either has restarted, the server begins a session with a higher number. docs/reference/wire.md specifies this,
under "Control".
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from ..protocol.messages import Down, Envelope, Up
from ..wire.reliable_stream import ReliableStream, Segment

MAX_SITES_SESSION = 2**61  # beyond which a site's session is not believed, so that the next numbers still fit


@dataclass
class _SessionWithSite:
    """The current session of a job with one site."""

    number: int
    stream: ReliableStream[Down, Up]
    boot: int = 0
    """Which run of the site's daemon has answered in this session, or 0 until one has."""
    sites_number: int = 0
    """The higher number of a session that the site is still in, after the server was restored from a backup."""


class ServerJobStreams:
    """The streams of one job to its sites. They carry messages, and know nothing of what those mean.

    `on_session_ended` is called when a site's daemon turns out not to know the session, as after its restart.
    """

    def __init__(
        self,
        job: str,
        transmit: Callable[[str, Envelope[Down]], None],
        *,
        on_message: Callable[[str, Up], None],
        on_session_ended: Callable[[str], None],
        on_reachable: Callable[[str, bool], None],
    ) -> None:
        self._job = job
        self._transmit = transmit
        self._on_message = on_message
        self._on_session_ended = on_session_ended
        self._on_reachable = on_reachable
        self._sessions: dict[str, _SessionWithSite] = {}

    def send(self, site: str, message: Down) -> None:
        """Send a message in the site's current session. Without one, it is dropped."""
        if session := self._sessions.get(site):
            session.stream.send(message)

    def receive(self, site: str, envelope: Envelope[Up]) -> bool:
        """Take what has come from a site. Returns whether that site has a session."""
        session = self._sessions.get(site)
        if session is None:
            return False
        if session.number < envelope.session < MAX_SITES_SESSION:
            session.sites_number = envelope.session
        elif envelope.session != session.number:
            return True
        if session.sites_number or envelope.segment is None or session.boot not in (0, envelope.boot):
            self._on_session_ended(site)
        else:
            session.boot = envelope.boot
            session.stream.receive(envelope.segment)
        return True

    def reconnected(self, site: str) -> None:
        """Find out what must be sent again, since what went out on the site's old connection may be lost."""
        if session := self._sessions.get(site):
            session.stream.reconnected()

    def close(self) -> None:
        for session in self._sessions.values():
            session.stream.close()

    def begin_session(self, site: str, epoch: int) -> None:
        """Replace the site's session. The ledger's `epoch` puts its number above those of all earlier servers.

        A store that is restored from a backup repeats epochs. So the number is partly random, which keeps it from
        being that of a site's session, and goes above a site's as soon as that shows.
        """

        def transmit(segment: Segment[Down]) -> None:
            self._transmit(site, Envelope(self._job, session.number, session.boot, segment))

        old = self._sessions.get(site)
        if old is not None:
            old.stream.close()
        stream: ReliableStream[Down, Up] = ReliableStream(
            transmit,
            lambda message: self._on_message(site, message),
            lambda reachable: self._on_reachable(site, reachable),
        )
        number = max(old.number, old.sites_number) + 1 if old else (epoch << 32) + secrets.randbits(31)
        session = _SessionWithSite(number, stream)
        self._sessions[site] = session

    def end_sessions(self) -> None:
        """Tell each site that the job is over, so that it can forget its session."""
        for site, session in self._sessions.items():
            self._transmit(site, Envelope(self._job, session.number, session.boot, None))
