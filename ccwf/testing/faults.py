"""The faults that a test can ask for, and the federation that brings them about."""

import asyncio
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral, Real
from typing import Any

from ..errors import ConfigError, Error, listing, suggest
from ..execution.calls import Call, Task
from ..execution.loaded_job import LoadedJob
from ..protocol.messages import Commit, FromJobProcess
from ..protocol.plan import Plan
from ..trust.credentials import SERVER
from .clock import WATCHED
from .deadlock import DeadlockWatch
from .federation import MemoryFederation

DOWN_SECONDS = 1.0  # that a restart takes
JOIN_SECONDS = 30.0  # for which a commit is held back, so that a site that is back has been configured before it
MAX_DELAY = 86_400  # seconds. The sites' heartbeats go on meanwhile, and take real time


@dataclass(frozen=True)
class Lose:
    """The site goes silent just before `round` is committed. With `back`, it takes part again from that round on."""

    site: str
    round: int
    _: KW_ONLY
    back: int | None = None
    workflow: str | None = None


@dataclass(frozen=True)
class Restart:
    """The site, or "server", crashes just before `round` is committed, and starts again with only its files."""

    site: str
    round: int
    _: KW_ONLY
    workflow: str | None = None


@dataclass(frozen=True)
class Delay:
    """The site's first `train`, `evaluate` or `call` in `round` takes so many `seconds` on the fake clock."""

    site: str
    round: int
    seconds: float
    _: KW_ONLY
    workflow: str | None = None


AnyFault = Lose | Restart | Delay


class FaultyFederation(MemoryFederation):
    """A federation with the faults of `expect`.

    A machine crashes when a job process reports the round's commit, and that report is dropped. So the round has run
    to its end once, and all that it has changed must be rolled back. That does not depend on the order of messages.
    """

    interrupted = False
    """Another thread sets this to end `run` before the job's next task."""

    def expect(self, faults: Sequence[AnyFault]) -> None:
        """Raises a ConfigError for faults that cannot happen in this job."""
        if not isinstance(faults, Sequence) or not all(isinstance(fault, AnyFault) for fault in faults):
            raise ConfigError(f"faults must be a list of Lose, Restart and Delay, not {faults!r:.80}.")
        if mistakes := [f"{fault}: {text}" for fault in faults for text in self._mistakes_in(fault)]:
            raise ConfigError(*mistakes)
        self.pending = list(faults)
        """The faults that have not happened yet."""
        self.away: list[Lose] = []
        """Those whose sites have yet to come back."""
        self._watch = DeadlockWatch(self.job.plans)

    async def run(self) -> None:
        """Run the job to its end. Raises an Error if it is deadlocked."""

        async def watch() -> None:
            self.give_up(await self._watch.wait_for_deadlock())

        watching = asyncio.create_task(watch())
        self.start(*self.job.sites, SERVER)
        try:
            await self.until(lambda: self.over)
        finally:
            watching.cancel()
            await self.stop()

    def process_context(self) -> Context:
        context = super().process_context()
        context.run(WATCHED.set, True)
        return context

    def job_at(self, site: str) -> LoadedJob:
        """Each job process gets controllers of its own, so that nothing passes between sites through `settings`."""
        job = super().job_at(site)
        workflows = tuple(each._replace(controller=copy.deepcopy(each.controller)) for each in job.workflows)
        return replace(job, workflows=workflows, executor=copy.copy(job.executor))

    def seconds_of_call(self, call: Call, is_loading: bool) -> float:
        if self.interrupted:
            self.give_up(Error("the run was interrupted"))
        if call.task in (Task.TRAIN, Task.EVALUATE, Task.CALL):
            for fault in self._due(call.workflow, call.round):
                if isinstance(fault, Delay) and fault.site == call.site:
                    self.pending.remove(fault)
                    return fault.seconds
        return super().seconds_of_call(call, is_loading)

    def pass_on(self, site: str, message: FromJobProcess, tell: Callable[[FromJobProcess], None]) -> None:
        self._watch.note(site, message)
        if not isinstance(message, Commit) or not (self.pending or self.away):
            tell(message)
            return
        loop = asyncio.get_running_loop()
        ledger = self.ledger
        if message.view != ledger.view:  # so the server will ignore it
            tell(message)
        elif crashes := [fault for fault in self._due(ledger.workflow, message.round) if not isinstance(fault, Delay)]:
            for fault in crashes:
                self.pending.remove(fault)
            loop.call_soon(self._bring_about, crashes)
        elif back := self._due_back(ledger.workflow, message.round + 1):
            self.away = [fault for fault in self.away if fault not in back]
            loop.call_soon(self.start, *(fault.site for fault in back))
            loop.call_later(JOIN_SECONDS, tell, message)
        else:
            tell(message)

    def _bring_about(self, crashes: Sequence[Lose | Restart]) -> None:
        for fault in crashes:
            if fault.site not in self.machines:
                self.give_up(Error(f"{fault} cannot happen, since {fault.site} is down already"))
            self.crash(fault.site)
            if isinstance(fault, Restart):
                asyncio.get_running_loop().call_later(DOWN_SECONDS, self.start, fault.site)
            elif fault.back is not None:
                self.away.append(fault)

    def _due(self, workflow: int, round: int) -> list[AnyFault]:
        plan = self.job.plans[workflow]
        return [fault for fault in self.pending if fault.round == round and self._plan_of(fault) is plan]

    def _due_back(self, workflow: int, round: int) -> list[Lose]:
        plan = self.job.plans[workflow]
        return [fault for fault in self.away if fault.back == round and self._plan_of(fault) is plan]

    def _plan_of(self, fault: AnyFault) -> Plan | None:
        return next((plan for plan in self.job.plans if fault.workflow in (None, plan.name)), None)

    def _mistakes_in(self, fault: AnyFault) -> Iterator[str]:
        if (plan := self._plan_of(fault)) is None:
            yield f"the job's workflows are {listing([repr(plan.name) for plan in self.job.plans])}."
            return
        if fault.site == SERVER and not isinstance(fault, Restart):
            yield "the server can only be restarted."
        elif fault.site not in (*plan.participants, SERVER):
            hint = suggest(str(fault.site), plan.participants)
            yield f"the sites of {plan.name} are {listing(plan.participants)}.{hint}"
        rounds = range(plan.start_round, plan.start_round + plan.num_rounds)
        if not _is_among(fault.round, rounds):
            yield f"the rounds of {plan.name} are {rounds[0]} to {rounds[-1]}."
        elif isinstance(fault, Lose) and not (
            fault.back is None or _is_among(fault.back, range(fault.round + 1, rounds.stop))
        ):
            yield f"back must be a later round, and the last of {plan.name} is {rounds[-1]}."
        seconds: Any = fault.seconds if isinstance(fault, Delay) else 0
        if not (isinstance(seconds, Real) and math.isfinite(seconds) and 0 <= float(seconds) <= MAX_DELAY):
            yield f"seconds must be a number from 0 to {MAX_DELAY:,}."


def _is_among(round: object, rounds: range) -> bool:
    return isinstance(round, Integral) and int(round) in rounds
