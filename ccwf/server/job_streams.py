"""The server's end of a job's control streams. `Station` is the other."""

import asyncio
from collections.abc import Callable

from ..process.reporter import JobReporter, ProcessRunner
from ..protocol.messages import Deploy, Down, Envelope, Joined, Up
from ..protocol.order import Order
from ..supervision.commit_ledger import CommitLedger
from ..supervision.driver import Journal, SupervisorDriver
from ..trust.certificates import Identity, Root, Signed
from ..trust.credentials import SERVER, Card, read_card
from ..wire.reliable_stream import ReliableStream


class _SiteStream:
    def __init__(self, number: int, stream: ReliableStream[Down, Up]) -> None:
        self.number, self.stream = number, stream
        self.boot = 0  # of the site's daemon, once it has answered


class ServerJobStreams:
    """A stream lasts while both of its daemons do. When either has restarted, the job is deployed in a new session."""

    def __init__(
        self,
        identity: Identity,
        signed: Signed,
        order: Order,
        ledger: CommitLedger,
        journal: Journal,
        transmit: Callable[[str, Envelope[Down]], None],
        admit: Callable[[Card], None],
    ) -> None:
        self._signed, self.order, self._transmit, self._admit = signed, order, transmit, admit
        self._root, self._ledger, self._journal = Root(identity.root), ledger, journal
        self._sessions: dict[str, _SiteStream] = {}
        self.coordinator = SupervisorDriver(order.sites, ledger, journal, self._send, self._deploy)
        self.abort = self.coordinator.abort
        self.activity, self.heard = self.coordinator.activity, self.coordinator.heard
        self._running = False

    async def run(self, launcher: ProcessRunner) -> None:
        self._ledger.epoch += 1
        self._journal([], self._ledger)
        self._running, loop = True, asyncio.get_running_loop()
        self._agent = JobReporter(SERVER, launcher.card, lambda up: loop.call_soon(self._receive, SERVER, up))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._agent.run(launcher))
                for site in self.order.sites if self._ledger.outcome is None else ():
                    self._deploy(site)
                await self.coordinator.run()
                for site, session in self._sessions.items():
                    self._transmit(site, Envelope(self.order.job, session.number, session.boot, None))
        finally:
            self._running = False
            for session in self._sessions.values():
                session.stream.close()

    def receive(self, site: str, envelope: Envelope[Up]) -> bool:
        """False if the job is over for that site."""
        session = self._sessions.get(site)
        if session is None:
            return self._ledger.outcome is None and site in self.order.sites
        if envelope.session != session.number:
            return True
        if envelope.segment is None or session.boot not in (0, envelope.boot):
            self.coordinator.forgotten(site)
        else:
            session.boot = envelope.boot
            session.stream.receive(envelope.segment)
        return True

    def greet(self, site: str) -> None:
        """The site has a new connection, so what went out on the old one may be lost."""
        if site in self._sessions:
            self._sessions[site].stream.reconnected()

    def _deploy(self, site: str) -> None:
        if old := self._sessions.get(site):
            old.stream.close()
        session = self._sessions[site] = _SiteStream(
            old.number + 1 if old else self._ledger.epoch << 32,
            ReliableStream(
                lambda segment: self._transmit(site, Envelope(self.order.job, session.number, session.boot, segment)),
                lambda message: self._receive(site, message),
                lambda reachable: self.coordinator.link(site, reachable),
            ),
        )
        session.stream.send(Deploy(self._signed))

    def _send(self, site: str, message: Down) -> None:
        if site == SERVER:
            self._agent.from_server(message)
        elif site in self._sessions:
            self._sessions[site].stream.send(message)
        else:
            self.coordinator.forgotten(site)

    def _receive(self, site: str, message: Up) -> None:
        if not self._running:
            return
        if isinstance(message, Joined):
            self._admit(read_card(self._root, message.card, self.order.job, site))
        self.coordinator.receive(site, message)
