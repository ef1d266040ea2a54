"""Noticing a workflow that can never go on, without spending the heartbeats of a whole `progress_timeout` on it."""

import asyncio
from collections.abc import Sequence

from ..errors import Error, listing
from ..protocol.messages import FINISHED, Activity, FromJobProcess
from ..protocol.plan import Plan
from ..trust.credentials import SERVER
from .clock import FakeClockLoop

_LEAD_AND_FOLLOW = (
    ". The topics with 'ccwf' are those of TrainingClient: every site must await `begin`, and then in each round one "
    "must await `lead`, and all others `follow` with the same round and that leader"
)


class DeadlockWatch:
    """What each job process last said that it was doing, and whether any has spoken lately."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        # Longer than any wait after which the server goes on by itself, as it does without a lost site.
        waits = [(plan.report_interval, plan.configure_timeout, plan.start_timeout, plan.end_timeout) for plan in plans]
        self._quiet_seconds = 2 * max(map(max, waits))
        self._activities: dict[str, Activity] = {}
        self._has_news = False

    def note(self, site: str, message: FromJobProcess) -> None:
        self._has_news = True
        if isinstance(message, Activity):
            self._activities[site] = message

    async def wait_for_deadlock(self) -> Error:
        """Return its description, once all job processes have been quiet for long and none waits for a time."""
        loop = asyncio.get_running_loop()
        assert isinstance(loop, FakeClockLoop)
        while True:
            self._has_news = False
            await asyncio.sleep(self._quiet_seconds)
            if not self._has_news and not loop.has_watched_timer():
                return Error(f"the workflow is deadlocked: {self._in_words()}")

    def _in_words(self) -> str:
        view = max((activity.view for activity in self._activities.values()), default=0)
        actions = {site: last.action for site, last in sorted(self._activities.items()) if last.view == view}
        waiting = [f"{site} ({action})" for site, action in actions.items() if action != FINISHED]
        finished = [site for site, action in actions.items() if action == FINISHED and site != SERVER]
        returned = f"; `run` has returned at {listing(finished)}" if finished else ""
        advice = _LEAD_AND_FOLLOW if any("('ccwf', " in action for action in waiting) else ""
        return f"nothing can end the wait of {listing(waiting, 50) or 'the server'}{returned}{advice}"
