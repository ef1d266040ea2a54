"""The check that no job stays open without progress or a stated reason. It sees only what an admin is told."""

import asyncio

from ccwf.protocol.events import Status

from .job import INTERVAL, PROGRESS_TIMEOUT

LOOK_EVERY = 10  # seconds
TO_SAY_WHY = 30  # seconds after which the status of a job that stands still must name what it waits for
TO_RECOVER = INTERVAL  # seconds after the last fault's end, by which a job must have moved or ended
PATIENCE = 5 * PROGRESS_TIMEOUT  # seconds for which it may stand still in a fault, unless it waits for sites


class Liveness:
    def __init__(self, deployment, wait_for_sites):
        """`wait_for_sites` gives the limit that is in force."""
        self._deployment = deployment
        self._wait_for_sites = wait_for_sites
        self._loop = asyncio.get_running_loop()
        self._place = None
        self._faults = 0
        self._had_no_reason = False  # at the last look
        self._since = 0  # when the job last moved, or a fault began or ended

    def note_save(self, stored):
        ledger = stored.ledger
        place = (stored.order.attempt, ledger.workflow, ledger.checkpoint and ledger.checkpoint.round)
        if place != self._place:
            self._place = place
            self._since = self._loop.time()

    def note_fault(self, *, begins):
        self._faults += 1 if begins else -1
        self._since = self._loop.time()

    async def watch(self):
        while True:
            await asyncio.sleep(LOOK_EVERY)
            seconds = self._loop.time() - self._since
            if seconds > TO_SAY_WHY and (info := self._deployment.info()) and not info.status.finished:
                self._check(info, seconds)
            else:
                self._had_no_reason = False

    def _check(self, info, seconds):
        reasons = info.waiting_for or info.delayed_by
        state = f"it is {info.status} and has stood still for {seconds:.0f} s"
        # One look may fall between the end of a wait and the next commit, when the job works and so has no reason.
        assert reasons or not self._had_no_reason, f"the job's status gives no reason: {state}"
        self._had_no_reason = not reasons
        assert self._faults or seconds < TO_RECOVER, f"the job does not go on after its faults: {state}, {reasons}"
        limit = PATIENCE + self._wait_for_sites() * (info.status == Status.SUBMITTED)
        assert seconds < limit, f"the job's wait has no end: {state}, {reasons}"
