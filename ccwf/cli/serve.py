"""From a kit on the disk to a running daemon."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..job.spec import MAX_SITES, MIN_SITES
from ..job_store.store import StoreError
from ..kit.kit import Kit, open_kit
from ..kit.permissions import kept_private
from ..kit.renewal import KitRenewal
from ..kit.roster import Roster
from ..kit.settings import SETTINGS, ServerSettings, load_settings
from ..kit.settings_in_force import settings_reader
from ..kit.state import lock_state, state_folder
from ..logs import log, log_fields
from ..process.environment import with_environment
from ..process.malloc import keep_free_memory
from ..process.task_owner import TaskOwner
from ..sandbox.trial import try_site
from ..server.backup import discard_stale_log
from ..server.connections import Connections
from ..server.daemon import Server, ServerConfig, open_server
from ..simulation.backend import Backend
from ..site.budget.account import require_account_moved
from ..site.daemon import Site, SiteConfig
from ..storage.local_copies import SITES
from ..wire.sockets import new_context
from ..wire.tcp import host_and_port, local_host


def serve_server(path: Path, simulate: int = 0, backend: Backend | None = None, data: str | None = None) -> None:
    """Run the server of a kit until it is stopped. With a `backend`, jobs run on `simulate` simulated sites."""
    kit = open_kit(path, "server")
    settings = load_settings(kit.directory, ServerSettings)
    state = state_folder(kit, settings.state)
    config = ServerConfig(
        identity=kit.identity,
        roster=Roster.watch(kit),
        bind=settings.bind or _every_interface(kit.server),
        directory=state,
        directory_of=lambda job: state / "jobs" / job,
        max_bundle=settings.max_bundle_mib * 2**20,
        max_log_mib=settings.max_log_mib,
        keep_days=settings.keep_days,
        min_free_mib=settings.min_free_mib,
    )
    if backend is not None:
        config = _simulating(config, simulate, backend, data)

    async def serve() -> None:
        async with open_server(config) as server, AsyncExitStack() as ports:
            await ports.enter_async_context(_websocket_port(settings, server.connections))
            _watch_daemon(server.tasks, KitRenewal(kit, "server", server.renew))
            await ports.enter_async_context(_metrics_port(settings.metrics, server, kit, state))
            log.info("the server of %s listens on %s", kit.project, server.connections.address)
            if backend is not None:
                log.info("it simulates %d sites on the backend %s", simulate, backend.name)
            server.jobs.on_ended = server.save_models
            server.jobs.pick_up()
            await server.tasks.stopped()

    keep_free_memory()
    with lock_state(kit, state), kept_private(kit.directory, state):
        discard_stale_log(state)
        asyncio.run(serve())
    log.info("the server has stopped")


def _every_interface(provisioned: str) -> str:
    """The address to bind by default. It has IPv6 only if the host needs that, since a firewall may cover only IPv4."""
    host, port = host_and_port(provisioned)
    with suppress(OSError):  # the server's own machine need not know its name
        host = local_host(host)
    return f"[::]:{port}" if ":" in host else f"0.0.0.0:{port}"


@asynccontextmanager
async def _metrics_port(bind: str | None, daemon: Server | Site, kit: Kit, state: Path) -> AsyncIterator[None]:
    """Serve /metrics and /health within the block, if the settings give an address."""
    if bind is None:
        yield
        return
    from ..monitoring.endpoint import open_endpoint
    from ..monitoring.readings import take_reading

    with open_endpoint(bind, partial(take_reading, daemon, kit, state)) as address:
        log.info("%s serves /metrics and /health on %s", kit.identity.name, address)
        yield


@asynccontextmanager
async def _websocket_port(settings: ServerSettings, port: Connections) -> AsyncIterator[None]:
    """Accept WebSockets within the block, if the settings ask for that, and pass them on to the server's own port."""
    if settings.websocket is None:
        yield
        return
    from ..websocket.gateway import open_gateway

    tls = (Path(settings.certificate), Path(settings.key)) if settings.certificate and settings.key else None
    async with open_gateway(settings.websocket, port.curve_address, tls, port.origins) as address:
        log.info("the server takes WebSockets on %s, %s", address, "with TLS" if tls else "plain, for a reverse proxy")
        yield


def _simulating(config: ServerConfig, count: int, backend: Backend, data: str | None) -> ServerConfig:
    from ..simulation.inputs import data_paths
    from ..simulation.pool.launcher import PooledRun

    backend.check()
    if not MIN_SITES <= count <= MAX_SITES:
        raise ConfigError(f"--simulate takes a number of sites from {MIN_SITES} to {MAX_SITES:,}, not {count}.")
    if data is not None and "{site}" not in data:  # a path with {site} can be checked only for each job
        data_paths(data, [""])
    run = partial(
        PooledRun, backend, lambda job: config.directory_of(job).absolute() / SITES, lambda o: data_paths(data, o.sites)
    )
    return replace(config, simulate=run, simulated_sites=count)


def serve_site(path: Path) -> None:
    kit = open_kit(path, "site")
    settings = settings_reader(kit.directory)
    state = state_folder(kit, settings().state)
    if settings().policy.privacy is not None:
        require_account_moved(kit.directory, state)
    config = SiteConfig(
        identity=kit.identity,
        server=settings().server or kit.server,
        server_key=kit.server_key,
        settings=settings,
        directory=state,
        directory_of=lambda job: state / "jobs" / job,
        private=(kit.directory,),
    )

    async def serve() -> None:
        site = Site(config)
        _watch_daemon(site.tasks, KitRenewal(kit, "site", site.renew))
        async with _metrics_port(settings().metrics, site, kit, state):
            with new_context() as context:
                await site.run(context)

    with log_fields(site=kit.identity.name):
        if not (kit.directory / SETTINGS).exists():
            log.warning("%s has no %s, so it has no data, and asks its owner about each job", kit.directory, SETTINGS)
        with lock_state(kit, state), kept_private(kit.directory, state):
            executor = settings().for_executor([state, kit.directory])
            exposed = try_site(executor, state, settings().data_paths, with_environment({}))
            if exposed and settings().launcher:
                log.warning("through its launcher, a job can read %s and whatever lies beside that", exposed[0])
            asyncio.run(serve())
        log.info("%s has stopped", kit.identity.name)


def _watch_daemon(tasks: TaskOwner, renewal: KitRenewal) -> None:
    """Obey signals, stop the daemon if its certificate expires, and log the errors that nobody catches."""
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, tasks.stop)
    loop.add_signal_handler(signal.SIGHUP, renewal.reload)

    def on_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), StoreError):  # the store reports that itself, and stops
            log.error("%s", context["message"], exc_info=context.get("exception"))

    async def stop_at_expiry() -> None:
        tasks.stop(await renewal.until_expired())

    loop.set_exception_handler(on_exception)
    tasks.create_task(stop_at_expiry())
