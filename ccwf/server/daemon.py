"""The server daemon. It wires the port, the store and the jobs together, and imports no job code."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import NotAuthorized
from ..job.folder import MAX_BYTES
from ..kit.roster import Member, Roster
from ..logs import log
from ..process.fork_server import ForkServer
from ..process.launch import Launcher
from ..process.pipe import SiteSetup
from ..process.task_owner import TaskOwner
from ..protocol.messages import Envelope, Up
from ..protocol.order import Order
from ..protocol.policy import ALLOW_ALL
from ..protocol.requests import Present, ReadBundle, ReadCheckpoint
from ..trust.certificates import Identity, Signer
from ..trust.credentials import SERVER, make_credential
from .admin_handlers import AdminHandlers
from .bundles import Bundles
from .connections import Connections
from .jobs import Jobs, Simulate
from .simulated_sites import SimulatedSites
from .store import Store, StoredJob

STORE = "jobs.db"


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    identity: Identity
    roster: Roster
    bind: str
    directory: Path
    directory_of: Callable[[str], Path]
    max_bundle: int = MAX_BYTES
    nursery: ForkServer | None = None
    simulate: Simulate | None = None
    simulated_sites: int = 0
    """With `simulate`, how many sites admins' jobs get unless they say."""


class Server:
    def __init__(self, config: ServerConfig, store: Store, life: TaskOwner) -> None:
        identity, self.life, self.store = config.identity, life, store
        self.bundles = Bundles(config.directory / "bundles", config.max_bundle)
        self.bundles.sweep(store.uses)
        self.gate = gate = Connections(config.bind, identity.curve, config.roster, store, self)
        local = gate.address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        setup = SiteSetup(server=local, server_key=identity.curve.public, rules=ALLOW_ALL)

        def launcher_of(order: Order) -> Launcher:
            bundle = partial(asyncio.to_thread, self.bundles.read, order.bundle, 0, -1)
            return Launcher(
                order=order,
                credential=make_credential(identity, order.job, SERVER),
                bundle=bundle,
                directory=config.directory_of(order.job),
                site=setup,
                fork_server=config.nursery,
            )

        self.jobs = Jobs(identity, store, self.bundles, gate, life, config.directory_of, launcher_of, config.simulate)
        simulated = SimulatedSites(identity, config.simulated_sites, config.directory_of)
        self._desk = AdminHandlers(
            identity, store, self.bundles, gate, self.jobs, simulated, config.directory_of, life.stop
        )

    def save_models(self, job: StoredJob) -> None:
        """Have the result sites write the latest models of a job that has failed, which nobody has to wait for."""

        async def save() -> None:
            await self._desk.models.save_at_sites(job)

        self.life.create_task(save())

    def on_envelope(self, site: str, envelope: Envelope[Up]) -> None:
        hub = self.jobs.hubs.get(envelope.job)
        if hub and site not in hub.order.sites:
            self.gate.refusals.add(site, "speak in a job", envelope.job, "it is not one of the job's sites")
        if not (hub and hub.receive(site, envelope)) and envelope.segment is not None:
            self.gate.transmit(site, Envelope(envelope.job, envelope.session, envelope.boot, None))

    def on_connected(self, site: str) -> None:
        for hub in self.jobs.hubs.values():
            hub.greet(site)
        self.jobs.schedule()

    async def on_request(self, member: Member, request: Any) -> Any:
        match request:
            case Present():
                log.info("%s is connected", member.name, site=member.name)
                self.gate.present[member.name] = request
                self.jobs.schedule()
                self.life.create_task(self._desk.tell_of_deletions(member.name))
                return None
            case ReadBundle(job, offset):
                hub = self.jobs.hubs.get(job)
                if hub is None or member.name not in hub.order.sites:
                    if hub is not None:
                        self.gate.refusals.add(member.name, "read a bundle", job, "it is not one of the job's sites")
                    raise NotAuthorized("that job does not run at this site")
                return self.bundles.read(hub.order.bundle, offset)
            case ReadCheckpoint(job=job):
                site = Signer(member.kind, member.name, member.org)
                try:
                    return await self._desk.models.read_checkpoint(self.jobs.get(job), site, request)
                except NotAuthorized as error:
                    self.gate.refusals.add(member.name, "read a checkpoint", job, str(error))
                    raise
        return await self._desk.serve(member, request)


@asynccontextmanager
async def open_server(config: ServerConfig) -> AsyncIterator[Server]:
    """Leaving the block stops the server, and leaves running jobs for the next one to go on with."""
    life = TaskOwner()
    with (
        closing(Store(config.directory / STORE, life.stop)) as store,
        closing((server := Server(config, store, life)).gate),
    ):
        try:
            yield server
        finally:
            await life.cancel_all()
