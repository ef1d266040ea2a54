"""What a site's daemon needs of a job's code when no job process may be there to ask. As a module, this does it.

A daemon loads no job code, so each errand is a short process of its own.
"""

import asyncio
import sys
from pathlib import Path

from msgspec import Struct

from ..errors import Error, describe
from ..logs import log
from ..logs.job_log import open_log
from ..protocol.messages import LogLine, Planned
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..storage.receipts import model_path
from .child import spawn
from .daemon_pipe import DaemonPipe
from .launch import read_output
from .pipe import frame, read_message

PATIENCE = 300  # seconds; loading a job may import PyTorch on a busy machine


class Errand(Struct, frozen=True):
    """Load the job, and tell the plans of its workflows."""

    order: Order
    site: str
    export: tuple[str, str] | None = None
    """`last` or `best`, and a folder whose model of that name is also to be written in NVFlare's formats."""


async def run_errand(errand: Errand, directory: Path) -> tuple[Plan, ...]:
    """`directory` is the site's folder of the job. Whatever goes wrong is told in the log there, and only there."""
    try:
        async with asyncio.timeout(PATIENCE), spawn("ccwf.process.errands", directory / "code", {}) as child:
            with open_log(directory, errand.site, errand.order.job) as job_log:
                output = asyncio.create_task(read_output(child, job_log))
                try:
                    child.writer.write(frame(errand))
                    while isinstance(message := await read_message(child.reader, Planned | LogLine), LogLine):
                        job_log.write(message.level, message.event, message.fields)
                finally:
                    output.cancel()
                    await child.stop()
    except (EOFError, OSError):
        raise Error(f"{errand.site} cannot load the job's code. Its log of the job says why.") from None
    plans: tuple[Plan, ...] = message.plans
    return plans


def _main(daemon: DaemonPipe) -> None:
    from ..job.load import load_job
    from ..job.orders import job_of

    errand: Errand = daemon.read(Errand)
    order = errand.order
    sys.path.insert(0, str(Path.cwd()))
    try:
        job = job_of(load_job(Path.cwd(), order.overrides, order.sites, started=True), order.job, order.sites)
        if errand.export is not None and job.executor is not None:
            from ..tensors.model_files import read_model

            which, folder = errand.export
            path = model_path(Path(folder), which)
            job.executor._export(errand.site, which, read_model(path), path.parent)
    except (Error, OSError) as error:
        log.error("%s", describe(error))
    else:
        daemon.tell(Planned(job.plans))


if __name__ == "__main__":
    _main(DaemonPipe(int(sys.argv.pop())))
