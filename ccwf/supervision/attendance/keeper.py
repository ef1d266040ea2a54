"""What becomes of a site that dies, restarts, falls silent, stalls or has a fault of its machine."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple, Protocol

from ...errors import listing
from ...protocol.events import Status
from ...protocol.messages import Died
from ...protocol.plan import Plan
from ...workflow.records import TASK_FAILED, Round
from ..commands import Command, Note, Redeploy, Save
from ..commit_ledger import CommitLedger
from ..lost_sites import DeathResponse, SilenceWatch, response_to_death
from ..pending_requests import PendingRequests
from ..site_states import SiteChange, SiteStates
from .holders import HolderWatch
from .setbacks import MAX_SETBACKS, MAX_SETBACKS_IF_NEEDED, Setbacks


class FailWorkflow(Protocol):
    """The signature of `Supervisor._fail`."""

    def __call__(
        self,
        status: Status,
        message: str,
        site: str | None = None,
        round: int | None = None,
        *,
        timed_out: bool = False,
        lacks_sites: bool = False,
    ) -> None: ...


class WorkflowControls(NamedTuple):
    """What an `AttendanceKeeper` may ask of its `Supervisor`."""

    now: Callable[[], float]
    emit: Callable[[Command], None]
    configure: Callable[[str], None]
    end_view: Callable[[], None]
    fail: FailWorkflow


class AttendanceKeeper:
    """The part of `Supervisor` that loses sites and takes them back. It is not called once the workflow is ending.

    A site is lost in one of three ways. A *silent* one is taken back when it reports again. A *suspended* one has a
    fault of its machine, and is tried with a new job process after a pause. One that is *gone* has refused the job.
    """

    def __init__(
        self,
        plan: Plan,
        ledger: CommitLedger,
        *,
        sites: SiteStates,
        silence: SilenceWatch,
        requests: PendingRequests,
        holders: HolderWatch,
        controls: WorkflowControls,
    ) -> None:
        self._plan = plan
        self._ledger = ledger
        self._sites = sites
        self._silence = silence
        self._requests = requests
        self._holders = holders
        self._controls = controls
        self.setbacks = Setbacks(ledger)
        self._redeployed: set[str] = set()  # the sites whose next restart is the server's doing, and counted already
        self._failing: dict[str, str] = {}  # the sites whose training has raised since the last update of any, and why

    # What happens to a site

    def on_configured(self, site: str) -> None:
        self._sites.change(site, SiteChange.CONFIGURED)
        if self._sites.is_ready(site) and not self.setbacks.was_paused(site):
            self._is_within_limit(site, None)  # for the restarts that the driver has counted while the server was away

    def on_death(self, site: str, died: Died) -> None:
        response = response_to_death(self._plan, site, died, job_has_begun=self._ledger.view > 0)
        is_left_out = self._sites.is_suspended(site) or self._sites.is_gone(site)
        match response:
            case DeathResponse.RESTART if not is_left_out:
                self._restart(site, died)
            case DeathResponse.SUSPEND_SITE if not is_left_out:
                self.suspend(site, died.reason, Status.EXECUTION_EXCEPTION)
            case DeathResponse.LOSE_SITE:
                self.lose(site, SiteChange.DROPPED, died.reason, Status.EXECUTION_EXCEPTION)
            case DeathResponse.LOSE_HOLDER:
                self._lose_holder(site, died.reason)
            case DeathResponse.CANNOT_SCHEDULE:
                self._controls.fail(Status.CAN_NOT_SCHEDULE, died.reason, site)
            case DeathResponse.ABORT_JOB:
                self._controls.fail(Status.ABORTED, died.reason, site, died.round)
            case DeathResponse.FAIL_JOB:
                self._controls.fail(Status.EXECUTION_EXCEPTION, died.reason, site, died.round)

    def on_restart(self, site: str) -> None:
        """Configure a participant's new job process. A suspended site gets another when its pause is over."""
        if self._sites.is_gone(site) or self._sites.is_suspended(site):
            return
        self._requests.forget(site)
        if self._sites.is_silent(site):
            self._take_back(site)
        if not self.accepts_restart(site):
            return
        is_live = site in self._sites.live
        self._sites.change(site, SiteChange.RESTARTED_WHILE_LIVE if is_live else SiteChange.RESTARTED)
        self._controls.configure(site)
        if is_live:
            self._note("site_restarted", site, "the job goes on from the last commit")
            self._controls.end_view()

    def accepts_restart(self, site: str) -> bool:
        """Count a restart of any site of the job, and return whether the workflow goes on with that site."""
        if site in self._redeployed:
            self._redeployed.remove(site)
            return True
        return site not in self._holders.lost and self._goes_on_after_setback(site, "it restarted")

    def on_heard_again(self, site: str) -> bool:
        """Take back a silent site, and return whether it stays."""
        self._take_back(site)
        return self._goes_on_after_setback(site, "it fell silent")

    def on_round(self, round: int, record: Round) -> None:
        """Fail once so many sites could not train, with no update in between, that fewer than `min_clients` are left.

        A round that asks only a sample of the sites cannot tell their bad data from a bug that all sites would meet.
        """
        if record.contributors:
            self._failing.clear()
            return
        self._failing |= {site: why for site, why in record.absent.items() if why.startswith(TASK_FAILED)}
        failing = [site for site in self._failing if site in self._sites.live]
        if failing and (left := len(self._sites.live) - len(failing)) < self._plan.quorum:
            too_few = f"which leaves {left} of the {self._plan.quorum} sites of min_clients"
            last = failing[-1]
            why = (
                f"{listing(failing)} could not train in their latest rounds, {too_few} ({last}: {self._failing[last]})"
            )
            self._controls.fail(Status.EXECUTION_EXCEPTION, why, last, round)

    # Losing sites

    def suspend(self, site: str, reason: str, status: Status, *, time_lost: float = 0) -> None:
        """Go on without a site for a while. If its fault takes long to show, the pause is at least that `time_lost`."""
        self._ledger.add_setback(site)
        self._suspend_counted(site, reason, status, time_lost)

    def lose(self, site: str, how: SiteChange, reason: str, status: Status) -> None:
        """Go on without a participant if `min_clients` allows that, and otherwise fail with `status`."""
        plan = self._plan
        sites = self._sites
        silent = how is SiteChange.FELL_SILENT
        self._silence.forget(site)
        self._redeployed.discard(site)
        self.setbacks.end_pause(site)
        if not silent:  # a silent site may still answer its tasks
            self._requests.forget(site)
        sites.change(site, how)
        sites.absent[site] = reason
        if not plan.min_clients:
            self._controls.fail(status, reason, site, timed_out=silent, lacks_sites=silent)
            return
        if sites.num_left < plan.quorum:
            self.retry(self.setbacks.may_be_tried())  # their faults may be over
        if sites.num_left < plan.quorum:
            why = f"{reason.removesuffix('.')}, which leaves {sites.num_left} of the {plan.quorum} sites of min_clients"
            self._controls.fail(status, why, site, timed_out=silent, lacks_sites=True)
            return
        self._note("site_lost", site, reason)
        if site in sites.live:
            self._controls.end_view()

    def _suspend_counted(self, site: str, reason: str, status: Status, time_lost: float = 0) -> None:
        self.lose(site, SiteChange.SUSPENDED, reason, status)
        self.setbacks.pause(site, self._controls.now(), max(self._plan.report_interval, time_lost))

    def _lose_holder(self, site: str, reason: str) -> None:
        self._holders.lost[site] = reason
        self._note("site_lost", site, reason)

    def _goes_on_after_setback(self, site: str, cause: str) -> bool:
        self._ledger.add_setback(site)
        self._controls.emit(Save())
        return self._is_within_limit(site, cause)

    def _is_within_limit(self, site: str, cause: str | None) -> bool:
        """Whether the site may go on after its setbacks. If not, it is lost, or the workflow fails."""
        takes_no_part = site not in self._plan.members
        limit = MAX_SETBACKS if takes_no_part or self._sites.can_spare([site]) else MAX_SETBACKS_IF_NEEDED
        if self.setbacks.count(site) <= limit:
            return True
        reason = f"has interrupted the job more than {limit} times without a commit"
        reason = f"it {reason}" if cause is None else f"{cause}, and it {reason}"
        if takes_no_part:
            self._lose_holder(site, reason)
        else:
            self._suspend_counted(site, reason, Status.ABNORMAL)
        return False

    # Taking sites back

    def retry(self, suspended: Iterable[str]) -> None:
        """Give each site a new job process. It enters the next view if that is configured by then."""
        for site in suspended:
            self.setbacks.end_pause(site)
            self._sites.change(site, SiteChange.RETRIED)
            self._note("site_retried", site, "it gets a new job process, and enters once that is ready")
            self._redeploy(site)
            self._controls.configure(site)

    def retry_any_of(self, needed: Container[str]) -> None:
        """Cut short the pauses of those of these sites that are suspended and may be tried."""
        self.retry([site for site in self.setbacks.may_be_tried() if site in needed])

    def _restart(self, site: str, died: Died) -> None:
        if self._goes_on_after_setback(site, died.reason):
            detail = f"{died.reason}; restart {self.setbacks.count(site)}"
            self._note("process_killed", site, detail, died.round)  # training runs ahead of the commits
            self._redeploy(site)

    def _take_back(self, site: str) -> None:
        self._sites.change(site, SiteChange.RETURNED)
        self._silence.watch(site, self._controls.now())
        self._note("site_returned", site, "it enters at the next round")

    def _redeploy(self, site: str) -> None:
        self._redeployed.add(site)
        self._controls.emit(Redeploy(site))

    def _note(self, kind: str, site: str, detail: str, round: int | None = None) -> None:
        self._controls.emit(
            Note(kind, site, self._ledger.round_under_way(self._plan) if round is None else round, detail)
        )
