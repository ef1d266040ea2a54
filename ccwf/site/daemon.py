"""A site's daemon: it dials the server, and hosts the jobs that an admin of the project has signed."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import zmq

from ..errors import Error
from ..job.bundle import Bundle
from ..process.host import Host
from ..process.pipe import Premises
from ..trust.certificates import Identity, Root, Signed
from ..trust.encoding import decode, encode
from ..wire.sockets import Curve, Dialler, Frames
from ..wire.stream import Stream
from ..workflow.protocol import CONTROL, Close, Closed, Deploy, Died, Down, Envelope, Order, Up

PING = 2.0
CONGESTED = 64  # messages that the server has not acknowledged
log = logging.getLogger("ccwf.engine")


class Site:
    def __init__(
        self,
        identity: Identity,
        premises: Premises,
        bundles: Mapping[str, Bundle],
        directory_of: Callable[[str], Path],
        environment: Mapping[str, str],
    ) -> None:
        self._identity, self._premises, self._root = identity, premises, Root(identity.root)
        self._bundles, self._directory_of, self._environment = bundles, directory_of, environment
        self._streams: dict[str, Stream[Up, Down]] = {}
        self._hosts: dict[str, Host] = {}

    async def run(self, context: zmq.Context[Any]) -> None:
        """Serve until cancelled."""
        curve = Curve(self._identity.curve, self._premises.server_key)
        self._dialler = Dialler(context, self._premises.server, curve, CONTROL, self._on_message, self._on_state, PING)
        try:
            async with asyncio.TaskGroup() as self._group:
                with closing(self._dialler):
                    await asyncio.Event().wait()
        finally:
            for stream in self._streams.values():
                stream.close()

    def _on_state(self, failure: str | None) -> None:
        if failure is not None:
            log.debug("%s has no connection to %s: %s", self._identity.name, self._premises.server, failure)
        for stream in self._streams.values() if failure is None else ():
            stream.probe()

    def _on_message(self, frames: Frames) -> None:
        envelope: Envelope[Down] = decode(frames[0], Envelope[Down])
        job, segment = envelope.job, envelope.segment
        if segment is None:  # the job is over
            if job in self._streams:
                self._streams.pop(job).close()
                self._receive(job, Close())
            return
        if job not in self._streams and segment.received == 0:
            self._streams[job] = Stream(lambda part: self._send(Envelope(job, part)), lambda m: self._receive(job, m))
        if job in self._streams:
            self._streams[job].receive(segment)
        else:
            self._send(Envelope(job, None))

    def _send(self, envelope: Envelope[Up]) -> None:
        self._dialler.send([encode(envelope)])

    def _receive(self, job: str, message: Down) -> None:
        if job in self._hosts:
            self._hosts[job].receive(message)
        elif isinstance(message, Close) and job in self._streams:
            self._streams[job].send(Closed())
        elif isinstance(message, Deploy):
            stream = self._streams[job]
            try:
                order = self._accept(job, message.order)
            except Error as error:
                stream.send(Died(f"it refused the job: {error}"))
                return
            host = Host(self._identity, self._identity.name, order, stream.send, lambda: stream.backlog > CONGESTED)
            self._hosts[job] = host
            self._group.create_task(self._run_job(order, host))

    def _accept(self, job: str, signed: Signed) -> Order:
        signer, order = self._root.verify(signed, Order)
        if signer.kind != "admin":
            raise Error(f"it is signed by {signer.name}, who is no admin")
        if order.job != job or self._identity.name not in order.sites:
            raise Error("the signature is for another job, or other sites")
        if order.bundle not in self._bundles:
            raise Error(f"this site does not have the bundle {order.bundle}")
        return order

    async def _run_job(self, order: Order, host: Host) -> None:
        try:
            bundle, directory = self._bundles[order.bundle], self._directory_of(order.job)
            await host.run(bundle.data, directory, self._premises, self._environment)
        finally:
            del self._hosts[order.job]
