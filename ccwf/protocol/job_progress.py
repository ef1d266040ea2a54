"""How far a job has come, as either daemon tells its monitoring."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from .events import Status

JobState: TypeAlias = Literal["running", "waiting", "failed", "queued"]
FAILED = (Status.CAN_NOT_SCHEDULE, Status.FAILED_TO_RUN, Status.EXECUTION_EXCEPTION, Status.ABNORMAL)
"""The ends of a job that nobody has asked for."""
FAILURE_SHOWN = 86400  # seconds for which a failed job is reported, unless it is resumed or deleted
MAX_SHOWN = 100  # jobs in each state


@dataclass
class JobProgress:
    """All that monitoring learns of a job. It holds nothing that the job's code has made."""

    job: str
    name: str
    state: JobState
    round: int | None = None
    """The last that was committed in the current workflow."""
    committed: float | None = None
    """The Unix time of its last commit, or of its start if that is later. None unless it is running or waiting."""
