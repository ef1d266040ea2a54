"""The job process's part of `private_jobs.py`: which tasks may run in a private job, and what comes back of them."""

import logging
from collections.abc import Awaitable, Callable

from msgspec import structs

from ..errors import TaskError
from ..execution.calls import Call, Outcome, Task
from ..protocol.events import MAX_LOGGED, Logged, Warned
from ..protocol.messages import Died, Failed, FromCode, LogLine
from ..tables.site import INVENTED
from ..workflow.records import Score
from ..workflow.value_codec import NO_STATE
from .own_figures import entry_for_value, entry_for_warning
from .private_jobs import PROCESS_ENDED, SUM_FAILED, not_private

_WITHOUT_DATA = (Task.CHECK_PACKAGES, Task.LOAD, Task.MODEL, Task.EXPORT, Task.FREE_MEMORY)


class PrivateTasks:
    """What `TaskGate` does in a private job, in place of `min_examples`, whose refusal would tell of the count."""

    def __init__(self, site: str, emit: Callable[[Warned | LogLine | Died | Failed], None]) -> None:
        self._site = site
        self._emit = emit
        self._entries_in_log = 0
        self._has_failed = False

    async def run(self, call: Call, run: Callable[[Call], Awaitable[Outcome]]) -> Outcome:
        """Have `run` do a call that gets no data, or that of a `private_sum`. Any other is refused before it runs."""
        if call.private_sum is None:
            if call.task not in _WITHOUT_DATA:
                raise not_private(call.task)
            return (await run(call))._replace(state=NO_STATE)
        if not self._has_failed:
            try:
                return (await run(call))._replace(score=Score(counted=False), state=NO_STATE)
            except TaskError:  # whose text is in the log already
                self._has_failed = True
        # A workflow that caught the error could go on, and learn more from each failure. So the job fails from here.
        self._emit(Failed(SUM_FAILED, call.round))
        raise TaskError(self._site, SUM_FAILED)

    def from_code(self, note: FromCode | LogLine | Died) -> None:
        """Write what the job's code says to the site's log. The server does not even hear that there was something."""
        match note:
            case LogLine():
                self._emit(note)
            case Died():  # its exit code or signal may depend on the data
                self._emit(LogLine(logging.ERROR, note.reason))
                self._emit(structs.replace(note, reason=PROCESS_ENDED))
            case Warned() if note.message == INVENTED:  # of a simulated site that has no data
                self._emit(note)
            case Warned():
                self._keep(entry_for_warning(note))
            case Logged():
                self._keep(entry_for_value(note))

    def _keep(self, entry: LogLine) -> None:
        self._entries_in_log += 1
        if self._entries_in_log <= MAX_LOGGED:
            self._emit(entry)
