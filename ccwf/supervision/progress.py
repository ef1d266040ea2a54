"""Noticing that a workflow is stuck although all of its sites still report."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ..protocol.messages import FINISHED, Report


class Stall(NamedTuple):
    """The sites that a stuck workflow waits for, each with what it is doing."""

    actions: dict[str, str]
    is_their_fault: bool
    """False in a deadlock, where they only wait too, and going on without them would hide a fault of the workflow."""


class ProgressWatch:
    """The latest report of each site, and the time by which something must change: `progress_timeout` ahead."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._reports: dict[str, Report] = {}
        self.deadline = timeout
        self.halfway = timeout / 2
        """When the lack of progress is worth a line in the log. It is infinite once that is written."""

    def progressed(self, now: float) -> None:
        self.deadline = now + self._timeout
        self.halfway = now + self._timeout / 2

    def seconds_without(self, now: float) -> float:
        """For how long there has been no progress."""
        return now - (self.deadline - self._timeout)

    def passes_halfway(self, now: float) -> bool:
        """Whether half of the timeout has gone by without progress. It is True only once for each such wait."""
        if now < self.halfway:
            return False
        self.halfway = math.inf
        return True

    def is_news(self, site: str, report: Report) -> bool:
        """Whether the report's status differs from the site's last one. If not, it is a mere heartbeat."""
        return site not in self._reports or self._reports[site].status != report.status

    def add(self, site: str, report: Report, now: float) -> bool:
        """Take a report, and say whether it is progress."""
        is_news = self.is_news(site, report)
        self._reports[site] = report
        if is_news:
            self.progressed(now)
        return is_news

    def is_frozen(self, site: str) -> bool:
        return site in self._reports and self._reports[site].frozen

    def with_action(self, site: str) -> str:
        """The site's name, and what it last said that it was doing."""
        report = self._reports.get(site)
        return f"{site} ({report.action})" if report and report.action else site

    def stall_between_views(self, unready: Iterable[str], live: Iterable[str]) -> Stall:
        """A view that is due waits for the sites that are not configured, if there are any."""
        if actions := self._actions(unready):
            return Stall(actions, is_their_fault=True)
        return Stall(self._actions(live), is_their_fault=False)

    def stall_in_view(self, sites: Iterable[str], view: int) -> Stall:
        """Find the sites that the others wait for. In a deadlock, those are all the waiting sites.

        A site that is cut off finds all others silent, and each of them finds only that site so.
        """
        actions = self._actions(sites)
        reports = {site: self._reports[site] for site in actions if site in self._reports}
        halted = {site: actions[site] for site, report in reports.items() if report.frozen or report.blocked}
        named = Counter(site for report in reports.values() for site in set(report.silent) & actions.keys())
        most = max(named.values(), default=0)
        silent = {
            site: f"{action}; its peers get no answer" for site, action in actions.items() if 0 < most == named[site]
        }
        busy = {site: action for site, action in actions.items() if site not in reports or reports[site].working}
        behind = {site: "it has not entered the view" for site, report in reports.items() if report.view != view}
        if at_fault := halted or silent or busy or behind:
            return Stall(at_fault, is_their_fault=True)
        unfinished = {site: action for site, action in actions.items() if action != FINISHED}
        return Stall(unfinished or actions, is_their_fault=False)

    def _actions(self, sites: Iterable[str]) -> dict[str, str]:
        return {site: self._reports[site].action if site in self._reports else "no report" for site in sites}
