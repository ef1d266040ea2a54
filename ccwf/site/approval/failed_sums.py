"""The note of the latest private sum that has failed at a site, after which private jobs wait for the owner.

Whether a sum's function fails may depend on one patient, and no noise hides it. The budget does not bound such tries,
since a job may cost next to nothing. So each failure takes an approval.
"""

import os
import time
from pathlib import Path

from ...errors import ConfigError
from ...gate.private_jobs import PROCESS_ENDED, SUM_FAILED
from ...kit.files import KitDocument, load, store
from ...logs import log
from ...protocol.messages import Died, Failed, FromJobProcess

FAILED_SUM = "budget/failed_sum.json"


class FailedSum(KitDocument, frozen=True, kw_only=True):
    """The contents of budget/failed_sum.json."""

    job: str
    time: float


class FailedSums:
    """That file in one site's state folder. The daemon writes it, and the owner's console reads it too."""

    def __init__(self, state: Path) -> None:
        self._path = state / FAILED_SUM
        self._unwritten: FailedSum | None = None

    def latest(self) -> FailedSum | None:
        if self._unwritten is not None or not os.path.lexists(self._path):
            return self._unwritten
        return load(self._path, FailedSum, "Remove it, once you have looked at the latest private jobs that failed.")

    def note(self, job: str, message: FromJobProcess) -> None:
        """Look at a message of the job's process, before the server gets it."""
        if not _tells_of_failed_sum(message):
            return
        failure = FailedSum(job=job, time=time.time())
        try:
            store(self._path, failure)
            self._unwritten = None
        except ConfigError as error:  # the sum may have failed because the disk is full
            log.error("%s", error, job=job)
            self._unwritten = failure


def _tells_of_failed_sum(message: FromJobProcess) -> bool:
    if isinstance(message, Died):
        return message.reason == PROCESS_ENDED
    return isinstance(message, Failed) and message.message == SUM_FAILED
