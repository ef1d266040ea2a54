"""One run of a job on real sites, at the server."""

import asyncio
import time
from collections.abc import Callable

from ..process.reporter import JobReporter, ProcessRunner
from ..protocol.events import Failure, Status
from ..protocol.messages import Deploy, Died, Down, Envelope, Joined, Pause, Paused, Renewed, Up
from ..protocol.order import Order
from ..supervision.commit_ledger import CommitLedger
from ..supervision.driver import Journal, SupervisorDriver
from ..supervision.waiting.waiter import SiteWaiter
from ..trust.certificates import Identity, Signed
from ..trust.credentials import SERVER, Card, read_card
from .job_streams import ServerJobStreams


class FederatedRun:
    """A job that runs on sites with daemons of their own.

    It owns the job's `SupervisorDriver` and `SiteWaiter`, its streams to the sites and the server's own job process,
    and passes messages between them, so that none knows another. `admit` lets a job process use the relay.
    """

    def __init__(
        self,
        identity: Identity,
        signed: Signed,
        order: Order,
        ledger: CommitLedger,
        journal: Journal,
        transmit: Callable[[str, Envelope[Down]], None],
        admit: Callable[[Card], None],
        clock: Callable[[], float] = lambda: time.time(),
    ) -> None:
        self.order = order
        self._signed = signed
        self._root = identity.trusted_root
        self._ledger = ledger
        self._journal = journal
        self._admit = admit
        self._reporter: JobReporter | None = None  # of the server's job process, while `run` lasts
        self._deployed: set[str] = set()
        self._driver = SupervisorDriver(order.job, order.sites, ledger, journal, send=self._send, deploy=self._deploy)
        self.waiter = SiteWaiter(order, ledger, journal, self._pause, clock)
        self._streams = ServerJobStreams(
            order.job,
            transmit,
            on_message=self._on_message,
            on_session_ended=self._on_session_ended,
            on_reachable=self._driver.set_connected,
        )
        self.activity = self._driver.activity
        self.heard = self._driver.heard

    async def run(self, launcher: ProcessRunner) -> None:
        """Run the job until its outcome is in the ledger. `launcher` runs the server's own job process."""
        self._ledger.epoch += 1
        self._journal([], self._ledger)
        loop = asyncio.get_running_loop()
        # The reporter answers some messages at once, and the driver must not be called while it is sending.
        self._reporter = JobReporter(SERVER, launcher.card, lambda up: loop.call_soon(self._on_message, SERVER, up))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._reporter.run(launcher))
                await self._driver.run(self.waiter.keep_trying)
                self._streams.end_sessions()
        finally:
            self._reporter = None
            self._streams.close()

    def abort(self, reason: str) -> None:
        self._driver.abort(reason)
        self.waiter.end(Failure(Status.ABORTED, reason))

    def delayed_by(self) -> dict[str, str]:
        return self._driver.delayed_by()

    def stop(self, by: str) -> None:
        self._driver.stop(by)

    def receive(self, site: str, envelope: Envelope[Up]) -> bool:
        """Take what has come on a site's control connection. Returns False if the job is over for that site."""
        if self._streams.receive(site, envelope):
            return True
        return self._ledger.outcome is None and site in self.order.sites  # it is about to be deployed there

    def renew(self, certificate: bytes) -> None:
        if self._reporter is not None:
            self._reporter.renew(certificate)

    def reconnected(self, site: str) -> None:
        self._streams.reconnected(site)

    def _deploy(self, site: str) -> None:
        """Begin a session with the site. A job process stays only if it has outlived a server or a wait."""
        self._streams.begin_session(site, self._ledger.epoch)
        self._send(site, Deploy(self._signed, restart=site in self._deployed))
        self._deployed.add(site)

    def _pause(self, site: str) -> None:
        self._streams.begin_session(site, self._ledger.epoch)
        self._send(site, Pause())
        self._deployed.discard(site)
        self._driver.set_connected(site, True)  # as each new session counts until it shows otherwise

    def _on_session_ended(self, site: str) -> None:
        if self.waiter.is_waiting:
            self.waiter.ask_again(site)
        else:
            self._driver.session_lost(site)

    def _send(self, site: str, message: Down) -> None:
        if site != SERVER:
            self._streams.send(site, message)
        elif self._reporter is not None:
            self._reporter.from_server(message)

    def _on_message(self, site: str, message: Up) -> None:
        if self._reporter is None:
            return
        if isinstance(message, Joined):
            self._admit(read_card(self._root, message.card, self.order.job, site))
        elif isinstance(message, Renewed):
            read_card(self._root, message.card, self.order.job, site)
        # A site that cannot record its reply, as on a full disk, sends `Died` in its place. It is there all the same.
        if isinstance(message, Paused) or (isinstance(message, Died) and self.waiter.is_waiting):
            self.waiter.answered(site)
        if not isinstance(message, Paused):
            self._driver.receive(site, message)
