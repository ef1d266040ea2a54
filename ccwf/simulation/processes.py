"""The default backend: a real federation on loopback, with keys that last for one run.

The daemons share this process and its loop. Every site's job process is separate, and so is the server's.
"""

import asyncio
import logging
import os
import resource
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..job.bundle import Bundle
from ..process.logs import open_log
from ..process.pipe import Premises
from ..server.daemon import Server
from ..site.daemon import Site
from ..trust.certificates import Authority
from ..trust.credentials import SERVER
from ..wire.sockets import new_context
from ..workflow.events import Event
from ..workflow.protocol import Order

LOOPBACK = "127.0.0.1:*"
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_DESCRIPTORS_PER_SITE = 32


async def run_processes(
    order: Order,
    bundle: Bundle,
    workspace: Path,
    data: Mapping[str, Path],
    relay: bool,
    emit: Callable[[Event], None],
    interrupted: asyncio.Future[str],
) -> None:
    authority = Authority("simulation", days=365)
    hub, identities = authority.issue("server", SERVER), [authority.issue("site", name) for name in order.sites]
    environment = _share_cores(len(identities))
    _allow_descriptors(_DESCRIPTORS_PER_SITE * len(identities) + 256)
    roster = {identity.curve.public: identity.name for identity in identities}
    with (
        _daemon_log(workspace / SERVER, order.job),
        closing(Server(hub, roster, LOOPBACK)) as server,
        new_context() as context,
    ):
        async with asyncio.TaskGroup() as group:
            daemons = []
            for identity in identities:
                premises = Premises(
                    server=server.address,
                    server_key=hub.curve.public,
                    data=str(data[identity.name]) if data else None,
                    listen=None if relay else LOOPBACK,
                    unsealed=True,
                    weights_to_server=True,
                )
                directory = workspace / "sites" / identity.name
                site = Site(identity, premises, {bundle.digest: bundle}, lambda _, at=directory: at, environment)  # type: ignore[misc]
                daemons.append(group.create_task(site.run(context)))
            job = server.add_job(authority.issue("admin", "simulation").sign(order), emit)
            interrupted.add_done_callback(lambda reason: job.coordinator.abort(reason.result()))
            await job.run(bundle.data, workspace / SERVER, environment)
            for daemon in daemons:
                daemon.cancel()


def _share_cores(sites: int) -> dict[str, str]:
    """Libraries that each start a thread per core, at every site, would spend their time in each other's way."""
    if any(name in os.environ for name in _THREAD_LIMITS):
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return dict.fromkeys(_THREAD_LIMITS, str(max(cores // sites, 1)))


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS starts with 256
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


@contextmanager
def _daemon_log(directory: Path, job: str) -> Iterator[None]:
    """Send what the daemons log in this thread to the server's log."""
    logger, thread = logging.getLogger("ccwf.engine"), threading.get_ident()
    with open_log(directory, SERVER, job) as log:

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                if record.thread == thread:
                    log.write(record.levelno, self.format(record))

        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        logger.addHandler(handler := Handler())
        try:
            yield
        finally:
            logger.removeHandler(handler)
