"""A simulation's federation: a real server on loopback, with keys that last for one run.

On the default backend the sites are real too. Their daemons share this process and its loop with the server's, and
every job process is separate.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec import structs

from ..job.files.bundle import Bundle
from ..job.integration import integration_of
from ..job.signed import sign_order
from ..kit.roster import Member, Roster
from ..kit.settings import SiteSettings
from ..logs.job_log import MAX_LOG_MIB
from ..process.fork_server import ForkServer
from ..protocol.events import Event, JobFinished
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..protocol.policy import ALLOW_ALL
from ..protocol.requests import Upload
from ..server.daemon import ServerConfig, open_server
from ..site.daemon import Site, SiteConfig
from ..storage.local_copies import SITES
from ..trust.certificates import Authority, Identity, Signer
from ..trust.credentials import SERVER
from ..wire.sockets import new_context
from ..wire.tcp import LOOPBACK
from .backend import Backend
from .policy import EXECUTOR_KEYS
from .pool.launcher import PooledRun
from .process_state import host_daemons
from .stopping import taking_stops

SUBMITTER = Signer("admin", "simulation", role="project_admin")
_DESCRIPTORS_PER_SITE = 72


async def run_federation(
    order: Order,
    bundle: Bundle,
    *,
    plans: Sequence[Plan],
    workspace: Path,
    data: Mapping[str, Path],
    relay: bool,
    backend: Backend,
    tried: SiteSettings | None,
    fork_server: ForkServer | None,
    pooled_run: Callable[..., PooledRun] | None = None,
    watch: Callable[[Event], None],
    interrupted: asyncio.Future[str],
) -> None:
    """Run the job to its end, and show each of its events to `watch`. It is aborted if `interrupted` gets a reason.

    With the settings of `--policy` as `tried`, the sites have those rules, and keep a record of what they send. Only
    a resume needs the `plans`. `pooled_run` takes the place of `PooledRun`.
    """
    rules = None if tried is None else tried.policy
    max_log_mib = MAX_LOG_MIB if tried is None else tried.max_log_mib
    node_config = {} if tried is None else tried.node_config
    authority = Authority("simulation", days=365)
    server_identity = authority.issue("server", SERVER)
    admin = authority.issue("admin", SUBMITTER.name, role=SUBMITTER.role)
    if not backend.pooled:
        simulate = None
        site_identities = [authority.issue("site", name) for name in order.sites]
        environments = dict(zip(order.sites, backend.site_environments(len(order.sites)), strict=True))
    else:
        run = pooled_run or PooledRun
        simulate = partial(
            run, backend, lambda job: workspace / SITES, lambda order: data, rules=rules, node_config=node_config
        )
        site_identities = []
        environments = {}
    descriptors = _DESCRIPTORS_PER_SITE * len(site_identities) + 256
    config = ServerConfig(
        identity=server_identity,
        roster=Roster(Member.of(member.certificate, member.curve.public) for member in (*site_identities, admin)),
        bind=LOOPBACK,
        all_local=True,
        directory=workspace / SERVER,
        directory_of=lambda job: workspace / SERVER,
        max_bundle=len(bundle.data),
        fork_server=fork_server,
        simulate=simulate,
        max_log_mib=max_log_mib,
    )

    def site_config(identity: Identity, address: str) -> SiteConfig:
        path = data.get(identity.name)
        directory = workspace / SITES / identity.name
        settings = SiteSettings(
            data=str(path) if path else None,
            listen=None if relay else LOOPBACK,
            node_config=node_config,
            policy=rules or ALLOW_ALL,
            max_log_mib=max_log_mib,
        )
        if tried is not None:
            settings = structs.replace(settings, **{key: getattr(tried, key) for key in EXECUTOR_KEYS})
        return SiteConfig(
            identity=identity,
            server=address,
            server_key=server_identity.curve.public,
            settings=lambda: settings,
            directory=directory,
            directory_of=lambda job: directory,
            private=(workspace,),
            environment=environments[identity.name],
            fork_server=fork_server,
            deployed=False,
            keeps_record=tried is not None,
        )

    with host_daemons(workspace / SERVER, order.job, descriptors, max_log_mib), new_context() as context:
        async with open_server(config) as server:
            jobs = server.jobs

            def on_event(event: Event) -> None:
                watch(event)
                if isinstance(event, JobFinished):
                    server.tasks.stop()

            jobs.on_event = on_event
            for identity in site_identities:
                server.tasks.create_task(Site(site_config(identity, server.connections.local_address)).run(context))
            server.bundles.receive(admin.name, Upload(bundle.digest, len(bundle.data), 0, bundle.data))

            async def abort() -> None:
                reason = await asyncio.shield(interrupted)
                jobs.abort(jobs.get(order.job), reason)

            def stop() -> None:
                if jobs.open_order(order.job):
                    jobs.stop(jobs.get(order.job), admin.name)

            with taking_stops(workspace, stop, integration_of(order.layout).why_no_stop):  # before the first event
                if order.attempt:
                    jobs.resume(jobs.get(order.job), sign_order(admin, order), order, admin.name, plans)
                else:
                    jobs.submit(sign_order(admin, order), order, admin.signer)
                server.tasks.create_task(abort())
                await server.tasks.stopped()
