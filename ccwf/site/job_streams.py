"""A site's end of its jobs' control streams. `Hub` is the other."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import Error
from ..process.reporter import JobReporter, ProcessRunner
from ..protocol.events import Warned
from ..protocol.messages import Close, Closed, Deploy, Died, Down, Envelope, Logs, Redial, Up, View
from ..trust.certificates import Identity, Signed
from ..wire.reliable_stream import ReliableStream

CONGESTED = 64  # messages that the server has not acknowledged
MAX_JOBS = 1000


class Host(Protocol):
    def accept(self, job: str, order: Signed) -> ProcessRunner:
        """How to run the job. Raises an Error that names the rule, if it may not run here."""

    def enter(self, job: str, view: View) -> None:
        """Raises an Error if the view would have this site do again what it knows to be over."""

    def finish(self, job: str, order: Signed) -> None:
        """The job is over, and that order must never be accepted again."""


@dataclass
class _JobStream:
    session: int
    stream: ReliableStream[Up, Down]
    order: Signed | None = None
    agent: JobReporter | None = None
    task: asyncio.Task[None] | None = None


class SiteJobStreams:
    def __init__(
        self,
        identity: Identity,
        host: Host,
        transmit: Callable[[Envelope[Up]], None],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._identity, self._host, self._transmit, self._spawn = identity, host, transmit, spawn
        self._boot = secrets.randbits(62) + 1
        self._jobs: dict[str, _JobStream] = {}

    def receive(self, envelope: Envelope[Down]) -> None:
        name, session, job = envelope.job, envelope.session, self._jobs.get(envelope.job)
        if envelope.segment is None:  # the server has ended the job
            if job is not None and job.session == session:
                job.stream.close()
                self._take(name, job, Close())
                if job.task is None or job.task.done():
                    del self._jobs[name]
                else:  # a resume must still find it, to wait until its process is gone
                    job.task.add_done_callback(lambda _: self._forget(name, session))
            return
        if job is not None and session < job.session:
            return
        if envelope.boot == 0 and (session > job.session if job else len(self._jobs) < MAX_JOBS):
            job = self._begin_session(name, session, job)
        if job is not None and job.session == session and envelope.boot in (0, self._boot):
            job.stream.receive(envelope.segment)
        else:
            self._transmit(Envelope(name, session, self._boot, None))

    def greet(self) -> None:
        """There is a new connection, so what went out on the old one may be lost."""
        for job in self._jobs.values():
            job.stream.reconnected()

    def redial(self) -> None:
        for job in self._jobs.values():
            if job.agent is not None:
                job.agent.from_server(Redial())

    def close(self) -> None:
        for job in self._jobs.values():
            job.stream.close()

    def _forget(self, name: str, session: int) -> None:
        if name in self._jobs and self._jobs[name].session == session:
            del self._jobs[name]

    def _begin_session(self, name: str, session: int, job: _JobStream | None) -> _JobStream:
        stream: ReliableStream[Up, Down] = ReliableStream(
            lambda segment: self._transmit(Envelope(name, session, self._boot, segment)),
            lambda message: self._take(name, self._jobs[name], message),
        )
        if job is None:
            job = self._jobs[name] = _JobStream(session, stream)
        else:
            # A restarted server learns all else anew, but what the job has logged or warned of is said only once.
            for message in job.stream.unacknowledged():
                if isinstance(message, Logs | Warned):
                    stream.send(message)
            job.stream.close()
            job.session, job.stream = session, stream
        return job

    def _take(self, name: str, job: _JobStream, message: Down) -> None:
        if isinstance(message, Deploy):
            self._deploy(name, job, message.order)
            return
        if isinstance(message, View) and job.agent is not None and job.agent.alive:
            try:
                self._host.enter(name, message)
            except Error as error:
                job.agent.from_worker(Died(f"it refused the job: {error}", refused=True))
                job.agent.from_server(Close())
        if isinstance(message, Close) and job.order is not None:
            self._host.finish(name, job.order)
        if job.agent is not None:
            job.agent.from_server(message)
        elif isinstance(message, Close):
            job.stream.send(Closed())

    def _deploy(self, name: str, job: _JobStream, order: Signed) -> None:
        stream = job.stream

        def congested() -> bool:
            return stream.backlog > CONGESTED

        if job.agent is not None and job.agent.alive and job.order == order:
            job.agent.rejoin(stream.send, congested)  # the server has restarted, and training here goes on
            return
        if job.agent is not None:
            job.agent.from_server(Close())
        job.order = job.agent = None
        try:
            launcher = self._host.accept(name, order)
        except Error as error:
            stream.send(Died(f"it refused the job: {error}", refused=True))
            return
        job.order, job.agent = order, JobReporter(self._identity.name, launcher.card, stream.send, congested)
        job.task = self._spawn(job.agent.run(launcher, after=job.task))
