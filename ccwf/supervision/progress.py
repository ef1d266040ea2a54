"""Noticing that a workflow is stuck although all of its sites still report."""

import math
from collections import Counter
from collections.abc import Iterable

from ..protocol.messages import FINISHED, Report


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

    def waited_for(self, sites: Iterable[str]) -> dict[str, str]:
        """The sites that the others wait for, with their actions. In a deadlock, those are all the waiting sites.

        A site that is cut off finds all others silent, and each of them finds only that site so.
        """
        reports = {site: self._reports.get(site) for site in sites}
        actions = {site: report.status.action if report else "no report" for site, report in reports.items()}
        named = Counter(site for report in reports.values() if report for site in set(report.silent) & set(actions))
        most = max(named.values(), default=0)
        silent = {
            site: f"{action}; its peers get no answer" for site, action in actions.items() if 0 < most == named[site]
        }
        busy = {site: actions[site] for site, report in reports.items() if report is None or report.working}
        unfinished = {site: action for site, action in actions.items() if action != FINISHED}
        return silent or busy or unfinished or actions
