"""A site daemon's query about a job that may not be running, and the entry point of the process that answers it.

A daemon never loads a job's code. So each query gets a short-lived process which, like an executor's, has no keys.
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..errors import Error, describe
from ..logs import log
from ..logs.job_log import open_log
from ..protocol.messages import LogLine, Planned
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..storage.receipts import model_path
from .attend import attend, output_to
from .child import spawn
from .daemon_pipe import DaemonPipe
from .pipe import open_pipe

PATIENCE = 300  # seconds; loading a job may import PyTorch on a busy machine


class JobQuery(Struct, frozen=True):
    """A request to load a job, and to tell the plans of its workflows."""

    order: Order
    site: str
    export: tuple[str, str] | None = None
    """A result's name, and a folder in which that result is also to be written in the executor's own formats."""


async def query_job(query: JobQuery, directory: Path) -> tuple[Plan, ...]:
    """Answer `query` in a new process, and return the plans of the job's workflows.

    `directory` is the site's folder of the job. The cause of a failure goes only to the log there, since the text of
    the error that this raises may leave the site.
    """
    answers: list[Planned] = []

    def on_message(message: Planned | LogLine) -> bool:
        if isinstance(message, LogLine):
            job_log.write(message.level, message.event, message.fields)
        else:
            answers.append(message)
        return bool(answers)

    with suppress(OSError), open_log(directory, query.site, query.order.job) as job_log:
        async with (
            asyncio.timeout(PATIENCE),
            spawn("ccwf.process.job_query", directory / "code", {}) as child,
            open_pipe(child) as pipe,
        ):
            pipe.send(query)
            await attend(child, pipe.listen(Planned | LogLine, on_message), output_to(job_log))
    if not answers:
        raise Error(f"{query.site} cannot load the job's code. Its log of the job says why.")
    return answers[0].plans


def _main(daemon: DaemonPipe) -> None:
    from ..job.load import load_job
    from ..job.orders import job_of

    query: JobQuery = daemon.read(JobQuery)
    order = query.order
    sys.path.insert(0, str(Path.cwd()))
    try:
        job = job_of(load_job(Path.cwd(), order.overrides, order.sites, started=True), order.job, order.sites)
        if query.export is not None and job.executor is not None:
            from ..tensors.model_files import read_model

            result, folder = query.export
            path = model_path(Path(folder), result)
            job.executor._export(query.site, result, read_model(path), path.parent)
    except (Error, OSError) as error:
        log.error("%s", describe(error))
    else:
        daemon.tell(Planned(job.plans))


if __name__ == "__main__":
    _main(DaemonPipe(int(sys.argv.pop())))
