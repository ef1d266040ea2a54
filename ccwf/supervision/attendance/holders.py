"""The wait for a checkpoint that the next view needs, and whose holders are all lost."""

import math

from ...errors import listing
from ...protocol.messages import CheckpointRef
from ...protocol.plan import Plan
from ..commit_ledger import CommitLedger
from ..pending_requests import PendingRequests
from ..site_states import SiteStates


class HolderWatch:
    """Which sites can hand over their checkpoints, and how long the workflow still waits for one that cannot."""

    def __init__(self, plan: Plan, ledger: CommitLedger, sites: SiteStates, requests: PendingRequests) -> None:
        self._plan = plan
        self._ledger = ledger
        self._sites = sites
        self._requests = requests
        self.lost: dict[str, str] = {}
        """The sites outside this workflow whose job process is gone or keeps restarting, each with the reason."""
        self.deadline = math.inf

    def can_hand_over(self, site: str) -> bool:
        """Whether other sites could fetch this site's checkpoints now."""
        if site in self._plan.members:
            return self._sites.is_ready(site)
        return self._requests.is_connected(site) and site not in self.lost

    def is_wanted(self, site: str, *, closing: bool) -> bool:
        """Whether the site holds a checkpoint that the next view needs."""
        return any(site in checkpoint.holders for checkpoint in self._ledger.wanted(self._plan, closing=closing))

    def unreachable(self, *, closing: bool) -> CheckpointRef | None:
        return self._ledger.unreachable(self._plan, self.can_hand_over, closing=closing)

    def failure_for(self, checkpoint: CheckpointRef) -> str:
        """The message for an unreachable checkpoint. It says why a holder cannot be had, unless that is merely away."""
        sites_by_reason: dict[str, list[str]] = {}
        for site in checkpoint.holders:
            if reason := self._sites.absent[site] if self._sites.is_gone(site) else self.lost.get(site):
                sites_by_reason.setdefault(reason.removesuffix("."), []).append(site)
        holders = " and ".join(checkpoint.holders)
        causes = (f". At {listing(sites)}: {reason}" for reason, sites in sites_by_reason.items())
        return f"the checkpoint of round {checkpoint.round} is only at {holders}, which are lost{''.join(causes)}"

    def begin_wait(self, now: float) -> None:
        """Give the holders one `max_status_report_interval`, unless that time is running already."""
        self.deadline = min(self.deadline, now + self._plan.report_interval)

    def end_wait(self) -> None:
        self.deadline = math.inf
