"""One seed, from its draw to its verdict."""

import asyncio
import gc
import random
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from ccwf.errors import first_of
from tests.support.federation import SCRATCH
from tests.support.secure_watch import watching_releases

from .deployment import Deployment
from .job import Job
from .private_watch import watching_private_releases
from .processes import Process, ProcessLoop
from .story import Fault, Story, draw_faults

STORY = "story"
LONGEST = 2 * 3600  # seconds on the fake clock


class Run(NamedTuple):
    """What a seed that has passed was made of."""

    job: Job
    faults: list[Fault]
    resumes: int
    has_completed: bool
    """False only for a secure or private job that had to stop for good."""
    trace: list
    """The time and link of each message."""


def simulate(seed, only=None, log=lambda speaker, line: None, planned=None):
    """Raises an AssertionError if a promise is broken. `only` limits the kinds of fault, and `planned` names them.

    `log` is given each line of the story and of the daemons' logs, with its speaker: STORY or a machine.
    """
    rng = random.Random(seed)
    job = Job.draw(seed, rng)
    planned = planned or draw_faults(job, rng, only)
    log(STORY, str(job))
    if not job.min_clients and job.is_repeatable:
        job.fault_free()  # now, since it has a loop of its own
    keeps_records = rng.random() < (0.5 if any(fault.kind == "full_disk" for fault in planned) else 0.1)

    async def tell(deployment):
        story = Story(deployment, job, planned, rng, lambda text: say(STORY, text), released)
        await story.tell()
        has_completed = deployment.stored.ledger.outcome.failure is None
        return Run(job, story.struck, story.resumes, has_completed, deployment.network.trace)

    def say(speaker, text):
        log(speaker, f"{asyncio.get_running_loop().time():8.3f} {speaker:6} {text}")

    if job.private:
        watch = watching_private_releases()
    else:
        watch = watching_releases(lambda: Process.current().job.reopenings) if job.secure else nullcontext()
    with watch as released:
        run = with_deployment(tell, job, seed, keeps_records=keeps_records, on_log=say)
    if job.secure and not job.private:
        released.check_nothing_was_given_twice(has_trained=run.has_completed)
    return run


def with_deployment(tell, job, seed=0, *, keeps_records=True, on_log=lambda speaker, line: None):
    """Return what the coroutine function `tell` does, which is given a running `Deployment` for the job."""

    async def run(directory):
        deployment = Deployment(job, directory, seed, keeps_records=keeps_records, on_log=on_log)
        async with deployment.running():
            asyncio.get_running_loop().call_later(LONGEST, deployment.fail, AssertionError("the story has no end"))
            return await deployment.unless_broken(tell(deployment))

    gc.disable()  # a model is released when it is collected, which must not depend on what ran before
    try:
        with (
            tempfile.TemporaryDirectory(dir=SCRATCH) as directory,
            asyncio.Runner(loop_factory=ProcessLoop) as runner,
        ):
            return runner.run(run(Path(directory)))
    except ExceptionGroup as group:
        raise first_of(group) from None
    finally:
        gc.enable()
