"""A site's daemon. It dials out, needs no open port, and imports no job code."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq

from .. import __version__
from ..codec import decode_message, encode
from ..errors import Error
from ..kit.settings import SiteSettings
from ..logs import log
from ..logs.job_log import read_log
from ..process.fork_server import ForkServer
from ..process.machine_info import machine_facts
from ..process.pipe import SiteSetup
from ..process.task_owner import TaskOwner
from ..protocol import requests as r
from ..protocol.messages import CONTROL, Down, Envelope
from ..protocol.policy import check_log_request
from ..trust.certificates import Identity
from ..wire.rpc import Rpc
from ..wire.sockets import Curve, Dialler
from .admission import Admission
from .authorization import faults_kept_at
from .downloads import Downloads
from .job_records import SiteJobRecords
from .job_streams import SiteJobStreams
from .latest_models import LatestModels

PING = 2.0


@dataclass(frozen=True, kw_only=True)
class SiteConfig:
    identity: Identity
    server: str
    server_key: bytes
    settings: Callable[[], SiteSettings]
    directory: Path
    directory_of: Callable[[str], Path]
    environment: Mapping[str, str] = field(default_factory=dict)
    nursery: ForkServer | None = None
    deployed: bool = True
    """False in a simulation."""


class Site:
    """Reports and commands have one connection; bundles, logs and models another, so that they delay neither."""

    def __init__(self, config: SiteConfig) -> None:
        self._config, self._name, self.life = config, config.identity.name, TaskOwner()
        self._records = SiteJobRecords(config.directory_of)
        self._calls = Rpc(lambda data: self._side.send([data]), r.ToSite, self._serve)
        setup = SiteSetup(server=config.server, server_key=config.server_key, deployed=config.deployed)
        self._hosting = Admission(
            config.identity,
            config.settings,
            setup,
            self._records,
            self._read_bundle,
            config.environment,
            config.nursery,
        )
        self._latest = LatestModels(
            config.identity,
            self._records,
            lambda: config.settings().policy,
            self._hosting.slots.running,
            lambda request: self._calls.ask(request, r.SealedPiece),
        )
        self._downloads = Downloads(config.identity, self._records, self._latest)
        self._station = SiteJobStreams(
            config.identity,
            self._hosting,
            lambda envelope: self._control.send([encode(envelope)]),
            self.life.create_task,
        )
        self._trouble: str | None = None
        self._announcing: asyncio.Task[None] | None = None

    async def run(self, context: zmq.Context[Any]) -> None:
        """Serve until stopped or cancelled. Running jobs are left for the next daemon on this kit to go on with."""
        address, curve = self._config.server, Curve(self._config.identity.curve, self._config.server_key)
        self._control = Dialler(
            context,
            address,
            curve,
            CONTROL,
            lambda frames: self._station.receive(decode_message(frames[0], Envelope[Down])),
            self._on_control,
            PING,
        )
        self._side = Dialler(
            context, address, curve, r.CALLS, lambda frames: self._calls.receive(frames[0]), self._on_side
        )
        try:
            with closing(self._control), closing(self._side), closing(self._station), closing(self._calls):
                await self.life.stopped()
        finally:
            await self.life.cancel_all()

    def _on_control(self, failure: str | None) -> None:
        if failure is None:
            self._station.greet()
            self._announce()
            return
        if self._side.up and failure == Dialler.SILENT:  # the others have no pings, but share this one's fate
            self._side.redial(failure)
            self._station.redial()
        if failure != self._trouble:
            self._trouble = failure
            log.warning(
                "%s cannot reach the server at %s: %s. It keeps trying.", self._name, self._config.server, failure
            )

    def _on_side(self, failure: str | None) -> None:
        if failure is None:
            self._calls.repeat()
            self._announce()

    def _announce(self) -> None:
        async def announce() -> None:
            try:
                await self._calls.ask(r.Present(__version__, self._hosting.slots.max_jobs))
            except Error as error:
                log.warning("the server at %s does not take %s: %s", self._config.server, self._name, error)
                return
            self._trouble = None
            log.info("%s is connected to the server at %s", self._name, self._config.server)

        if self._control.up and self._side.up:
            if self._announcing is not None:
                self._announcing.cancel()
            self._announcing = self.life.create_task(announce())

    async def _read_bundle(self, job: str, offset: int) -> bytes:
        piece: bytes = await self._calls.ask(r.ReadBundle(job, offset), bytes)
        return piece

    async def _serve(self, request: r.ToSite) -> Any:
        if hasattr(request, "job") and not re.fullmatch(r"[0-9a-f-]{36}", request.job):
            raise Error("that is not a job's id.")  # and it is about to name a directory
        with faults_kept_at(self._name):
            return await self._answer(request)

    async def _answer(self, request: r.ToSite) -> Any:
        match request:
            case r.Shutdown():
                log.info("%s stops, as an admin has asked", self._name)
                asyncio.get_running_loop().call_later(0.1, self.life.stop)  # once the reply is out
            case r.GetLog(_, job):
                check_log_request(self._config.settings().policy, self._name)
                return read_log(self._records.directory_of(job), r.PIECE)
            case r.Confirm(_, job):
                return self._hosting.confirm(job)
            case r.GetMachine():
                return machine_facts(self._config.directory)
            case r.OpenModel():
                return await self._downloads.open(request, self._config.settings().policy)
            case r.ReadCheckpoint():
                return await self._downloads.read_checkpoint(request)
            case r.SaveModel(job, which, checkpoint):
                await self._latest.make(job, which, checkpoint)
            case r.ReadModel():
                return self._downloads.read(request, self._config.settings().policy)
            case r.Forget(job) if job in self._hosting.slots.running:
                raise Error("the job has not stopped here yet.")  # so the server says it again later
            case r.Forget(job, unsaved):
                await self._latest.forget(job, unsaved)
        return None
