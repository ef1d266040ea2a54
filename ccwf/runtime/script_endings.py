"""Letting a site's training scripts run to their ends once the job has no more tasks for them."""

import asyncio
from collections.abc import Callable

from ..protocol.events import Warned
from ..protocol.messages import View
from .activity import ActivityTracker
from .task_runner import TaskRunner
from .task_state import TaskPosition


async def finish_scripts(
    tasks: TaskRunner, view: View, tracker: ActivityTracker, emit: Callable[[Warned], None]
) -> None:
    """If `view` closes this site's last workflow, wait for the code that follows its scripts' loops."""
    plan, *later_plans = tasks.job.plans[view.workflow :]
    if not tasks.runs_scripts or any(tasks.site in later.members for later in later_plans):
        return
    position = TaskPosition(
        workflow=plan.index,
        view=view.number,
        line=view.line,
        round=plan.start_round + plan.num_rounds - 1,
        saved=view.states.get(tasks.site),
    )
    async with asyncio.TaskGroup() as group:
        reporting = group.create_task(_report_progress(tracker, interval=plan.progress_timeout / 4))
        with tracker.doing("code", "finishing its script"):
            finished = await tasks.finish(position)
        reporting.cancel()
    if not finished:
        message = "its script was stopped in a task that the job had left behind, before what follows its loop"
        emit(Warned(tasks.site, plan.name, None, message))


async def _report_progress(tracker: ActivityTracker, interval: float) -> None:
    """Keep `progress_timeout` from ending the wait for a script, which has a time limit of its own."""
    while True:
        await asyncio.sleep(interval)
        tracker.touch()
