"""The real coordinator, agents, workers and controllers in one process, on a fake clock."""

import asyncio
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import ccwf
from ccwf.executors import FunctionExecutor
from ccwf.report.record import Recorder
from ccwf.trust.credentials import make_credential
from ccwf.trust.encoding import decode, encode
from ccwf.workflow import protocol
from ccwf.workflow.agent import Agent
from ccwf.workflow.coordinator import Coordinator
from ccwf.workflow.events import JobStarted
from ccwf.workflow.plan import Workflow
from ccwf.workflow.server_worker import ServerWorker
from ccwf.workflow.site_worker import SiteWorker
from ccwf.workflow.tasks import Job, Tasks
from ccwf.workflow.worker import Place
from tests.support import clock
from tests.support.network import JOB, MemoryLanes, Network, identity

SITES = ("a", "b", "c")
MODULE = "code_under_test"


def zeros(ctx):
    return {"w": np.zeros(3, np.float32)}


def add_rank(weights, ctx):
    """The k-th site adds k to every weight, and has k examples."""
    rank = ctx.sites.index(ctx.site) + 1
    return ccwf.Result(weights={name: value + rank for name, value in weights.items()}, examples=rank)


class Outcome(types.SimpleNamespace):
    """The keys of result.json, and `files`: site, then model name, then weights."""

    @property
    def rounds(self):
        return self.workflows[0]["rounds"]

    def model(self, which="last"):
        assert self.error is None
        return self.files[self.models[which]["sites"][0]][which]


def run_job(*controllers, sites=SITES, model=zeros, train=add_rank, evaluate=None, job_seed=0, **options):
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.model, module.train, module.evaluate = model, train, evaluate
    names = [controller.task_name_prefix for controller in controllers]
    flows = [
        Workflow(f"{name}{i}" if name in names[:i] else name, name, controllers[i]) for i, name in enumerate(names)
    ]
    job = Job(
        folder=Path(__file__).parents[1],
        sites=tuple(sites),
        seed=job_seed,
        model=f"{MODULE}:model",
        executor=FunctionExecutor(module=MODULE),
        params={},
        workflows=tuple(flows),
    )
    with tempfile.TemporaryDirectory() as directory:
        document = clock.run(_run(job, Path(directory), **options))
        files = {site: {p.stem: load_file(p) for p in Path(directory, site).glob("models/*")} for site in sites}
    return Outcome(**document, files=files)


async def _run(job, directory, seed=0, load_seconds=None, task_seconds=None, unsealed=True, weights_to_server=True):
    network, recorder, agents = Network(seed), Recorder(), {}
    recorder.add(JobStarted(JOB, "test", job.sites, "", {}, job.seed))

    def to_agent(site, message):
        if isinstance(message, protocol.Close):
            agents[site].stop()
            to_server(site, protocol.Closed())
        else:
            agents[site].from_server(decode(encode(message), protocol.Down))

    def to_server(site, message):
        network.later((site, "up"), coordinator.receive, site, decode(encode(message), protocol.Up))

    def start(site):
        async def call(function):
            seconds = load_seconds if tasks.offered is None else task_seconds
            await asyncio.sleep((seconds or {}).get(site) or network.random.uniform(0, 0.05))
            return function()

        async def offload(function, *args):
            return function(*args)

        inbox, credential = asyncio.Queue(), make_credential(identity(site), JOB, site)
        agent = agents[site] = Agent(site, lambda message: to_server(site, message), inbox.put_nowait)
        tasks = Tasks(job=job, site=site, data=None, workdir=directory, call=call, on_logged=agent.from_worker)
        place = Place(directory / site / "models", unsealed, weights_to_server, offload)
        kind = ServerWorker if site == "server" else SiteWorker
        to_server(site, protocol.Joined(credential.card))
        return kind(credential, MemoryLanes(network, site), tasks, place, agent.from_worker).run(inbox.get)

    coordinator = Coordinator(job.sites, lambda s, m: network.later((s, "down"), to_agent, s, m), recorder.add)
    async with asyncio.TaskGroup() as group:
        workers = [group.create_task(start(site)) for site in (*job.sites, "server")]
        await coordinator.run()
        for worker in workers:
            worker.cancel()
    return recorder.document()
