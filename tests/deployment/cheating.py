"""A server that cheats: the real one, with a hook on all that it says, so that it can tell each party something else.

`CheatingServer` runs it on loopback with real sites, in a thread of the test's process. `cheating_in_memory` puts
the same hooks into `run_job`, for lies that only job processes hear.
"""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from ccwf.kit.kit import open_kit
from ccwf.kit.roster import Roster
from ccwf.kit.settings import SiteSettings, load_settings
from ccwf.protocol.events import Status
from ccwf.server.daemon import ServerConfig, open_server
from ccwf.server.federated_run import FederatedRun
from ccwf.site.daemon import Site, SiteConfig
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.wire.sockets import new_context
from tests.end_to_end.harness import PATIENCE


class Lies:
    """Each method is the honest behaviour. A test replaces some by assigning functions to an instance."""

    def tell(self, run, site, message):
        """What the site gets in place of a control message, `Deploy` included. None withholds it."""
        return message

    def ends_session(self, site):
        """Whether the site is told that its stream for a job is over, which it takes for a `Close`."""
        return True

    async def answer(self, name, request, honest):
        """The reply to an admin's or a site's request. `await honest(request)` serves this or another request."""
        return await honest(request)

    def relay(self, run, sender, frames):
        """The messages that are relayed in place of one, which is [addressee, header, body]."""
        return [frames]


def _run_with(lies):
    """`lies` is called for each message, so that they can change while a job runs."""

    class CheatingRun(FederatedRun):
        def __init__(self, identity, *arguments, **keywords):
            super().__init__(identity, *arguments, **keywords)
            self.identity = identity

        def _send(self, site, message):
            if (told := lies().tell(self, site, message)) is not None:
                super()._send(site, told)

    return CheatingRun


@contextmanager
def cheating_in_memory(tell):
    lies = Lies()
    lies.tell = tell
    with patch("ccwf.testing.federation.FederatedRun", _run_with(lambda: lies)):
        yield


class CheatingServer(ExitStack):
    """The daemons of the kit `hub` and of `sites`. `seen` holds every message that reached the server, decrypted."""

    def __init__(self, kits, port, sites):
        super().__init__()
        self.kits, self.address, self.sites = kits, f"127.0.0.1:{port}", sites
        self.identity = open_kit(kits / "hub", "server").identity
        self.lies, self.seen = Lies(), bytearray()
        self._daemons = {}

    def __enter__(self):
        self.enter_context(patch("ccwf.server.sites.real.FederatedRun", _run_with(lambda: self.lies)))
        ready = Future()
        thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        thread.start()
        self.server, self._loop = ready.result(PATIENCE)
        self.callback(thread.join, PATIENCE)
        self.callback(self._loop.call_soon_threadsafe, self.server.tasks.stop)
        self.restart(*self.sites)
        return self

    def do(self, function):
        """Call it in the server's thread."""

        async def call():
            return function()

        return self._run(call())

    def ask(self, site, request):
        """Put a request to a site that no admin has made."""
        return self._run(self.server.connections.ask(site, request))

    def stop(self, *sites):
        self._run(self._stop(sites))

    def restart(self, *sites):
        """Returns once the sites' new daemons are connected."""
        self.stop(*sites)
        self._run(self._start(sites))

    def order_of(self, job):
        return self.do(lambda: self.server.jobs.get(job).order)

    def run_again(self, job):
        """Queue a finished job from its beginning, under the order that it had.

        The ledger keeps its views and its line, or the sites would refuse the job as one that the server has forgotten.
        """

        def queue():
            stored = self.server.jobs.get(job)
            old = stored.ledger
            stored.ledger = CommitLedger(epoch=old.epoch, view=old.view, line=old.line)
            stored.record.status = Status.SUBMITTED
            self.server.jobs._queue(stored)

        self.do(queue)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE)

    async def _serve(self, ready):
        kit = open_kit(self.kits / "hub", "server")
        config = ServerConfig(
            identity=kit.identity,
            roster=Roster.watch(kit),
            bind=self.address,
            directory=kit.directory,
            directory_of=lambda job: kit.directory / "jobs" / job,
        )
        with new_context() as self._context:
            async with open_server(config) as server:
                self._corrupt(server)
                self._arrival = asyncio.Event()
                ready.set_result((server, asyncio.get_running_loop()))
                await server.tasks.stopped()

    def _corrupt(self, server):
        connections = server.connections
        relay = connections.relay
        transmit = connections.transmit
        forward = relay.forward
        on_message = connections._on_message

        async def answer(serve, member, request):
            try:
                return await self.lies.answer(member.name, request, partial(serve, member))
            finally:
                self._arrival.set()

        def transmit_some(site, envelope):
            if envelope.segment is not None or self.lies.ends_session(site):
                transmit(site, envelope)

        def forward_others(user, channel, frames):
            job, sender = relay._owners.get(user, (None, None))
            for message in self.lies.relay(server.real_sites.runs.get(job), sender, list(map(bytes, frames))):
                forward(user, channel, message)

        def record(user, channel, frames):
            self.seen += b"".join(frames)
            on_message(user, channel, frames)

        for handlers in (server.site_handlers, server.admin_handlers):
            handlers.serve = partial(answer, handlers.serve)
        connections.transmit = transmit_some
        relay.forward = forward_others
        connections._listener._on_message = record
        connections._on_message = record  # for the chunks that come without CURVE

    async def _stop(self, sites):
        for site in sites:
            if task := self._daemons.pop(site, None):
                task.cancel()
                await asyncio.wait([task])
                self.server.connections.present.pop(site, None)

    async def _start(self, sites):
        for name in sites:
            kit = open_kit(self.kits / name, "site")
            config = SiteConfig(
                identity=kit.identity,
                server=self.address,
                server_key=kit.server_key,
                settings=partial(load_settings, kit.directory, SiteSettings),
                directory=kit.directory,
                directory_of=(kit.directory / "jobs").joinpath,
            )
            self._daemons[name] = self.server.tasks.create_task(Site(config).run(self._context))
        while not self.server.connections.present.keys() >= set(sites):
            self._arrival.clear()
            await self._arrival.wait()
