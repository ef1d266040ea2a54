"""The server daemon. It wires the port, the store, the sites and the jobs together, and imports no job code."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..job.files.folder import MAX_BYTES
from ..job_store.opening import has_lost_store, open_server_store
from ..job_store.store import Store, StoredJob
from ..kit.roster import Roster
from ..logs.job_log import MAX_LOG_MIB
from ..process.fork_server import ForkServer
from ..process.launch import Launcher
from ..process.pipe import SiteSetup
from ..process.task_owner import TaskOwner
from ..protocol.order import Order
from ..protocol.policy import ALLOW_ALL
from ..storage.expiry import Expiry
from ..trust.certificates import Identity
from ..trust.credentials import SERVER, make_credential
from .admin_handlers import AdminHandlers
from .bundles import BUNDLES, Bundles, remove_unfinished_uploads
from .connections import Connections
from .expiry import EndedServerJobs
from .jobs import Jobs
from .site_handlers import SiteHandlers
from .sites.interface import Sites
from .sites.local_models import LocalModels
from .sites.offers import Offers
from .sites.real import RealSites
from .sites.simulated import Simulate, SimulatedSites


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """All that a server is built from. `ccwf server` takes it from a kit, and a simulation makes it up."""

    identity: Identity
    roster: Roster
    bind: str
    directory: Path
    """Holds the job store and the bundles."""
    directory_of: Callable[[str], Path]
    """The folder of the job with that id."""
    all_local: bool = False
    """Whether all sites are on this machine, and dial `Connections.local_address`."""
    max_bundle: int = MAX_BYTES
    max_log_mib: int = MAX_LOG_MIB
    keep_days: float | None = None
    min_free_mib: int | None = 0
    """As in the server's settings, whose default is None."""
    fork_server: ForkServer | None = None
    simulate: Simulate | None = None
    """If given, jobs run on simulated sites."""
    simulated_sites: int = 0
    """With `simulate`, how many sites admins' jobs get unless they say."""


class Server:
    """The parts of a running server. This is the one place that chooses between real and simulated sites."""

    def __init__(self, config: ServerConfig, store: Store, tasks: TaskOwner) -> None:
        identity = config.identity
        self._config = config
        self.store = store
        self.tasks = tasks
        self.bundles = Bundles(config.directory / BUNDLES, config.max_bundle, config.min_free_mib)
        if not has_lost_store(config.directory):  # the jobs of a backup would need them
            self.bundles.sweep(store.uses)
        expiry = Expiry(EndedServerJobs(store, self.bundles, config.directory_of), lambda: config.keep_days)
        self.connections = Connections(config.bind, identity.curve, config.roster, store, all_local=config.all_local)

        models = LocalModels(config.directory_of)
        offers = Offers(self.connections, tasks, self.bundles.size)
        self.real_sites = RealSites(identity, self.connections, offers, store, models, tasks)
        self._simulated_sites = SimulatedSites(
            identity, config.directory, config.directory_of, models, config.simulate, config.simulated_sites
        )
        self.sites: Sites = self.real_sites if config.simulate is None else self._simulated_sites
        """Those on which this server runs jobs."""

        self.jobs = Jobs(
            store=store,
            bundles=self.bundles,
            min_free_mib=config.min_free_mib,
            roster=config.roster,
            refusals=self.connections.refusals,
            sites=self.sites,
            sites_of=self.sites_of,
            offers=offers,
            tasks=tasks,
            directory_of=config.directory_of,
            launcher_of=self._launcher_of,
            note_end=expiry.note_end,
        )
        self.site_handlers = SiteHandlers(
            identity=identity,
            connections=self.connections,
            sites=self.real_sites,
            offers=offers,
            jobs=self.jobs,
            bundles=self.bundles,
            directory_of=config.directory_of,
            tasks=tasks,
        )
        self.admin_handlers = AdminHandlers(
            identity=identity,
            store=store,
            bundles=self.bundles,
            connections=self.connections,
            jobs=self.jobs,
            sites=self.sites,
            sites_of=self.sites_of,
            directory_of=config.directory_of,
            stop=tasks.stop,
        )
        self.connections.deliver_to(self.site_handlers, self.admin_handlers)
        tasks.create_task(expiry.run())

    def sites_of(self, order: Order) -> Sites:
        """The sites that a job is for. Those of an ended job need not be the ones that this server runs jobs on."""
        return self._simulated_sites if order.simulated else self.real_sites

    def renew(self) -> None:
        """Carry the renewed certificate into the running jobs."""
        for run in self.real_sites.runs.values():
            run.renew(self._config.identity.certificate)

    def save_models(self, job: StoredJob) -> None:
        """Have the sites write, in the background, the latest models of a job that has ended without doing so."""

        async def save() -> None:
            await self.sites.save_models(await self.sites.with_newest_models(job))

        self.tasks.create_task(save())

    def _launcher_of(self, order: Order) -> Launcher:
        """The launcher of the server's own process of a job, which dials this server on loopback."""
        config = self._config
        address = self.connections.local_address
        return Launcher(
            order=order,
            credential=make_credential(config.identity, order.job, SERVER),
            bundle=partial(asyncio.to_thread, self.bundles.read, order.bundle, 0, -1, config.directory_of(order.job)),
            directory=config.directory_of(order.job),
            site=SiteSetup(
                server=address, server_key=config.identity.curve.public, rules=ALLOW_ALL, max_log_mib=config.max_log_mib
            ),
            fork_server=config.fork_server,
        )


@asynccontextmanager
async def open_server(config: ServerConfig) -> AsyncIterator[Server]:
    """A running server. Leaving the block stops it, and leaves its running jobs for the next server to go on with."""
    tasks = TaskOwner()
    remove_unfinished_uploads(config.directory / BUNDLES)
    with closing(open_server_store(config.directory, tasks.stop)) as store:
        server = Server(config, store, tasks)
        with closing(server.connections):
            try:
                yield server
            finally:
                await tasks.cancel_all()
