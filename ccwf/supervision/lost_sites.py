"""How the server notices that a site is lost. There are two ways.

- The site falls silent. Its daemon reports several times per `max_status_report_interval`, however busy its job
  process is (process/reporter.py). `SilenceWatch` finds the site that has sent no report for a whole interval, when
  `Supervisor._check_for_silent_sites` asks.
- The site's daemon says that the job process has died. `Supervisor._on_death` does what `response_to_death` chooses.

`Supervisor._lose_site` then goes on without the site, or fails the job. A broken connection alone loses no participant.
Nor does a daemon that is back in time after a restart: `SupervisorDriver.session_lost` has it start the job again.
"""

import math
from collections import OrderedDict
from enum import Enum, auto

from ..protocol.messages import Died
from ..protocol.plan import Plan
from ..trust.credentials import SERVER

MAX_RESTARTS = 3  # of one site's job process, until the job is resumed


class SilenceWatch:
    """The time by which each watched site must report again."""

    def __init__(self, report_interval: float) -> None:
        self._interval = report_interval
        self._due: OrderedDict[str, float] = OrderedDict()  # the earliest comes first

    @property
    def deadline(self) -> float:
        return next(iter(self._due.values()), math.inf)

    def watch(self, site: str, now: float) -> None:
        """Give the site a whole interval from now."""
        self._due[site] = now + self._interval
        self._due.move_to_end(site)

    def heard(self, site: str, now: float) -> None:
        if site in self._due:
            self.watch(site, now)

    def forget(self, site: str) -> None:
        self._due.pop(site, None)

    def silent_site(self, now: float) -> str | None:
        """The site that has been silent for longest, if its report is overdue."""
        return next(iter(self._due)) if self.deadline <= now else None


class DeathResponse(Enum):
    """What the server does about a job process that has died, or that a site has refused to start."""

    RESTART = auto()
    LOSE_SITE = auto()
    LOSE_HOLDER = auto()  # the site takes no part in this workflow, so only its checkpoints may be missed
    CANNOT_SCHEDULE = auto()
    ABORT_JOB = auto()
    FAIL_JOB = auto()


def response_to_death(plan: Plan, site: str, died: Died, *, restarts: int, job_has_begun: bool) -> DeathResponse:
    """Choose the response. A participant's process that exits by itself fails even a job with `min_clients`."""
    tolerant = plan.min_clients > 0 and site != SERVER
    takes_no_part = site != SERVER and site not in plan.members
    if died.by_owner and not takes_no_part:
        return DeathResponse.LOSE_SITE if tolerant else DeathResponse.ABORT_JOB
    if died.refused and not died.by_owner and not (tolerant and job_has_begun):
        return DeathResponse.CANNOT_SCHEDULE
    if died.killed and (tolerant or takes_no_part) and restarts < MAX_RESTARTS:
        return DeathResponse.RESTART
    if takes_no_part:
        return DeathResponse.LOSE_HOLDER
    if tolerant and (died.killed or died.refused):
        return DeathResponse.LOSE_SITE
    return DeathResponse.FAIL_JOB
