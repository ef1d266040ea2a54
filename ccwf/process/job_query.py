"""A site daemon's query about a job that may not be running, and the entry point of the process that answers it.

A daemon never loads a job's code. So each query gets a short-lived process which is given no keys. Like a
job process, it imports nothing from the job's folder but the workflows and strategies that the job brings.
"""

import asyncio
import gc
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..errors import Error, describe
from ..logs import log
from ..logs.job_log import open_log
from ..protocol.messages import Died, LogLine, Planned
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..sandbox.settings import ExecutorSettings
from .attend import attend, output_to
from .child import spawn
from .daemon_pipe import DaemonPipe
from .pipe import open_pipe

PATIENCE = 300  # seconds; loading a job may import PyTorch on a busy machine


class JobQuery(Struct, frozen=True):
    """A request to load a job, and to tell the plans of its workflows."""

    order: Order
    site: str
    executor: ExecutorSettings
    approved: bool
    """As in `SiteSetup`."""
    export: tuple[str, str] | None = None
    """A result's name, and a folder in which that result is also to be written in the executor's own formats."""


class JobNotLoaded(Error):
    """A query that got no answer. Unlike its text, its `cause` may hold paths, and must not leave a site."""

    cause = "its process ended, or took too long"


async def query_job(query: JobQuery, directory: Path, max_log_mib: int) -> tuple[Plan, ...]:
    """Answer `query` in a new process, and return the plans of the job's workflows.

    `directory` is the site's folder of the job. The cause of a failure goes only to the log there, since the text of
    the error that this raises may leave the site.
    """
    answers: list[Planned | Died] = []

    def on_message(message: Planned | Died | LogLine) -> bool:
        if isinstance(message, LogLine):
            job_log.write(message.level, message.event, message.fields)
        else:
            answers.append(message)
        return bool(answers)

    with suppress(OSError), open_log(directory, query.site, query.order.job, max_log_mib) as job_log:
        async with (
            asyncio.timeout(PATIENCE),
            spawn("ccwf.process.job_query", directory, {}) as child,
            open_pipe(child) as pipe,
        ):
            pipe.send(query)
            await attend(child, pipe.listen(Planned | Died | LogLine, on_message), output_to(job_log))
    error = JobNotLoaded(f"{query.site} cannot load the job's code. Its log of the job says why.")
    match answers:
        case [Planned(plans)]:
            return plans
        case [Died(reason)]:
            error.cause = reason
    raise error


def _main(daemon: DaemonPipe) -> None:
    from ..job.load import load_for_engine
    from ..job.orders import job_of
    from ..job.resuming import check_changes
    from .export import Export, export_apart

    query: JobQuery = daemon.read(JobQuery)
    order = query.order
    code = Path.cwd() / "code"
    try:
        allowed = query.approved or not query.executor.confines
        spec = load_for_engine(code, order.overrides_in_force, order.sites, allow_own_classes=allowed)
        check_changes(spec, order.changes)
        job = job_of(spec, order.job, order.sites, attempt=order.attempt)
        if query.export is not None:
            result, folder = query.export
            export = Export(
                code=str(code),
                overrides=order.overrides_in_force,
                sites=order.sites,
                site=query.site,
                folder=folder,
                result=result,
            )
            export_apart(export, query.executor)
    except (Error, OSError) as error:
        log.error("%s", describe(error))
        daemon.tell(Died(describe(error)))
    else:
        daemon.tell(Planned(job.plans))


if __name__ == "__main__":
    gc.freeze()  # the collector then skips the imported modules, which would be most of the work of exiting
    _main(DaemonPipe(int(sys.argv.pop())))
