"""The federation of `ccwf.testing`, with what only the engine's own tests need: stories, resumes, rules and records."""

import asyncio
import copy
import sys
import tempfile
import types
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from msgspec import structs

import ccwf
from ccwf.codec import encode
from ccwf.execution.disclosure import Disclosure
from ccwf.execution.loaded_job import LoadedJob
from ccwf.executors import FunctionExecutor
from ccwf.gate.record import SENT, SentRecord, read_entries
from ccwf.job.resuming import next_attempt
from ccwf.protocol.plan import Workflow
from ccwf.protocol.policy import ALLOW_ALL
from ccwf.server.reopening import needs_plans, resume_ledger
from ccwf.supervision.stopping import note_stop
from ccwf.tensors.model_files import read_model
from ccwf.testing import clock
from ccwf.testing.federation import MemoryFederation
from ccwf.testing.running import document_of, scratch_folder
from tests.support.network import JOB, Network, keys_cached

SITES = ("a", "b", "c")
MODULE = "code_under_test"
SCRATCH = scratch_folder()


def zeros(ctx):
    return {"w": np.zeros(3, np.float32)}


def add_rank(weights, ctx):
    """The k-th site adds k to every weight, and has k examples."""
    rank = ctx.sites.index(ctx.site) + 1
    return ccwf.Result(weights={name: value + rank for name, value in weights.items()}, examples=rank)


def changed(workflow, changes):
    controller = copy.copy(workflow.controller)
    for key, value in changes.items():
        name, _, argument = key.rpartition(".")
        if name == workflow.name:
            setattr(controller, argument, value)
    return workflow._replace(controller=controller)


class Outcome(types.SimpleNamespace):
    """The keys of result.json, the network's `trace`, each site's `sent`, and `files`: weights by site and name."""

    @property
    def rounds(self):
        return self.workflows[0]["rounds"]

    def model(self, which="last"):
        assert self.error is None, self.error
        return self.files[self.models[which]["sites"][0]][which]


class Federation(MemoryFederation):
    def __init__(
        self,
        job,
        directory,
        seed=0,
        load_seconds=None,
        task_seconds=None,
        disk_seconds=None,
        disclosure=None,
        records=False,
        rules_at=None,
        wait_for_sites=0,
        **rules,
    ):
        disclosure = disclosure or Disclosure(share_logs=True)
        super().__init__(job, directory, Network(seed), disclosure, rules=structs.replace(ALLOW_ALL, **rules))
        self.load_seconds, self.task_seconds = load_seconds or {}, task_seconds or {}
        self.disk_seconds = disk_seconds or {}
        self.changes = {}
        self.on_save = lambda ledger: None
        self._wait_for_sites = wait_for_sites
        self._rules_at = rules_at or {}  # by site, the rules in which it differs
        self._keeps_records = records

    async def after_messages(self, count):
        """Until so many have arrived since the beginning, or the job is over."""
        self.network.on_step = lambda: len(self.network.trace) < count or self.changed.set()
        await self.until(lambda: self.over or len(self.network.trace) >= count)
        self.network.on_step = lambda: None

    async def committed(self, round, workflow=0):
        def reached(ledger):
            return (ledger.workflow, ledger.checkpoint.round if ledger.checkpoint else -1) >= (workflow, round)

        await self.until(lambda: reached(self.ledger))

    def kill_process(self, site):
        if (machine := self.machines.get(site)) and machine.killer:
            machine.killer.set()

    def stop_job(self):
        """If the server is down, the request is taken to have come just before that."""
        if (server := self.machines.get("server")) and server.end:
            server.end.stop("admin")
        else:
            self.events += note_stop(ledger := self.ledger, "admin")
            self.stored = encode(ledger)

    def resume(self, changes=None):
        """`changes` are such as {"swarm.num_rounds": 5}. If the server refuses, this raises and changes nothing."""
        ledger, before = self.ledger, self.order()
        order = next_attempt(before, changes or {}, completed=ledger.completed)
        job = replace(
            self.job, workflows=tuple(changed(each, order.changes) for each in self.job.workflows), _checked=[]
        )
        plans = job.plans if needs_plans(ledger, before, order) else ()
        self.events[-1:] = resume_ledger(ledger, before, order, plans, by="admin", now=0)
        self.job, self.changes = replace(job, reopenings=order.reopenings), order.changes
        self.stored, self.attempt = encode(ledger), order.attempt
        self.crash("server")
        self.start("server")

    def outcome(self):
        files = {s: {p.stem: read_model(p) for p in (self.directory / s).glob("models/[!.]*")} for s in self.job.sites}
        sent = {s: list(read_entries(r.folder, JOB)) for s in self.job.sites if (r := self.record_at(s))}
        return Outcome(**document_of(self), files=files, trace=self.network.trace, sent=sent)

    def job_at(self, site):
        return replace(super().job_at(site), id=JOB if self._keeps_records else self.job.id)

    def rules_at(self, site):
        return structs.replace(self.rules, **self._rules_at.get(site, {}))

    def record_at(self, site):
        keeps = self._keeps_records and site != "server"
        return SentRecord(self.directory / site / SENT, durable=False) if keeps else None

    def seconds_of_call(self, call, is_loading):
        seconds = (self.load_seconds if is_loading else self.task_seconds).get(call.site)
        return seconds or super().seconds_of_call(call, is_loading)

    def seconds_of_disk(self, site):
        return self.disk_seconds.get(site) or super().seconds_of_disk(site)

    def order(self):
        return structs.replace(
            super().order(), wait_for_sites=self._wait_for_sites, changes=self.changes, reopenings=self.job.reopenings
        )

    def store(self, events, ledger):
        super().store(events, ledger)
        if ledger is not None:
            try:
                self.on_save(ledger)
            except (AssertionError, ccwf.Error) as error:  # for the test to see now, and not the server
                self.give_up(error)


def run_job(
    *controllers,
    sites=SITES,
    model=zeros,
    train=add_rank,
    evaluate=None,
    job_seed=0,
    params=(),
    local=(),
    story=None,
    secure=False,
    **options,
):
    """`story` is an async function that is given the `Federation` while the job runs."""
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.model, module.train, module.evaluate = model, train, evaluate
    for controller in controllers:
        controller._secure = secure
    uses = [controller.task_name_prefix for controller in controllers]
    job = LoadedJob(
        folder=Path(__file__).parents[1],
        sites=tuple(sites),
        seed=job_seed,
        model=f"{MODULE}:model",
        executor=FunctionExecutor(module=MODULE),
        params=dict(params),
        local=tuple(local),
        workflows=tuple(
            Workflow(f"{use}{i}" if use in uses[:i] else use, use, controllers[i]) for i, use in enumerate(uses)
        ),
    )

    async def run(directory):
        federation = Federation(job, directory, **options)
        federation.start(*sites, "server")
        try:
            async with asyncio.timeout(100_000):
                if story:
                    await story(federation)
                await federation.until(lambda: federation.over)
        finally:
            await federation.stop()
        outcomes.append(federation.outcome())  # asyncio would take the repr of a result, arrays and all

    outcomes = []
    with tempfile.TemporaryDirectory(dir=SCRATCH) as directory, patch("os.fsync", lambda file: None), keys_cached():
        clock.run(run(Path(directory)))
    return outcomes[0]
