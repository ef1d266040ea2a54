"""The jobs that the server has deployed at this site, and their job processes."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from ..codec import decode
from ..errors import Error
from ..gate.control_gate import ControlGate
from ..process.job_slots import JobSlots
from ..process.reporter import JobReporter, ProcessRunner
from ..protocol.events import Status
from ..protocol.messages import Close, Closed, Deploy, Down, Envelope, Pause, Paused, Redial, Up, View
from ..protocol.order import Order
from ..trust.certificates import Signed
from .approval.held_job import refusal
from .job_streams import SiteJobStreams
from .progress import SiteProgress
from .restored_server.marks import JobMarks

CONGESTED = 64  # messages that the server has not acknowledged


class JobAdmission(Protocol):
    """The site's decisions about what may run. `Admission` makes them, and tests make them without a kit."""

    slots: JobSlots

    def accept(self, job: str, order: Signed) -> ProcessRunner:
        """Return what runs the job. Raises an Error that names the rule, if the job may not run here."""

    def enter(self, job: str, view: View) -> None:
        """Raises an Error if the view would have this site do again what it knows to be over."""

    def finish(self, job: str, order: Signed, status: Status | None) -> None:
        """Record that the job is over, so that this order is never accepted again."""

    def require_not_stopped(self, job: str, order: Signed) -> None:
        """Raises an Error if the site's owner has ended the job."""


@dataclass
class _AcceptedJob:
    """A job that this site has accepted, with the reporter that speaks for its process."""

    order: Signed
    reporter: JobReporter


class RunningJobs:
    """A site's side of its jobs: it starts a process for each that is admitted, and passes the server's messages on.

    The processes outlive a session, so that training goes on while the server restarts or the job waits for sites.
    A simulated site keeps no `marks`, since its files are restored with the server's.
    """

    def __init__(
        self,
        site: str,
        admission: JobAdmission,
        gate: ControlGate,
        transmit: Callable[[Envelope[Up]], None],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        marks: JobMarks | None = None,
    ) -> None:
        self._site = site
        self._admission = admission
        self._spawn = spawn
        self._marks = marks
        self._jobs: dict[str, _AcceptedJob] = {}
        self.progress = SiteProgress()
        self._processes: dict[str, asyncio.Task[None]] = {}  # each job's latest, until it is gone
        self._streams = SiteJobStreams(
            transmit, gate=gate.to_server, on_message=self._on_message, on_session_ended=self._on_session_ended
        )

    def receive(self, envelope: Envelope[Down]) -> None:
        """Take what has come on the control connection."""
        self._streams.receive(envelope)

    def reconnected(self) -> None:
        self._streams.reconnected()

    def redial(self) -> None:
        """Have the job processes connect to the server again, since the daemon's own connection has gone silent."""
        for accepted in self._jobs.values():
            accepted.reporter.from_server(Redial())

    def renew(self, certificate: bytes) -> None:
        for accepted in self._jobs.values():
            accepted.reporter.renew(certificate)

    def obey_owner(self) -> None:
        """Stop each job that the site's owner has ended, whether or not the server can be reached."""
        for job, accepted in self._jobs.items():
            try:
                if accepted.reporter.alive:
                    self._admission.require_not_stopped(job, accepted.order)
            except Error as error:
                _stop(accepted.reporter, error)

    def close(self) -> None:
        self._streams.close()

    def _on_message(self, job: str, message: Down) -> None:
        self.progress.follow(job, message)
        accepted = self._jobs.get(job)
        if isinstance(message, Deploy | Close):
            self._admission.slots.unpause(job)
        if isinstance(message, Deploy):
            self._deploy(job, message.order, restart=message.restart)
        elif isinstance(message, Pause):
            self._pause(job)
        elif accepted is not None:
            if accepted.reporter.alive or isinstance(message, Close):
                self._admit_message(job, message, accepted.reporter)
            if isinstance(message, Close):
                self._admission.finish(job, accepted.order, message.status)
            accepted.reporter.from_server(message)
        if isinstance(message, Close) and (accepted is None or job not in self._processes):
            self._streams.send(job, Closed())

    def _on_session_ended(self, job: str) -> None:
        self._on_message(job, Close())  # in case that the server's own was lost
        self._jobs.pop(job, None)

    def _admit_message(self, job: str, message: Down, reporter: JobReporter) -> None:
        """Note what the message tells of the job, and stop the job if it is a view that goes back."""
        try:
            if self._marks is not None:
                self._marks.note(job, message)
            if isinstance(message, View):
                self._admission.enter(job, message)
        except Error as error:
            _stop(reporter, error)

    def _pause(self, job: str) -> None:
        stream = self._streams.stream_of(job)
        if accepted := self._jobs.get(job):
            reporter = accepted.reporter
            reporter.pause(stream.send, lambda: stream.backlog > CONGESTED)
            self._admission.slots.pause(job, lambda: reporter.from_server(Close()))
        stream.send(Paused())

    def _deploy(self, job: str, order: Signed, *, restart: bool) -> None:
        stream = self._streams.stream_of(job)

        def congested() -> bool:
            return stream.backlog > CONGESTED

        if earlier := self._jobs.get(job):
            if earlier.reporter.alive and earlier.order == order and not restart:
                earlier.reporter.rejoin(stream.send, congested)  # after a restart of the server, or a pause
                return
            earlier.reporter.from_server(Close())
            del self._jobs[job]
        try:
            launcher = self._admission.accept(job, order)
        except Error as error:
            stream.send(refusal(error))
            return
        self.progress.begin(decode(order.statement, Order))
        reporter = JobReporter(self._site, launcher.card, stream.send, congested)
        self._jobs[job] = _AcceptedJob(order, reporter)
        process = self._spawn(reporter.run(launcher, after=self._processes.get(job)))
        self._processes[job] = process
        process.add_done_callback(lambda _: self._forget_process(job, process))

    def _forget_process(self, job: str, process: asyncio.Task[None]) -> None:
        if self._processes.get(job) is process:
            del self._processes[job]


def _stop(reporter: JobReporter, error: Error) -> None:
    """Tell the server why the site does not go on with a job, and end its process."""
    reporter.from_job_process(refusal(error))
    reporter.from_server(Close())
