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
from .processes import ProcessLoop
from .story import Fault, Story, draw_faults

STORY = "story"
LONGEST = 2 * 3600  # seconds on the fake clock


class Run(NamedTuple):
    """What a seed that has passed was made of."""

    job: Job
    faults: list[Fault]
    resumes: int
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
    if not job.min_clients and job.kind != "unrepeatable":
        job.fault_free()  # now, since it has a loop of its own
    runs = []

    async def run(directory):
        def say(speaker, text):
            log(speaker, f"{asyncio.get_running_loop().time():8.3f} {speaker:6} {text}")

        keeps_records = seed % 5 == 0 or any(fault.kind == "full_disk" for fault in planned)
        deployment = Deployment(job, directory, seed, keeps_records=keeps_records, on_log=say)
        story = Story(deployment, job, planned, rng, lambda text: say(STORY, text))
        async with deployment.running():
            asyncio.get_running_loop().call_later(LONGEST, deployment.fail, AssertionError("the story has no end"))
            await deployment.unless_broken(story.tell())
        runs.append(Run(job, story.struck, story.resumes, deployment.network.trace))

    gc.disable()  # a model is released when it is collected, which must not depend on what ran before
    try:
        with (
            tempfile.TemporaryDirectory(dir=SCRATCH) as directory,
            watching_releases() if job.secure else nullcontext() as released,
            asyncio.Runner(loop_factory=ProcessLoop) as runner,
        ):
            runner.run(run(Path(directory)))
    except ExceptionGroup as group:
        raise first_of(group) from None
    finally:
        gc.enable()
    if job.secure:
        released.check_nothing_was_given_twice()
    return runs[0]
