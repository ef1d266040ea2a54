"""One seed's course: when each fault strikes, and what the admin does when the job has ended."""

import asyncio
from typing import NamedTuple

from ccwf.protocol.events import Status
from ccwf.trust.credentials import SERVER

from . import checks
from .faults import LASTING, SHORT, Faults
from .job import DAY, EVALUATION, INTERVAL, PROGRESS_TIMEOUT
from .liveness import Liveness
from .training import MAX_ROUNDS

_ROUNDS = [f"training round {round}" for round in range(MAX_ROUNDS)]
STAGES = (
    "queued",
    "training config",
    *_ROUNDS,
    "training end",
    "evaluation config",
    "evaluation round 0",
    "evaluation end",
    "stopping",
)
WAITING = "waiting for sites"  # a stage that only a fault leads to
_KINDS = SHORT | LASTING


class Fault(NamedTuple):
    kind: str
    stage: str
    at_commit: bool = False
    """Whether it strikes while the round's commit is on its way to the server."""


def draw_faults(job, rng, only=None):
    """Each fault is for a stage, so that the quick steps of a job get their share."""
    names = only or list(_KINDS)
    kinds = rng.choices(names, [_KINDS[name] for name in names], k=rng.randint(1, 6))
    reached = [stage for stage in STAGES if stage not in _ROUNDS[job.rounds :]]
    stages = rng.choices(reached, [2 if stage in _ROUNDS else 1 for stage in reached], k=len(kinds))
    stages.sort(key=STAGES.index)
    return [
        Fault(kind, stage, "round" in stage and rng.random() < 0.3) for kind, stage in zip(kinds, stages, strict=True)
    ]


