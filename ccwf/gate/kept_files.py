"""The warning for a job that writes files with `ctx.output` at a site from which they cannot be fetched."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from ..execution.calls import Call, Outcome, Task
from ..protocol.events import Warned
from ..protocol.plan import Plan
from ..protocol.policy import SiteRules
from ..storage.site_files import has_files
from .rules import why_files_stay

_Run: TypeAlias = Callable[[Call], Awaitable[Outcome]]
_OUTSIDE_WORKFLOWS = (Task.CHECK_PACKAGES, Task.LOAD, Task.EXPORT, Task.FREE_MEMORY)


def warning_of_kept_files(
    run: _Run, directory: Path, rules: SiteRules, plans: Sequence[Plan], emit: Callable[[Warned], None]
) -> _Run:
    """Return `run`, made to warn once when a call has left such files in the site's `directory` of the job."""
    reason = why_files_stay(rules, secure=any(plan.secure for plan in plans))
    if reason is None or any(plan.privacy for plan in plans):  # whether a file was written may depend on the data
        return run
    has_warned = False

    async def run_and_look(call: Call) -> Outcome:
        nonlocal has_warned
        try:
            return await run(call)
        finally:
            if not has_warned and call.task not in _OUTSIDE_WORKFLOWS and has_files(directory):
                has_warned = True
                message = f"the files that it wrote for download_job --files stay at the site: {reason}"
                emit(Warned(call.site, plans[call.workflow].name, None, message))

    return run_and_look
