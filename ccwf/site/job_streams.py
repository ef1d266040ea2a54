"""A site's end of the control streams. `server/job_streams.py` is the other end, and has the same shape.

There is one stream for each job. It belongs to a numbered session, which only the server begins and ends.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..protocol.events import Warned
from ..protocol.messages import Down, Envelope, Logs, Up
from ..wire.reliable_stream import ReliableStream, Segment

MAX_JOBS = 1000  # that have a session at once


class _GatedStream(ReliableStream[Up, Down]):
    """A job's stream to the server, into which a message gets only by way of the gate."""

    def __init__(
        self, gate: Callable[[Up], Up], transmit: Callable[[Segment[Up]], None], deliver: Callable[[Down], None]
    ) -> None:
        super().__init__(transmit, deliver)
        self._gate = gate

    def send(self, item: Up) -> None:
        super().send(self._gate(item))


@dataclass
class _SessionWithServer:
    """The current session of one job with the server."""

    number: int
    stream: ReliableStream[Up, Down]


class SiteJobStreams:
    """The streams of a site's jobs to the server. They carry messages, and leave it to their owner to act on them.

    Every message goes through `gate`, which returns what is to be sent for it. `on_session_ended` is called when the
    server says that a job is over.
    """

    def __init__(
        self,
        transmit: Callable[[Envelope[Up]], None],
        *,
        gate: Callable[[str, Up], Up],
        on_message: Callable[[str, Down], None],
        on_session_ended: Callable[[str], None],
    ) -> None:
        self._transmit = transmit
        self._gate = gate
        self._on_message = on_message
        self._on_session_ended = on_session_ended
        self._boot = secrets.randbits(62) + 1  # by which the server tells this run of the daemon from the next
        self._sessions: dict[str, _SessionWithServer] = {}

    def send(self, job: str, message: Up) -> None:
        """Send a message in the job's current session. Without one, it is dropped."""
        if session := self._sessions.get(job):
            session.stream.send(message)

    def receive(self, envelope: Envelope[Down]) -> None:
        """Take what has come from the server."""
        job = envelope.job
        if envelope.segment is not None and self._begins_session(envelope):
            self._begin_session(job, envelope.session)
        session = self._sessions.get(job)
        if session is not None and envelope.session < session.number:
            return
        if envelope.segment is None:
            if session is not None and envelope.session == session.number:
                self._end_session(job)
        elif session is not None and envelope.session == session.number and envelope.boot in (0, self._boot):
            session.stream.receive(envelope.segment)
        else:  # it is meant for an earlier run of this daemon, so say that the session is unknown
            self._transmit(Envelope(job, envelope.session, self._boot, None))

    def reconnected(self) -> None:
        """Find out what must be sent again, since what went out on the old connection may be lost."""
        for session in self._sessions.values():
            session.stream.reconnected()

    def close(self) -> None:
        for session in self._sessions.values():
            session.stream.close()

    def stream_of(self, job: str) -> ReliableStream[Up, Down]:
        """The stream of the job's current session, for a sender whose messages must never get into a later one."""
        return self._sessions[job].stream

    def _begins_session(self, envelope: Envelope[Down]) -> bool:
        if envelope.boot != 0:  # a daemon of this site has answered in that session already
            return False
        if session := self._sessions.get(envelope.job):
            return envelope.session > session.number
        return len(self._sessions) < MAX_JOBS

    def _begin_session(self, job: str, number: int) -> None:
        def transmit(segment: Segment[Up]) -> None:
            self._transmit(Envelope(job, number, self._boot, segment))

        stream = _GatedStream(partial(self._gate, job), transmit, partial(self._on_message, job))
        if old := self._sessions.get(job):
            # A restarted server learns all else anew, but what the job has logged or warned of is said only once.
            for message in old.stream.unacknowledged():
                if isinstance(message, Logs | Warned):
                    stream.send(message)
            old.stream.close()
        self._sessions[job] = _SessionWithServer(number, stream)

    def _end_session(self, job: str) -> None:
        self._sessions.pop(job).stream.close()
        self._on_session_ended(job)