class Story:
    def __init__(self, deployment, job, planned, rng, say, released):
        """`released` is the watch on what a private job's sites release."""
        self.struck = []
        """The faults so far, each with the stage that it met."""
        self.resumes = 0
        self._deployment = deployment
        self._planned = planned
        self._rng = rng
        self._say = say
        self._released = released
        self._faults = Faults(deployment, job, rng)
        self._liveness = Liveness(deployment, lambda: self._faults.job.wait_for_sites)
        self._lasting = set()
        self._group = None
        self._was_always_strict = not job.min_clients
        self._has_resumed_without_state = False
        deployment.on_save = self._on_save

    async def tell(self):
        """Run the job to its last round. Raises an AssertionError if a promise is broken."""
        deployment = self._deployment
        if self._rng.random() < 0.3:
            deployment.network.lag = {(site, SERVER): self._rng.choice([0, 0.4]) for site in deployment.sites}
        async with asyncio.TaskGroup() as self._group:
            watch = self._group.create_task(self._liveness.watch())
            self._group.create_task(self._submit())
            if await self._strike_all():
                while await self._see_to_the_end():
                    pass
            watch.cancel()

    async def _submit(self):
        """A fault for the queue may have begun long before the job comes."""
        await asyncio.sleep(self._rng.choice([0, 1, 12]) if self._planned[0].stage == "queued" else 1)
        await self._deployment.submit()

    async def _strike_all(self):
        """Returns whether the job has more to do."""
        for fault in self._planned:
            await self._wait_for_moment(fault)
            if self._deployment.status.finished:
                if not await self._see_to_the_end():
                    return False
                await self._deployment.after_messages(self._rng.randrange(100))
            if fault.kind in ("stop_job", "abort_job"):
                await self._deployment.until(lambda: self._deployment.stored)
            if fault.kind in SHORT:
                await self._strike(fault.kind)
            elif fault.kind not in {task.get_name() for task in self._lasting}:
                self._lasting.add(task := self._group.create_task(self._strike(fault.kind), name=fault.kind))
                task.add_done_callback(self._lasting.discard)
                await asyncio.sleep(0)
        return True

    async def _wait_for_moment(self, fault):
        """That is in its stage, unless it strikes the recovery from the last fault, or the wait which that causes."""
        rng = self._rng
        chance = rng.random() if self.struck else 1
        if chance < 0.3:
            await self._deployment.after_messages(rng.randrange(30))
        elif chance < 0.6 and self._lasting:
            moment = asyncio.create_task(self._deployment.until(lambda: self._deployment.status.finished))
            await asyncio.wait([moment], timeout=rng.uniform(0, 2 * INTERVAL))
            moment.cancel()
        else:
            await self._deployment.until(lambda: STAGES.index(self._stage()) >= STAGES.index(fault.stage))
            if fault.at_commit:
                await self._deployment.after_commit_is_sent()
            else:
                await self._deployment.after_messages(rng.randrange(rng.choice([10, 10, 40, 120])))

    async def _strike(self, kind):
        stored = self._deployment.stored
        self.struck.append(Fault(kind, WAITING if stored and stored.ledger.is_waiting else self._stage()))
        self._say(f"{kind} begins, in the stage: {self.struck[-1].stage}. The weak site is {self._faults.weak}")
        self._liveness.note_fault(begins=True)
        try:
            await getattr(self._faults, kind)()
        finally:
            self._liveness.note_fault(begins=False)
            self._say(f"{kind} is over")

    def _stage(self):
        if (stored := self._deployment.stored) is None:
            return "queued"
        ledger = stored.ledger
        if ledger.outcome is not None or ledger.workflow > 1:
            return "stopping"
        if stored.record.started is None:
            return "queued"
        round = ledger.checkpoint.round + 1 if ledger.checkpoint else 0
        step = "config" if not ledger.begun else "end" if ledger.final else f"round {round}"
        return f"{('training', 'evaluation')[ledger.workflow]} {step}"

    def _on_save(self, stored):
        self._liveness.note_save(stored)
        checks.check_commit(self._deployment, stored.ledger, self._faults.lost_files)

    async def _see_to_the_end(self):
        """Wait for the job's end, mend all machines, check the job, and resume it if it is not done. True if so."""
        deployment = self._deployment
        await deployment.until(lambda: deployment.status.finished)
        for task in self._lasting:
            task.cancel()
        await asyncio.gather(*self._lasting, return_exceptions=True)
        while deployment.server is None:
            await asyncio.sleep(0)
        failure = deployment.stored.ledger.outcome.failure
        self._say(f"the job has ended: {failure or Status.COMPLETED}")
        goes_on = self._check_failure(failure) if failure else self._check_completion()
        if goes_on:
            await self._resume(failure)
        return goes_on

    def _check_failure(self, failure):
        faults = self._faults
        assert any(excuse.covers(failure) for excuse in faults.excuses), f"the job failed: {failure}"
        return not (faults.job.has_journal and self._has_resumed_without_state)  # its remedy is a new job

    def _check_completion(self):
        faults = self._faults
        job = faults.job
        result = self._deployment.result()
        models = checks.written_models(self._deployment, faults.lost_files)
        if job.private:
            checks.check_private_model(result, models, self._released)
        else:
            checks.check_history(job, self._deployment.events(), result, models)
        rounds = len(result["workflows"][0]["rounds"])
        was_stopped = any(event["kind"] == "stopped" for event in result["events"])
        assert rounds == job.num_rounds or (was_stopped and rounds < job.num_rounds), f"it has {rounds} rounds"
        assert rounds <= (faults.stop_due_by or rounds), "the training went on after stop_job"
        if rounds < job.rounds:
            return not job.private  # to which no resume adds rounds
        warned = any(warning["site"] == faults.weak for warning in result["warnings"])
        if self._was_always_strict and job.is_repeatable and not (faults.has_lost_state and warned):
            checks.check_same_bytes(job, result, models)
        return False

    async def _resume(self, failure):
        faults = self._faults
        changes = self._draw_changes(faults.job, failure)
        self._say(f"the admin resumes it with {changes}")
        self.resumes += 1
        faults.job = faults.job.changed(changes)
        faults.stop_due_by = None
        self._was_always_strict &= not faults.job.min_clients
        self._has_resumed_without_state = faults.has_lost_state
        if not (faults.job.has_journal and faults.has_lost_state):
            faults.excuses.clear()
        await self._deployment.resume(changes)

    def _draw_changes(self, job, failure):
        rng = self._rng
        changes = {}
        if job.num_rounds < job.rounds and (failure is None or rng.random() < 0.5):
            changes[f"{job.workflow}.num_rounds"] = job.rounds
        if rng.random() < 0.3:
            changes[f"{job.workflow}.progress_timeout"] = PROGRESS_TIMEOUT + rng.randrange(1, 10)
        if rng.random() < 0.3:
            changes["job.wait_for_sites"] = rng.choice([0, DAY])
        if rng.random() < 0.15 and not job.has_journal:
            changes |= {f"{workflow}.min_clients": 2 for workflow in (job.workflow, EVALUATION)}
        return changes
