"""The server: one port for all participants, and a coordinator for each job."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from ..errors import ProtocolError
from ..process.host import Host
from ..process.pipe import Premises
from ..trust.certificates import Identity, Root, Signed
from ..trust.credentials import SERVER, read_card
from ..trust.encoding import decode, encode
from ..wire.sockets import Frames, Listener
from ..wire.stream import Segment, Stream
from ..workflow.coordinator import Coordinator
from ..workflow.events import Event
from ..workflow.protocol import CONTROL, Deploy, Died, Down, Envelope, Joined, Order, Up
from .relay import Relay

log = logging.getLogger("ccwf.engine")


class Server:
    """`roster` maps the CURVE key of each site's daemon to its name."""

    def __init__(self, identity: Identity, roster: Mapping[bytes, str], bind: str) -> None:
        self._identity, self._root = identity, Root(identity.root)
        self._roster = {key.hex(): name for key, name in roster.items()}
        self._users = {name: user for user, name in self._roster.items()}
        self._jobs: dict[str, ServerJob] = {}
        channels = [CONTROL, *Relay.CHANNELS]
        self._listener = Listener(bind, identity.curve, self._admit, self._on_message, channels, self._on_hello)
        self._relay = Relay(self._listener)
        self.address = self._listener.address

    def add_job(self, signed: Signed, emit: Callable[[Event], None]) -> "ServerJob":
        order = self._root.verify(signed, Order)[1]
        job = self._jobs[order.job] = ServerJob(self, signed, order, emit)
        return job

    def close(self) -> None:
        self._listener.close()

    def _admit(self, key: bytes) -> str | None:
        user = key.hex()
        return user if user in self._roster or self._relay.knows(user) else None

    def _on_hello(self, user: str) -> None:
        for job in self._jobs.values():
            if stream := job.streams.get(self._roster.get(user, "")):
                stream.probe()

    def _on_message(self, user: str, channel: str, frames: Frames) -> None:
        if channel != CONTROL:
            self._relay.forward(user, channel, frames)
        elif (site := self._roster.get(user)) is None:
            raise ProtocolError("a job process spoke on the daemons' channel")
        else:
            envelope: Envelope[Up] = decode(frames[0], Envelope[Up])
            job = self._jobs.get(envelope.job)
            if job is not None and site in job.streams:
                job.on_segment(site, envelope.segment)
            elif envelope.segment is not None:
                self._send(site, Envelope(envelope.job, None))

    def _send(self, site: str, envelope: Envelope[Down]) -> None:
        self._listener.send(self._users[site], CONTROL, [encode(envelope)])


class ServerJob:
    def __init__(self, server: Server, signed: Signed, order: Order, emit: Callable[[Event], None]) -> None:
        self._server, self._signed, self._order = server, signed, order
        self._loop = asyncio.get_running_loop()
        self.coordinator = Coordinator(order.sites, self._send, emit)
        self.streams = {site: self._stream(site) for site in order.sites}
        self._host = Host(server._identity, SERVER, order, self._from_host)

    async def run(self, bundle: bytes, directory: Path, environment: Mapping[str, str]) -> None:
        server = self._server
        premises = Premises(
            server=server.address, server_key=server._identity.curve.public, unsealed=True, weights_to_server=True
        )
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._host.run(bundle, directory, premises, environment))
                for stream in self.streams.values():
                    stream.send(Deploy(self._signed))
                await self.coordinator.run()
        finally:
            for stream in self.streams.values():
                stream.close()
            server._relay.revoke(self._order.job)
            del server._jobs[self._order.job]

    def on_segment(self, site: str, segment: Segment[Up] | None) -> None:
        if segment is not None:
            self.streams[site].receive(segment)
            return
        self.streams[site].close()
        self.coordinator.link(site, False)
        self.coordinator.receive(site, Died("its daemon no longer knows the job", killed=True))

    def _stream(self, site: str) -> Stream[Down, Up]:
        return Stream(
            lambda segment: self._server._send(site, Envelope(self._order.job, segment)),
            lambda message: self._receive(site, message),
            lambda reachable: self.coordinator.link(site, reachable),
        )

    def _send(self, site: str, message: Down) -> None:
        if site == SERVER:
            self._host.receive(message)
        else:
            self.streams[site].send(message)

    def _from_host(self, message: Up) -> None:
        self._loop.call_soon(self._receive, SERVER, message)

    def _receive(self, site: str, message: Up) -> None:
        if isinstance(message, Joined):
            card = read_card(self._server._root, message.card, self._order.job, site)
            self._server._relay.admit(card)
        self.coordinator.receive(site, message)
