"""Whether a workflow fails only because sites are away, and which of them it would need back."""

from dataclasses import dataclass

from ...protocol.plan import Plan
from ...trust.credentials import SERVER
from ..attendance.holders import HolderWatch
from ..commit_ledger import CommitLedger
from ..lost_sites import SilenceWatch
from ..pending_requests import PendingRequests
from ..progress import ProgressWatch
from ..site_states import SiteStates
from .rules import Need, missing


@dataclass(frozen=True, kw_only=True)
class Absences:
    """The part of `Supervisor` that tells a site which is away from one which is there and at fault."""

    plan: Plan
    ledger: CommitLedger
    sites: SiteStates
    silence: SilenceWatch
    progress: ProgressWatch
    requests: PendingRequests
    holders: HolderWatch

    def needs(self, now: float) -> tuple[Need, ...]:
        """The sites that the next view takes. It is empty unless some are away, and their return would be enough."""
        needs = self._of_next_view()
        named = {site for need in needs for site in need.sites}
        away = {site for site in named if self._is_away(site, now)}
        at_fault = {site for site in named if self.sites.is_gone(site) or (site not in away and self._has_failed(site))}
        left = tuple(Need(tuple(site for site in need.sites if site not in at_fault), need.count) for need in needs)
        return left if all(len(need.sites) >= need.count for need in left) and missing(left, away) else ()

    def outage(self, now: float) -> str | None:
        """The failure's message, if the server has stopped hearing from all sites at once."""
        sites = [site for site in self.plan.participants if self._reports_count(site) and not self.sites.is_gone(site)]
        quiet = sorted(self.silence.seconds_quiet(site, now) for site in sites)
        if len(quiet) < 2 or not quiet[0] or quiet[1] - quiet[0] > self.plan.report_interval / 2:
            return None
        return (
            f"all sites fell silent together, and none has sent a report for {quiet[0]:.0f} s, "
            "so the server's own network connection is the likely cause"
        )

    def of_watched_sites(self, now: float) -> dict[str, str]:
        """What is amiss with each site that is not lost yet, and is frozen or has missed its latest reports."""
        amiss = {}
        for site in self.plan.participants:
            if self.sites.is_lost(site):
                continue
            if self.progress.is_frozen(site):
                amiss[site] = "its job process is frozen"
            elif seconds := self.silence.seconds_quiet(site, now):
                amiss[site] = f"no report for {seconds:.0f} s"
        return amiss

    def _of_next_view(self) -> list[Need]:
        plan = self.plan
        ledger = self.ledger
        needs = [Need(plan.participants, plan.quorum)]
        for checkpoint in ledger.wanted(plan, closing=ledger.final):
            if SERVER not in checkpoint.holders:
                needs.append(Need(checkpoint.holders, 1))
        if ledger.final and ledger.produced and plan.result_sites:
            needs.append(Need(plan.result_sites, 1))
        return needs

    def _is_away(self, site: str, now: float) -> bool:
        """Only its connection shows whether a site is there whose reports do not count."""
        is_quiet = self.sites.is_silent(site) or self.silence.seconds_quiet(site, now) > 0
        return not self.requests.is_connected(site) or (is_quiet and self._reports_count(site))

    def _reports_count(self, site: str) -> bool:
        """Those of an unfit site do not, unless it is frozen and the workflow cannot go on without it."""
        is_awaited_frozen = self.progress.is_frozen(site) and not self.plan.tolerates_faults_of(site)
        return is_awaited_frozen or not self._is_unfit(site)

    def _has_failed(self, site: str) -> bool:
        """Whether the site is unfit and was given up for it. A frozen process may still wake within its time."""
        return self._is_unfit(site) and (self.sites.is_lost(site) or site in self.holders.lost)

    def _is_unfit(self, site: str) -> bool:
        """Whether the site has a fault of its machine or of its job process."""
        return self.sites.is_suspended(site) or site in self.holders.lost or self.progress.is_frozen(site)
