"""What keeps a private job's ε true: nothing that depends on the data leaves a site but the noisy sums.

One rule does most of that, at the source. Only the function of a `private_sum` is given the data, and of all that it
does only its sum comes back, to be noised. So whatever a workflow holds is public already, and it may send it freely.
The rule holds for every private job, whether or not the site has a budget. It guards against mistakes: code that opens
the data by a path of its own is not stopped.
"""

from enum import Enum, auto

from ..errors import NotAuthorized
from .kinds import Kind

SUM_FAILED = (
    "the function of private_sum failed. A private job keeps the cause at the site, since it may depend on the data: "
    "see the site's log.jsonl of the job"
)
PROCESS_ENDED = "the executor's process ended (a private job keeps the cause in the site's log.jsonl)"


class Treatment(Enum):
    """What a private job does with one kind of thing."""

    STAYS = auto()
    """It never leaves."""
    NOISED = auto()
    """It leaves with the site's noise in it, and is paid for."""
    PUBLIC = auto()
    """It leaves, since it is made only of the job's files, the site's settings and noisy sums."""
    CUT_DOWN = auto()
    """It leaves without the part that the data could change."""


IN_A_PRIVATE_JOB: dict[Kind, Treatment] = {
    Kind.UPDATE: Treatment.STAYS,
    Kind.MASKED_UPDATE: Treatment.STAYS,
    Kind.SCORE: Treatment.STAYS,
    Kind.LOGGED: Treatment.STAYS,
    Kind.TABLE_SHAPE: Treatment.STAYS,
    Kind.LOG: Treatment.STAYS,
    Kind.FILE: Treatment.STAYS,
    Kind.MASKED_INPUT: Treatment.NOISED,
    Kind.SUM: Treatment.NOISED,
    Kind.MODEL: Treatment.PUBLIC,
    Kind.CHECKPOINT: Treatment.PUBLIC,
    Kind.MESSAGE: Treatment.PUBLIC,
    Kind.ROUND_RECORD: Treatment.PUBLIC,
    Kind.DOWNLOAD: Treatment.PUBLIC,
    Kind.RECEIPT: Treatment.PUBLIC,
    Kind.REQUEST: Treatment.PUBLIC,
    Kind.WARNING: Treatment.CUT_DOWN,  # those of the workflow and the engine leave, and those of a function stay
    Kind.ERROR: Treatment.CUT_DOWN,  # to the fact that the function of a sum has failed
    Kind.STATUS: Treatment.CUT_DOWN,  # no sign of logged values or of a saved state; the times of messages remain
    Kind.MACHINE: Treatment.CUT_DOWN,  # no load, free memory or free disk
}


def refuse_in_private_job(kind: Kind) -> None:
    """Raise NotAuthorized if no such thing of a private job may leave. A kind that is not in the table may not."""
    if IN_A_PRIVATE_JOB.get(kind, Treatment.STAYS) is Treatment.STAYS:
        raise NotAuthorized(f"a private job lets no {kind} leave a site")


def not_private(what: str) -> NotAuthorized:
    """Make the error for a workflow that uses `what` in a private job."""
    return NotAuthorized(f"a private job cannot use `{what}`, whose result has no noise. Use private_sum")
