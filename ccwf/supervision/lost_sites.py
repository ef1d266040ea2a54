"""How the server notices that a site is lost. There are four ways.

- The site falls silent. Its daemon reports several times per `max_status_report_interval`, however busy its job
  process is (process/reporter.py). `SilenceWatch` finds the site that has sent no report for a whole interval, when
  `Supervisor._check_for_silent_sites` asks. In a tolerant workflow, a report that the process is frozen counts as none.
- The site's daemon says that the job process has died, and `response_to_death` chooses what is done.
- The job process reports an error that makes its site `unfit`, such as a full disk.
- The others wait for the site until `progress_timeout` (progress.py).

`AttendanceKeeper.lose` then goes on without the site, or fails the job. A broken connection alone loses no participant.
Nor does a daemon that is back in time after a restart: `SupervisorDriver.session_lost` has it start the job again.
"""

import math
from collections import OrderedDict
from enum import Enum, auto

from ..protocol.messages import Died
from ..protocol.plan import Plan
from ..trust.credentials import SERVER


class SilenceWatch:
    """The time by which each watched site must report again."""

    def __init__(self, report_interval: float) -> None:
        self._interval = report_interval
        self._due: OrderedDict[str, float] = OrderedDict()  # the earliest comes first
        self._since: dict[str, float] = {}  # also of the sites that are no longer watched

    @property
    def deadline(self) -> float:
        return next(iter(self._due.values()), math.inf)

    def watch(self, site: str, now: float) -> None:
        """Give the site a whole interval from now."""
        self._since[site] = now
        self._due[site] = now + self._interval
        self._due.move_to_end(site)

    def heard(self, site: str, now: float) -> None:
        if site in self._due:
            self.watch(site, now)

    def forget(self, site: str) -> None:
        self._due.pop(site, None)

    def seconds_quiet(self, site: str, now: float) -> float:
        """For how long the site has not been heard, if that is half the interval or more, and else 0."""
        seconds = now - self._since.get(site, now)
        return seconds if seconds >= self._interval / 2 else 0

    def silent_site(self, now: float) -> str | None:
        """The site that has been silent for longest, if its report is overdue."""
        return next(iter(self._due)) if self.deadline <= now else None


def why_silent(plan: Plan, *, frozen: bool) -> str:
    what = "its job process was frozen for" if frozen else "it sent no report within"
    return f"{what} max_status_report_interval ({plan.report_interval:g} s)"


class DeathResponse(Enum):
    """What the server does about a job process that has died, or that a site has refused to start."""

    RESTART = auto()
    SUSPEND_SITE = auto()
    LOSE_SITE = auto()
    LOSE_HOLDER = auto()  # the site takes no part in this workflow, so only its checkpoints may be missed
    CANNOT_SCHEDULE = auto()
    ABORT_JOB = auto()
    FAIL_JOB = auto()


def response_to_death(plan: Plan, site: str, died: Died, *, job_has_begun: bool) -> DeathResponse:
    """Choose the response. A participant's process that exits by itself is an error of the job's code."""
    tolerant = plan.min_clients > 0 and site != SERVER
    takes_no_part = site != SERVER and site not in plan.members
    if died.by_owner and not takes_no_part:
        return DeathResponse.LOSE_SITE if tolerant else DeathResponse.ABORT_JOB
    if died.refused and not died.by_owner and not (tolerant and job_has_begun):
        return DeathResponse.CANNOT_SCHEDULE
    if died.killed and (tolerant or takes_no_part):
        return DeathResponse.RESTART
    if takes_no_part:
        return DeathResponse.LOSE_HOLDER
    if tolerant and died.refused:
        return DeathResponse.LOSE_SITE
    if tolerant and (died.unfit or plan.absent_on_error):
        return DeathResponse.SUSPEND_SITE
    return DeathResponse.FAIL_JOB
