"""One site's job process in this process: the real tasks, state files and executor, with the test as its workflow."""

import asyncio
import os

import numpy as np

import ccwf
from ccwf.controllers import CrossSiteEval, Swarm
from ccwf.execution.disclosure import Disclosure
from ccwf.execution.loaded_job import LoadedJob
from ccwf.execution.user_code import UserCode
from ccwf.gate.task_gate import TaskGate
from ccwf.protocol.plan import Workflow
from ccwf.protocol.policy import SiteRules
from ccwf.runtime.task_runner import TaskRunner
from ccwf.runtime.task_state import TaskPosition
from ccwf.tensors.packed import pack


class JobProcess:
    """`site` is the fixture. Every round is committed, unless `go_back_to` or `restart` says otherwise."""

    def __init__(
        self,
        site,
        code,
        *,
        stateless=False,
        min_clients=0,
        on_error="fail",
        from_first_release=False,
        later_params=None,
        **arguments,
    ):
        self._site = site
        self._later_params = later_params or {}
        self._make_executor = lambda: site.make(code, **arguments)
        self._stateless = stateless
        self._from_first_release = from_first_release
        self._swarm = Swarm(num_rounds=9, min_clients=min_clients, on_error=on_error)
        self.events = []
        self.workflow = 0
        self._attempt = 0
        self._view = 1
        self._line = {}
        self._start()

    @property
    def warnings(self):
        return list(dict.fromkeys(event.message for event in self.events if isinstance(event, ccwf.Warned)))

    @property
    def logged(self):
        return [(event.name, event.round, event.value) for event in self.events if isinstance(event, ccwf.Logged)]

    def train(self, round, **values):
        """The update for a model of these numbers, as numbers too."""
        model = _model(values)
        update = asyncio.run(self._tasks.train(model, self._moment(round))).model or model
        return {name: array.item() for name, array in update.views().items()}

    def evaluate(self, round, **values):
        return asyncio.run(self._tasks.evaluate(_model(values), self._moment(round))).metrics

    def next_workflow(self, committed):
        self.go_back_to(committed)
        self.workflow = 1

    def own_model(self):
        return {
            name: array.item() for name, array in asyncio.run(self._tasks.own_model(self._moment(0))).views().items()
        }

    def finish(self):
        assert asyncio.run(self._tasks.finish(self._moment(8)))

    def go_back_to(self, committed):
        """A new view, as after another site's restart. `committed` is the last round that counts."""
        self._line = self._line | {self._view: committed}
        self._view += 1

    def restart(self, committed, resumed=False):
        self._site.executor._script.host.dismiss()
        self._site.executor.close()
        self._attempt += resumed
        self.go_back_to(committed)
        self._start()

    def _moment(self, round):
        return TaskPosition(self.workflow, self._view, self._line, round)

    def _start(self):
        os.chdir(self._site.folder)
        job = LoadedJob(
            folder=self._site.folder,
            sites=("bern", "basel"),
            seed=0,
            model=None,
            executor=self._make_executor(),
            params=self._site.ctx.params,
            workflows=(
                Workflow("swarm", "swarm", self._swarm),
                Workflow("cross", "cross", CrossSiteEval(), self._later_params),
            ),
            stateless=self._stateless,
            attempt=self._attempt,
            from_first_release=self._from_first_release,
        )
        directory = self._site.folder.parent / "site"
        code = UserCode(job, lambda site: (None, directory), self.events.append, Disclosure())

        async def call(function, *arguments):
            return function(*arguments)

        gate = TaskGate("bern", SiteRules(), job.plans, self.events.append)
        self._tasks = TaskRunner(
            job, "bern", directory, lambda task: call(code.run, task), call, lambda message: None, gate=gate
        )
        asyncio.run(self._tasks.load())


def _model(values):
    return pack({name: np.full(1, value, np.float64) for name, value in (values or {"w": 0}).items()})
